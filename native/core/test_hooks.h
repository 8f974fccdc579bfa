// What tests change so that a generator does not depend on the machine, and where they look inside it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace pydflash {

struct TestHooks {
    std::function<double()> clock;  // seconds, in place of the steady clock
    bool fixed_shapes = false;      // a generator that loads now pads stock passes on the CPU as on a GPU
    std::optional<bool> tiles;      // it prices passes and begins drafts as on a GPU, or as on a CPU

    // Is given each verified node's text, from the prompt's first token to the node's own, and its logits.
    std::function<void(std::vector<int32_t> text, std::vector<float> logits)> on_logits;
};

// The library holds the one copy, which the Python extension shares.
TestHooks& test_hooks();

}  // namespace pydflash
