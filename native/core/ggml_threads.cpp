#include "core/ggml_threads.h"

#include <dlfcn.h>
#include <ucontext.h>

#include <deque>
#include <memory>

#include "core/checks.h"
#include "core/threads.h"

namespace pydflash {
namespace {

using ThreadBody = void (*)(void* pool, int index);

// Switching by swapcontext() would cost a system call, which is more than many of ggml's ops. The compiler's
// own jumps take a few instructions, and unlike the C library's they may go to another stack.
using JumpTarget = void* [5];

[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(JumpTarget target) {
    __builtin_longjmp(target, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_stacks(JumpTarget from, JumpTarget to) {
    if (!__builtin_setjmp(from)) jump_to(to);
}

class alignas(64) Coroutine {
public:
    // Enters the new stack once, where the coroutine then waits for its first body.
    [[gnu::noinline, gnu::no_sanitize_address]] Coroutine() {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {.ss_sp = stack_.get(), .ss_size = kStackBytes};
        context.uc_link = nullptr;
        makecontext(&context, run_bodies, 0);
        running_ = this;
        if (!__builtin_setjmp(resumer_)) setcontext(&context);
    }

    void start(ThreadBody body, void* pool, int index) {
        body_ = body;
        pool_ = pool;
        index_ = index;
    }

    // Runs to the next barrier, or to the body's end. Any thread may call it.
    void resume() {
        running_ = this;
        switch_stacks(resumer_, own_);
    }

    static void barrier() { switch_stacks(running_->own_, running_->resumer_); }

    bool finished() const { return !body_; }

private:
    static constexpr size_t kStackBytes = 2 << 20;  // ggml also runs where a thread's stack is 512 KiB

    static void run_bodies() {
        for (Coroutine& self = *running_;; self.body_ = nullptr) {
            switch_stacks(self.own_, self.resumer_);
            self.body_(self.pool_, self.index_);
        }
    }

    static inline thread_local Coroutine* running_ = nullptr;
    const std::unique_ptr<char[]> stack_{new char[kStackBytes]};
    JumpTarget own_, resumer_;
    ThreadBody body_ = nullptr;
    void* pool_ = nullptr;
    int index_ = 0;
};

void run_ggml_threads(int count, ThreadBody body, void* pool) {
    thread_local std::deque<Coroutine> kept;
    auto& coroutines = kept;  // A worker that named `kept` would get its own.
    while (static_cast<int>(coroutines.size()) < count) coroutines.emplace_back();
    for (int i = 0; i < count; i++) coroutines[i].start(body, pool, i);
    // All pass the same barriers, so they finish together.
    while (!coroutines[0].finished()) parallel_for(count, count, [&](int i) { coroutines[i].resume(); });
}

template <class Function>
void set_hook(void* library, const char* name, Function* function) {
    const auto hook = static_cast<Function**>(dlsym(library, name));
    require<std::runtime_error>(hook, "ggml's CPU backend lacks ", name, "; install pydflash again");
    *hook = function;
}

}  // namespace

void install_thread_hooks(void* library) {
    set_hook(library, "run_threads_hook", run_ggml_threads);
    set_hook(library, "barrier_hook", Coroutine::barrier);
}

}  // namespace pydflash
