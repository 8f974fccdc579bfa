// How much of the host's memory this process may take.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "pydflash/models.h"

namespace pydflash {
namespace {

// The lowest limit of a control group and of those above it. In a container the groups above its own are
// hidden, and its own limit is in the hierarchy's top folder.
size_t group_limit(const std::string& hierarchy, std::string group, const std::string& file) {
    size_t lowest = SIZE_MAX;
    while (true) {
        if (size_t limit; std::ifstream(hierarchy + group + "/" + file) >> limit)
            lowest = std::min(lowest, limit);
        const size_t slash = group.rfind('/');
        if (slash == group.npos) return lowest;
        group.resize(slash);
    }
}

// Each line is "number:controllers:group". Version 2 of control groups names no controllers.
size_t cgroup_limit() {
    size_t lowest = SIZE_MAX;
    std::ifstream groups("/proc/self/cgroup");
    for (std::string number, controllers, group; std::getline(groups, number, ':') &&
                                                 std::getline(groups, controllers, ':') &&
                                                 std::getline(groups, group);) {
        if (controllers.empty())
            lowest = std::min(lowest, group_limit("/sys/fs/cgroup", group, "memory.max"));
        if (controllers == "memory")
            lowest = std::min(lowest, group_limit("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
    return lowest;
}

// What `ulimit -v` and `ulimit -d` leave. They count all that is mapped, so the libraries take a large share.
size_t left_by_ulimit() {
    size_t mapped_pages = 0, data_pages = 0, skipped;
    std::ifstream("/proc/self/statm") >> mapped_pages >> skipped >> skipped >> skipped >> skipped >>
        data_pages;
    const auto left = [](auto resource, size_t used_pages) -> size_t {
        rlimit limit;
        if (getrlimit(resource, &limit) != 0) return SIZE_MAX;
        return limit.rlim_cur - std::min<size_t>(limit.rlim_cur, used_pages * getpagesize());
    };
    return std::min(left(RLIMIT_AS, mapped_pages), left(RLIMIT_DATA, data_pages));
}

}  // namespace

size_t host_memory() {
    const size_t installed = find_device("cpu").free_and_total_memory().second;
    return std::min({installed, cgroup_limit(), left_by_ulimit()});
}

}  // namespace pydflash
