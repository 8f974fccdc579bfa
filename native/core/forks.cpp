#include "core/forks.h"

#include <omp.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "core/checks.h"

namespace pydflash {
namespace {

int depth = 0;

// ggml uses OpenMP to build quantisation tables and to repack weights. A child has the records of GNU
// OpenMP's pool but not its workers, and would wait for them forever. So the pool ends before a fork, and
// each process starts another when it needs one.
void end_thread_pool() {
    omp_pause_resource_all(omp_pause_soft);
}

[[maybe_unused]] const int registered = pthread_atfork(end_thread_pool, nullptr, [] { depth++; });

}  // namespace

int fork_depth() {
    return depth;
}

void require_own_gpus(int started_at) {
    require<std::runtime_error>(depth == started_at,
                                "a GPU cannot be used after a fork; start the process with "
                                "multiprocessing's 'spawn' method, or use the device 'cpu'");
}

// The handler that was registered last runs first.
void skip_exit_handlers_in_children() {
    pthread_atfork(nullptr, nullptr, [] {
        on_exit([](int status, void*) { std::fflush(nullptr), std::_Exit(status); }, nullptr);
    });
}

void ForkSafeMutex::lock() {
    // Until a thread of this process has had the mutex, whoever holds it may be gone.
    for (int tries = 0; usable_at_ != depth; tries++) {
        if (mutex_.try_lock()) {
            usable_at_ = depth;
            return;
        }
        require<std::runtime_error>(tries < 200, "another thread was using this when the process forked");
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    mutex_.lock();
}

}  // namespace pydflash
