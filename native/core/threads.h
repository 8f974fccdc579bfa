#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace pydflash {

constexpr int kMaxThreads = 512;

// One thread for each physical core that this process may use. A single core with hyper-threading gets two.
int default_threads();

// Checks a thread count; 0 asks for the default.
int thread_count(int asked);

using Task = std::function<void(int index, int thread)>;
void run_tasks(int count, int n_threads, const Task& task);

// Calls work(i) for each i below `count`, in any order, on at most `n_threads` threads. If `work` takes a
// second argument, it gets the number of its thread, which is below `n_threads`. If calls throw, one of their
// exceptions comes out. A loop inside another runs on one thread.
template <class Work>
void parallel_for(int count, int n_threads, const Work& work) {
    run_tasks(count, n_threads, [&work](int i, [[maybe_unused]] int thread) {
        if constexpr (std::is_invocable_v<Work, int>) {
            work(i);
        } else {
            work(i, thread);
        }
    });
}

// For items that are too small to be a task each: calls work(first, end, thread) on a few ranges for each
// thread.
template <class Work>
void parallel_ranges(int64_t count, int n_threads, const Work& work) {
    const int ranges = std::min<int64_t>(count, n_threads > 1 ? 4 * n_threads : 1);
    parallel_for(ranges, n_threads,
                 [&](int i, int thread) { work(count * i / ranges, count * (i + 1) / ranges, thread); });
}

}  // namespace pydflash
