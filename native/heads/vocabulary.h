// A matrix with a row for each token, such as lm_head, and the fused product and top-k over it.
#pragma once

#include "pydflash/head.h"
#include "runtime/call.h"

namespace pydflash {

// Tables for one vocabulary may differ by this many rows, which are padding and are never proposed.
constexpr int kMaxPadding = 4096;

class Vocabulary {
public:
    struct Options {
        LogitScale scale;
        int64_t tokens = 0;  // in the target's vocabulary
        Array target_ids;
        std::optional<ggml_type> type;
        bool screen = false;
    };

    // Under a shard, `matrix` is this process's slice. It may be missing if logits are always given.
    Vocabulary(Runtime& runtime, std::string_view name, const Array& matrix, const Options& options);

    const Matrix* matrix() const { return matrix_; }
    int rows() const { return rows_; }                                // that this process scans
    int choices() const { return runtime_.shard ? tokens_ : rows_; }  // the rows of all shards
    int tokens() const { return tokens_; }                            // of the target
    Transform transform() const { return transform_; }
    IdMap id_map() const;
    int32_t token_of(int row) const { return target_ids_.empty() ? row : target_ids_[row]; }

    // Checks that the last axis of some logits spans these rows.
    void check_width(std::string_view name, const Array& logits) const;

    // The best of x * matrix + base, as token ids, over all shards.
    void top_k(Call& call, TopK args) const;

    // The best of base alone.
    void top_k_of_base(Call& call, TopK args) const;

private:
    Runtime& runtime_;
    Transform transform_;
    int tokens_, rows_;
    std::vector<int32_t> target_ids_;
    const Matrix *matrix_ = nullptr, *id_table_ = nullptr, *screen_ = nullptr, *mean_ = nullptr;
};

}  // namespace pydflash
