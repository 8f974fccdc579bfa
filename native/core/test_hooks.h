// Switches that only the tests set. The library has no interface to them: tests/support/hooks.py writes the
// struct through ctypes, so its fields are plain C and must match the ones there.
#pragma once

#include <cstdint>

namespace pydflash {

struct TestHooks {
    double (*clock)() = nullptr;  // seconds, in place of the steady clock
    bool fixed_shapes = false;    // a generator that loads now pads the ggml fallback's passes as on a GPU
    int tiles = -1;  // 1: it estimates passes' costs and begins drafts as on a GPU; 0: as on a CPU

    // Is given each verified node's text, from the prompt's first token to the node's own, and its logits.
    void (*on_logits)(const int32_t* text, int length, const float* logits, int vocab) = nullptr;

    // Is given the length of each chunk of a prompt that the target or a small drafter has read.
    void (*on_prompt_chunk)(int tokens) = nullptr;

    // Both name one of ggml's ops. The importer passes that op's input on unchanged, or finds a new parameter
    // in it.
    const char* skipped_op = nullptr;
    const char* extended_op = nullptr;

    const char* lacked_op = nullptr;  // the importer acts as if we had no kernel for it

    // If set, the CPU stands for a GPU with so much free memory. The weights that n_gpu_layers and
    // override_tensor name are then those in host memory.
    int64_t simulated_gpu_bytes = 0;

    int simulated_gpus = 0;  // over so many of which the CPU spreads the layers of a target that loads now

    // Is given how many of the experts that a layer of a round has chosen were in their cache, how many were
    // not, and how many of those were prefetched.
    void (*on_expert_fetch)(int hits, int misses, int prefetched) = nullptr;
};

extern "C" TestHooks pydflash_test_hooks;

inline const TestHooks& test_hooks() {
    return pydflash_test_hooks;
}

}  // namespace pydflash
