// One device's part of a model's pass: the program of some layers, and their share of the cache. Most models
// have a single stage.
#pragma once

#include <set>

#include "compile/offload.h"
#include "llama/image_rows.h"
#include "llama/kv_cache.h"
#include "llama/token_graph.h"

namespace pydflash {

class Importer;

class Stage {
public:
    Stage(const LlamaContext& context, const LayerRange& layers);

    // Imports and compiles its layers for passes of up to `rows`. Throws Unsupported if they have an op, a
    // type or a placement that our kernels lack.
    void compile(const LlamaContext& context, const TokenGraph& source, const TargetOptions& options,
                 int rows, const Stage* before);

    // Gives the next stage the results of its last pass. On return, both devices may be busy.
    void hand_over(Stage& next, int rows);

    const LayerRange& layers;
    Executor& executor;
    MemoryParts memory;
    std::optional<ImageRows> image_rows;
    std::optional<Pass> pass;  // none in a dry run

    // On the device. Only the last stage has the first two, and only an MTP layer's the third.
    float *logits = nullptr, *features = nullptr, *mtp_inputs = nullptr;

    bool recurrent = false;
    std::set<const ggml_tensor*> left_to_ggml;  // see Importer
    size_t scratch_bytes = 0;                   // in a dry run too
    OffloadBytes offload_bytes;

private:
    // A value that goes on to the next stage, and its place in a row of `outputs_`.
    struct Handed {
        const ggml_tensor* tensor;
        int offset, width, count;
    };

    float* floats(size_t rows, size_t width);
    void take_inputs(const Stage& before, Importer& importer, int rows);
    void give_outputs(const TokenGraph& source, std::span<const int> feature_layers, Importer& importer,
                      RowGraph& graph);
    void give_results(const LlamaContext& context, const TokenGraph& source, Importer& importer,
                      RowGraph& graph);

    const TargetModel& model_;
    std::vector<Memory> buffers_;
    std::vector<Handed> handed_;
    int output_width_ = 0;
    float *inputs_ = nullptr, *outputs_ = nullptr;
    Memory in_transit_;  // pinned
};

}  // namespace pydflash
