#include "core/threads.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <thread>

#include "core/checks.h"

namespace pydflash {
namespace {

int count_cores() {
    int cores = std::thread::hardware_concurrency();
#ifdef __linux__
    if (cpu_set_t allowed; sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
        // The hyper-threads of one core have the same list of siblings.
        std::set<std::string> distinct;
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &allowed)) continue;
            std::string siblings = std::to_string(cpu);
            std::ifstream("/sys/devices/system/cpu/cpu" + siblings + "/topology/thread_siblings_list") >>
                siblings;
            distinct.insert(siblings);
        }
        cores = std::max<int>(distinct.size(), std::min(CPU_COUNT(&allowed), 2));
    }
    // A container may see every core of its host, while its cgroup's quota allows only a few.
    if (long quota, period; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
        cores = std::min<long>(cores, (quota + period - 1) / period);
    }
#endif
    return std::clamp(cores, 1, kMaxThreads);
}

}  // namespace

int default_threads() {
    static const int cores = count_cores();
    return cores;
}

int thread_count(int asked) {
    return asked ? in_range("n_threads", asked, 1, kMaxThreads) : default_threads();
}

}  // namespace pydflash
