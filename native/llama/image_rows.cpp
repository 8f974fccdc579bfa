#include "llama/image_rows.h"

#include <llama-model.h>

#include "core/checks.h"

namespace pydflash {

ImageRows::ImageRows(const TargetModel& model, Executor& executor, int max_rows)
    : model_(model), executor_(executor) {
    const llama_hparams& settings = model.get()->hparams;
    require<Unsupported>(llm_arch_supports_mixed_batch(model.get()->arch),
                         "it has other layers for images than for text");
    require<Unsupported>(!model.window() || settings.n_pos_per_embd() == 1,
                         "its sliding window counts M-RoPE's positions");
    if (model.projector()->bidirectional_rows()) {
        const llama_non_causal_type type = settings.non_causal_type;
        require<Unsupported>(type != LLAMA_NON_CAUSAL_TYPE_SWA_FULL,
                             "its images reach past its sliding window");
        bidirectional_ = {type != LLAMA_NON_CAUSAL_TYPE_SWA_ONLY, type != LLAMA_NON_CAUSAL_TYPE_DENSE_ONLY};
    }
    const int width = model.projector()->width();
    table_ = {nullptr, GGML_TYPE_F32, 1 + max_rows, width, sizeof(float) * width};
    memory_ = executor.allocate(model.dry_run() ? 0 : bytes());
    table_.data = memory_.get();
}

void ImageRows::add(Pass::Sequence& sequence, const ImageLayout& images,
                    std::span<const float* const> embeddings) {
    if (images.tiles.empty()) return;
    const bool time_last = model_.get()->hparams.rope_section_order == LLAMA_ROPE_SECTION_ORDER_ZYXT;
    const int rows = sequence.tokens.size();
    sequence.inputs.clear();  // Each stage of a pass gives them the same.
    for (int row = 0; row < rows; row++) {
        const int position = sequence.length + sequence.ancestors.size() + sequence.depths[row];
        Pass::RowInput& input = sequence.inputs.emplace_back(images.rope(position));
        const ImageTile* tile = images.tile_at(position);
        if (!tile) continue;
        require<std::logic_error>(row < std::ssize(embeddings) && embeddings[row],
                                  "an image's row came without its embedding");
        sequence.tokens[row] = 0;  // as in llama.cpp, for the tables that Gemma has for each layer
        input.image_row = ++used_;
        if (time_last) std::swap(input.rope[0], input.rope[3]);
        for (int cache = 0; cache < kMaxCaches; cache++)
            input.visible_end[cache] = bidirectional_[cache] ? tile->end : 0;
        // A tile's rows follow each other in memory, so they take one copy.
        if (row == 0 || position == tile->begin) {
            executor_.upload(static_cast<float*>(memory_.get()) + size_t(used_) * table_.cols,
                             embeddings[row], std::min(rows - row, tile->end - position) * table_.stride);
        }
    }
}

}  // namespace pydflash
