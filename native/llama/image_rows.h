// Brings images into our own pass: their embeddings, their RoPE positions, and the keys that their rows see.
#pragma once

#include "llama/model.h"
#include "llama/projector.h"
#include "runtime/pass.h"

namespace pydflash {

class ImageRows {
public:
    // Throws Unsupported for a model whose graph treats an image's rows in a way of its own.
    ImageRows(const TargetModel& model, Executor& executor, int max_rows);

    // The embeddings of a pass's image rows, which BatchRow::image_row indexes. Row 0 is zeros, for all
    // tokens.
    const Matrix& table() const { return table_; }
    size_t bytes() const { return table_.rows * table_.stride; }

    void begin_pass() { used_ = 0; }

    // Gives a sequence's rows their inputs. `embeddings` are as in a PromptChunk.
    void add(Pass::Sequence& sequence, const ImageLayout& images, std::span<const float* const> embeddings);

private:
    const TargetModel& model_;
    Executor& executor_;
    Memory memory_;
    Matrix table_;
    std::array<bool, kMaxCaches> bidirectional_{};  // in the layers with full attention, and with a window
    int used_ = 0;
};

}  // namespace pydflash
