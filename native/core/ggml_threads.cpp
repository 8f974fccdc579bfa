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

class Coroutine {
public:
    void start(ThreadBody body, void* pool, int index) {
        body_ = body;
        pool_ = pool;
        index_ = index;
        getcontext(&own_);
        own_.uc_stack = {.ss_sp = stack_.get(), .ss_size = kStackBytes};
        own_.uc_link = &resumer_;
        makecontext(&own_, [] { running_->run(); }, 0);
    }

    // Runs to the next barrier, or to the end. Any thread may call it.
    void resume() {
        running_ = this;
        swapcontext(&resumer_, &own_);
    }

    static void barrier() { swapcontext(&running_->own_, &running_->resumer_); }

    bool finished() const { return !body_; }

private:
    static constexpr size_t kStackBytes = 2 << 20;  // ggml also runs where a thread's stack is 512 KiB

    void run() {
        body_(pool_, index_);
        body_ = nullptr;
    }

    static inline thread_local Coroutine* running_ = nullptr;
    const std::unique_ptr<char[]> stack_{new char[kStackBytes]};
    ucontext_t own_{}, resumer_{};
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
