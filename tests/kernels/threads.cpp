// Runs the case that its argument names, and prints what went wrong, if anything.
#include "core/threads.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "runtime/ggml_graph.h"

using namespace pydflash;

constexpr int kThreads = 4;

void check(bool holds, const char* what) {
    if (!holds) puts(what);
}

void every_task_runs_once() {
    for (int round = 0; round < 3000; round++) {
        const int count = round % 37, n_threads = 1 + round % 5;
        std::vector<std::atomic<int>> runs(count), busy(n_threads);
        parallel_for(count, n_threads, [&](int i, int thread) {
            check(busy.at(thread)++ == 0, "two tasks had the same thread number at once");
            parallel_for(2, kThreads, [&](int) { runs[i]++; });
            if (round % 100 == 0) usleep(1000);  // The threads that wait go to sleep.
            busy[thread]--;
        });
        for (const auto& times : runs) check(times == 2, "a task did not run exactly once");
    }
}

void an_exception_comes_out() {
    try {
        parallel_for(100, kThreads, [](int i) { i % 7 == 6 ? throw std::range_error("") : void(); });
        puts("the exception was lost");
    } catch (const std::range_error&) {
    }
    parallel_for(100, kThreads, [](int) {});
}

// Stops every worker for good, as if other programs had taken their cores.
void freeze_workers() {
    static std::atomic<int> arrived, frozen;
    pthread_t threads[kThreads];
    parallel_for(kThreads, kThreads, [&](int, int thread) {
        threads[thread] = pthread_self();
        for (arrived++; arrived < kThreads;) std::this_thread::yield();
    });
    signal(SIGUSR1, [](int) {
        for (frozen++;;) pause();
    });
    for (int i = 1; i < kThreads; i++) pthread_kill(threads[i], SIGUSR1);
    while (frozen < kThreads - 1) std::this_thread::yield();
}

// A matmul of quantised weights has barriers inside it, and each op has one after it.
std::vector<float> ggml_graph_result(int n_threads) {
    constexpr int kWidth = 64;
    ggml_context* context = ggml_init({.mem_size = 1 << 20});
    ggml_tensor *weights = ggml_new_tensor_2d(context, GGML_TYPE_Q8_0, kWidth, kWidth),
                *x = ggml_new_tensor_2d(context, GGML_TYPE_F32, kWidth, kWidth);
    const auto values = static_cast<float*>(x->data);
    for (int i = 0; i < kWidth * kWidth; i++) values[i] = i * i % 101 / 50.0f - 1;
    ggml_quantize_chunk(GGML_TYPE_Q8_0, values, weights->data, 0, kWidth, kWidth, nullptr);
    for (int layer = 0; layer < 4; layer++)
        x = ggml_rms_norm(context, ggml_mul_mat(context, weights, x), 1e-6f);
    ggml_cgraph* graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, x);
    ggml_backend_graph_compute(start_backend(find_device("cpu"), n_threads).get(), graph);
    const auto result = static_cast<float*>(x->data);
    return {result, result + kWidth * kWidth};
}

void nothing_waits_for_an_absent_worker() {
    const std::vector<float> expected = ggml_graph_result(1);
    check(ggml_graph_result(kThreads) == expected, "ggml's result depends on the threads");
    freeze_workers();
    int sum = 0;
    parallel_for(100, kThreads, [&](int i) { sum += i; });
    check(sum == 4950, "the caller did not do every task");
    check(ggml_graph_result(kThreads) == expected, "ggml's result depends on the workers");
    fflush(stdout);
    _exit(0);
}

int main(int, char** argv) {
    const std::string name = argv[1];
    if (name == "every_task_runs_once") return every_task_runs_once(), 0;
    if (name == "an_exception_comes_out") return an_exception_comes_out(), 0;
    if (name == "nothing_waits_for_an_absent_worker") nothing_waits_for_an_absent_worker();
    return 1;
}
