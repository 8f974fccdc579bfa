// Attention's launches, and the sizes of their tasks.
#pragma once

#include "kernels/cuda/pass/launches.cuh"

namespace pydflash::cuda {

constexpr int kQueriesPerTask = 64;  // a tensor-core fragment for each of four warps
constexpr int kQueriesPerPromptTask = 128;

// Runs Batch::tasks.
void launch_attention(const Target& target, const AttentionLaunch& attention);

// Runs Batch::prompt_tasks. `target.prompts` is set, and has some.
void launch_prompt_attention(const Target& target, const AttentionLaunch& attention);

}  // namespace pydflash::cuda
