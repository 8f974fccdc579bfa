#pragma once

namespace pydflash {

constexpr int kMaxThreads = 512;

// One for each physical core that this process may use, but two where there are two logical ones.
int default_threads();

// Checks a thread count; 0 asks for the default.
int thread_count(int asked);

}  // namespace pydflash
