// The threads behind parallel_for().
//
// A loop waits for its tasks and never for its threads: the caller takes tasks like any worker, and does them
// all if no worker comes. So a worker whose core is busy with another program holds nobody up, unless it
// loses the core in the middle of a task. OpenMP cannot serve here. Its barriers wait for every thread, and
// how they wait can only be set for the whole process.
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "core/threads.h"

namespace pydflash {
namespace {

using WaitClock = std::chrono::steady_clock;

// An idle worker spins for the first of these times. It then offers its core to others, and after the second
// time it sleeps. The second is longer than the usual pause between two passes.
constexpr std::chrono::microseconds kYieldAfter{5}, kSleepAfter{500};

void spin_hint() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// Returns whether `ready()` came true before it was time to sleep.
template <class Ready>
bool poll_until(bool may_yield, Ready ready) {
    if (ready()) return true;
    const auto start = WaitClock::now();
    for (;;) {
        for (int i = 0; i < 8; i++) {
            spin_hint();
            if (ready()) return true;
        }
        const auto waited = WaitClock::now() - start;
        if (waited > kSleepAfter) return false;
        if (may_yield && waited > kYieldAfter) std::this_thread::yield();
    }
}

thread_local bool inside_loop = false;

class ThreadPool {
public:
    ~ThreadPool() {
        stopping_ = true;
        for (auto& worker : workers_) worker->wake();
        for (auto& worker : workers_) worker->thread.join();
    }

    void run(int count, int n_threads, const Task& task) {
        while (static_cast<int>(workers_.size()) < n_threads - 1) add_worker();
        task_ = &task;
        count_ = count;
        unfinished_.store(count, std::memory_order_relaxed);
        offer_ = (count - 1) * kOneTask + n_threads;  // The caller keeps the first task.
        for (int i = 0; i < n_threads - 1; i++) workers_[i]->wake();
        work_from(count, 0);

        // The caller does not yield, since another program would then keep the core for a whole time slice.
        if (!poll_until(/*may_yield=*/false, [&] { return unfinished_ == 0; })) {
            while (unfinished_) caller_.sleep_unless([&] { return unfinished_ == 0; });
        }
        if (failed_.load(std::memory_order_relaxed)) {
            failed_ = false;
            std::rethrow_exception(std::exchange(error_, nullptr));
        }
    }

private:
    // One word holds the number of tasks that nobody has taken and, below it, the loop's number of threads.
    static constexpr int kThreadBits = 16;
    static constexpr int64_t kOneTask = int64_t{1} << kThreadBits;

    // It uses a futex, since std::atomic's wait() yields the core several times before it sleeps.
    struct alignas(64) Sleeper {
        std::atomic<int> asleep = 0;
        std::thread thread;

        template <class Ready>
        void sleep_unless(Ready ready) {
            asleep = 1;
            while (asleep && !ready()) syscall(SYS_futex, &asleep, FUTEX_WAIT_PRIVATE, 1, nullptr);
            asleep = 0;
        }

        void wake() {
            if (asleep && asleep.exchange(0)) syscall(SYS_futex, &asleep, FUTEX_WAKE_PRIVATE, 1);
        }
    };

    void add_worker() {
        auto worker = std::make_unique<Sleeper>();
        const int index = workers_.size() + 1;
        workers_.reserve(index);
        try {
            worker->thread = std::thread(&ThreadPool::serve, this, std::ref(*worker), index);
        } catch (const std::system_error& error) {
            throw std::runtime_error(
                concat("could not start CPU thread ", index + 1, " (", error.what(), "); lower n_threads"));
        }
        workers_.push_back(std::move(worker));
    }

    void serve(Sleeper& self, int index) {
        inside_loop = true;
        int64_t offer = 0;
        const auto wanted = [&] {
            offer = offer_;
            return stopping_ || (offer >= kOneTask && index < offer % kOneTask);
        };
        for (;;) {
            if (!poll_until(/*may_yield=*/true, wanted)) {
                self.sleep_unless(wanted);
            } else if (stopping_) {
                return;
            } else if (offer_.compare_exchange_strong(offer, offer - kOneTask)) {
                work_from(offer >> kThreadBits, index);
            }
        }
    }

    // Does the task that was taken when `left` were left, and then takes more. The loop cannot end before
    // this thread reports its tasks, so all that it takes meanwhile belongs to the same loop.
    void work_from(int left, int thread) {
        int done = 0;
        for (; left > 0; left = offer_.fetch_sub(kOneTask) >> kThreadBits, done++) {
            try {
                (*task_)(count_ - left, thread);
            } catch (...) {
                if (!failed_.exchange(true)) error_ = std::current_exception();
            }
        }
        if (unfinished_.fetch_sub(done) == done) caller_.wake();
    }

    alignas(64) std::atomic<int64_t> offer_ = 0;
    const Task* task_ = nullptr;
    int count_ = 0;
    std::atomic<bool> stopping_ = false;

    alignas(64) std::atomic<int> unfinished_ = 0;
    std::atomic<bool> failed_ = false;
    std::exception_ptr error_;
    std::vector<std::unique_ptr<Sleeper>> workers_;
    Sleeper caller_;
};

// Each calling thread has workers of its own, which end with it.
thread_local std::unique_ptr<ThreadPool> own_pool;

// A child would inherit the pool without its workers. So they end before a fork, and start again when needed.
[[maybe_unused]] const int ends_at_fork = pthread_atfork(
    [] {
        if (!inside_loop) own_pool.reset();
    },
    nullptr, nullptr);

}  // namespace

void run_tasks(int count, int n_threads, const Task& task) {
    if (count < 2 || n_threads < 2 || inside_loop) {
        for (int i = 0; i < count; i++) task(i, 0);
        return;
    }
    if (!own_pool) own_pool = std::make_unique<ThreadPool>();
    struct Inside {
        Inside() { inside_loop = true; }
        ~Inside() { inside_loop = false; }
    } inside;
    own_pool->run(count, std::min(count, n_threads), task);
}

}  // namespace pydflash
