// Runs the graphs of ggml's CPU backend on our threads, through the hooks in ggml/cpu_hooks.cmake.
//
// ggml gives each thread a fixed share of every op, with a barrier after it. One thread that has lost its
// core would then stall all others at every op. So each of ggml's threads is a coroutine here, and the
// stretch between two barriers is a parallel_for() over the coroutines. The shares stay the same, and so do
// the results.
#pragma once

namespace pydflash {

// `library` is the backend's handle from dlopen().
void install_thread_hooks(void* library);

}  // namespace pydflash
