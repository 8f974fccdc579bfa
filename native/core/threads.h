#pragma once

#include <functional>

namespace pydflash {

constexpr int kMaxThreads = 512;

// One thread for each physical core that this process may use. A single core with hyper-threading gets two.
int default_threads();

// Checks a thread count; 0 asks for the default.
int thread_count(int asked);

// Calls work(i) for each i below `count`, in any order. If calls throw, one of their exceptions comes out.
void parallel_for(int count, int n_threads, const std::function<void(int)>& work);

}  // namespace pydflash
