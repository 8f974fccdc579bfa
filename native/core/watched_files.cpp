#include "core/watched_files.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "core/checks.h"
#include "core/hash.h"

namespace pydflash {
namespace {

// What is being read now. A signal handler looks here, so it has a fixed size and no lock.
std::array<std::atomic<const WatchedFiles*>, 256> being_read;
std::atomic<int> running_handlers = 0;
struct sigaction earlier_action;
const uintptr_t page_size = sysconf(_SC_PAGESIZE);

// Holds a place in `being_read`.
class Reading {
public:
    explicit Reading(const WatchedFiles* files) {
        for (const WatchedFiles* none = nullptr; !being_read[place_].compare_exchange_weak(none, files);
             none = nullptr)
            place_ = (place_ + 1) % being_read.size();
    }
    ~Reading() { being_read[place_] = nullptr; }

private:
    size_t place_ = 0;
};

bool a_file_being_read_has_changed() {
    running_handlers++;
    const bool changed = std::ranges::any_of(
        being_read, [](const WatchedFiles* files) { return files && files->changed() != nullptr; });
    running_handlers--;
    return changed;
}

// Puts zeros in place of a page that a file has lost. The read then goes on, and its result is thrown away.
void on_bus_error(int signal, siginfo_t* info, void*) {
    const int saved_errno = errno;
    void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(info->si_addr) / page_size * page_size);
    const bool mended =
        info->si_code == BUS_ADRERR && a_file_being_read_has_changed() &&
        mmap(page, page_size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page;
    if (!mended) {
        sigaction(signal, &earlier_action, nullptr);
        if (info->si_code <= 0) raise(signal);  // it was sent; a fault comes again by itself
    }
    errno = saved_errno;
}

int catch_bus_errors() {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGBUS, &action, &earlier_action);
}

// The first part of a split GGUF is named like model-00001-of-00003.gguf.
std::vector<std::string> parts(const std::string& first) {
    std::vector<std::string> paths = {first};
    const size_t at = first.rfind("-00001-of-");
    const int count = at == std::string::npos ? 1 : std::atoi(first.substr(at + 10, 5).c_str());
    for (int part = 2; part <= count; part++)
        paths.push_back(std::string(first).replace(at + 1, 5, std::to_string(100000 + part).substr(1)));
    return paths;
}

}  // namespace

WatchedFiles::WatchedFiles(const std::vector<std::string>& paths) {
    [[maybe_unused]] static const int installed = catch_bus_errors();
    for (const std::string& first : paths) {
        for (const std::string& path : parts(first)) {
            File file{path, open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), {}};
            if (file.descriptor < 0) break;
            fstat(file.descriptor, &file.first);
            files_.push_back(std::move(file));
        }
    }
}

WatchedFiles::~WatchedFiles() {
    while (running_handlers > 0) std::this_thread::yield();
    for (const File& file : files_) close(file.descriptor);
}

const char* WatchedFiles::changed() const {
    for (const File& file : files_) {
        struct stat now;
        if (fstat(file.descriptor, &now) != 0 || now.st_size != file.first.st_size ||
            now.st_mtim.tv_sec != file.first.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != file.first.st_mtim.tv_nsec)
            return file.path.c_str();
    }
    return nullptr;
}

uint64_t WatchedFiles::identity() const {
    constexpr int kSamples = 16;
    uint64_t hash = 0;
    for (const File& file : files_) {
        hash = hash_of(concat(file.first.st_size, " ", file.first.st_mtim.tv_sec), hash);
        for (int i = 0; i < kSamples; i++) {
            char sample[1024];
            const ssize_t bytes =
                pread(file.descriptor, sample, sizeof(sample), file.first.st_size / kSamples * i);
            hash = hash_of({sample, static_cast<size_t>(std::max<ssize_t>(bytes, 0))}, hash);
        }
    }
    return hash;
}

void WatchedFiles::check() const {
    const char* path = changed();
    require<ModelError>(!path, path,
                        " has been written to since it was loaded; load it again. To replace a model that is "
                        "in use, write a new file and rename it");
}

void WatchedFiles::read(const std::function<void()>& work) const {
    check();
    const Reading reading(this);
    try {
        work();
    } catch (const std::exception&) {
        check();  // a changed file is the likelier cause
        throw;
    }
    check();
}

}  // namespace pydflash
