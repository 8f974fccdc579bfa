// Guards against what a forked child inherits and cannot use: other threads' work, and the GPU.
//
// Linking this also makes OpenMP work in a child, for the few parallel regions in ggml that still use it.
#pragma once

#include <atomic>
#include <mutex>

namespace pydflash {

// How many forks lie between this process and the one that loaded the library.
int fork_depth();

// Throws in a child of the process that started the GPUs' driver, which is at the fork depth `started_at`.
void require_own_gpus(int started_at);

// CUDA's driver crashes in its exit handler if a forked child inherits a loaded model. So from now on, a
// child that exits flushes its streams and ends, without the exit handlers that it inherited.
void skip_exit_handlers_in_children();

// A mutex whose `lock` throws where it would wait for a thread that a fork has left behind.
class ForkSafeMutex {
public:
    void lock();
    void unlock() { mutex_.unlock(); }

private:
    std::mutex mutex_;
    std::atomic<int> usable_at_ = fork_depth();
};

}  // namespace pydflash
