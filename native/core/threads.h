#pragma once

namespace pydflash {

constexpr int kMaxThreads = 512;

// One thread for each physical core that this process may use. A single core with hyper-threading gets two.
int default_threads();

// Checks a thread count; 0 asks for the default.
int thread_count(int asked);

}  // namespace pydflash
