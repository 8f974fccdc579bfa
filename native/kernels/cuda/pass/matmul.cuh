// A program's matmuls. Each goes to the kernel that suits its weights and the width of the pass.
#pragma once

#include <array>
#include <map>

#include "kernels/cuda/pass/expert_fetch.cuh"
#include "kernels/cuda/pass/matmul_arithmetic.cuh"
#include "kernels/executor.h"

namespace pydflash::cuda {

constexpr int kMaxFewRows = 32;  // wider passes take the GEMM

// kFloatActivations for matrices that tensor cores cannot take.
int activation_format(const Matrix& matrix, int experts);
int split_k(const Queue& queue, const MatmulLaunch& product);

class Matmuls {
public:
    // Reads all bfloat16 weights once, to find their range.
    Matmuls(Executor& executor, const Queue& queue, const Program& program);

    void launch(const Target& target, const MatmulLaunch& product);

    // Comes after a pass's last launch, or a CUDA graph's.
    void finish(const Queue& queue) { fetcher_.wait_for_prefetch(queue); }

private:
    void multiply(const Target& target, const MatmulLaunch& product) const;

    ExpertFetcher fetcher_;
    std::map<const void*, float> bfloat_gains_;  // by a matrix's address
    Memory sorted_memory_;
    SortedChoices sorted_{};
};

// The kernels. They fill in each segment's `source` and `first_block`.
using MatmulSegments = std::array<MatmulSegment, kMaxSegments>;

int few_row_split_k(const Queue& queue, const MatmulLaunch& product);
void launch_few_row_matmul(const Target& target, const MatmulLaunch& product, MatmulSegments segments);

void launch_gemm(const Target& target, const MatmulLaunch& product, MatmulSegments segments,
                 const SortedChoices& sorted);

int float_split_k(const Queue& queue, const MatmulLaunch& product);
void launch_float_matmul(const Target& target, const MatmulLaunch& product);

}  // namespace pydflash::cuda
