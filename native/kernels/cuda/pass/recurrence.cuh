// A program's RecurrenceLaunches on a GPU.
#pragma once

#include <span>

#include "kernels/cuda/pass/launches.cuh"

namespace pydflash::cuda {

// A RecurrenceLaunch in a form that can be copied to the device.
struct RecurrentLayer {
    static constexpr int kMaxInputs = 5;

    struct Input {
        const float* data;
        int64_t row_stride;
        int width;
    };

    RecurrenceLaunch::Kind kind;
    float* states;
    int64_t slot_stride;
    int width, rows, head_rows, heads_per_group;
    const float* weights;
    bool decay_per_column;
    Input inputs[kMaxInputs];
    int input_count;
    View out;
    float* kept;  // the inputs of a round's rows, side by side
    int kept_width;

    static RecurrentLayer of(const RecurrenceLaunch& launch);

    // The same layer, with the kept inputs as its own.
    RecurrentLayer reading_kept() const;
};

// Runs the walks of a round, of which there are about `walks`, and those of the target's prompts. `on_device`
// is a copy of `layer`.
void launch_recurrence(const Target& target, const RecurrentLayer& layer, const RecurrentLayer* on_device,
                       int walks);

// Advances the states of all layers along `target.rows` accepted paths.
void launch_recurrence_replay(const Target& target, std::span<const RecurrentLayer> layers,
                              const RecurrentLayer* on_device);

}  // namespace pydflash::cuda
