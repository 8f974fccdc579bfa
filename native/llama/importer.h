// Translates llama.cpp's graph of one token into a RowGraph. So every architecture that is made of ops we
// know runs on our kernels, and none is described twice.
#pragma once

#include <map>
#include <set>

#include "llama/kv_cache.h"
#include "llama/model.h"
#include "llama/token_graph.h"

namespace pydflash {

// Works backwards from the values that are asked for, and throws Unsupported at the first op that neither our
// kernels nor ggml's can run for a row by itself.
class Importer {
public:
    // `layers` are those whose weights and caches it may reach.
    Importer(const TargetModel& model, const LayerRange& layers, const TokenGraph& source,
             const MemoryParts& memory, RowGraph& graph);

    Value mtp_state;    // the input of an MTP layer
    Matrix image_rows;  // see ImageRows::table(); without rows, the pass reads only tokens

    // For an assistant: the target's cache, which its attention reads in place of the one in the graph.
    const MemoryParts* borrowed = nullptr;

    std::set<const ggml_tensor*> left_to_ggml;  // the ops so far that ggml's kernels will run

    Value value(const ggml_tensor* tensor);
    void assume(const ggml_tensor* tensor, Value value) {
        values_[tensor] = value;
    }  // an earlier stage's result

private:
    using Tensor = const ggml_tensor*;

    static constexpr const char* kOnAnotherDevice =
        "a layer needs weights or a cache that lie on another device";

    Value translate(Tensor t);
    Value leaf(Tensor t);
    Value binary(Op op, Tensor t);
    Value sum_of_experts(Tensor t);
    Value normalized(Tensor t);
    Value gate(Tensor t);
    Value rows(Tensor t);
    Value matmul(Tensor t);
    Value rope(Tensor t);
    Value xielu(Tensor t);
    Value absolute(Tensor t);
    Value chosen_groups(Tensor t);
    Value attention_temperature();

    Value on_ggml(Tensor t);          // in importer_ggml.cpp
    Value ngram_embedding(Tensor t);  // in importer_ngrams.cpp

    // These are in importer_sparse.cpp.
    Value sparse_attention(Tensor t, Tensor k, Tensor v);
    Value lightning_indexer(Tensor mask);
    Value block_maximum_indexer(Tensor mask);
    IndexerLaunch indexer_on(Tensor keys, IndexerLaunch::Kind kind) const;
    Value pooled_keys(Tensor cache_tensor, const Matrix& cells);
    Value members_of_block(Tensor t);
    Value angles_of_first_member(Value angles);

    // These are in importer_inputs.cpp.
    Value by_kind_of_row(float token, float image);
    Value image_embedding(int offset);
    Value token_or_image(Value token);
    Value part_of_padded_embedding(Tensor t);

    // These are in importer_layout.cpp.
    Value view(Tensor t);
    Value repeated(Tensor t, Tensor shape);
    Value broadcast(Tensor t, Tensor shape);
    Value concatenation(Tensor t);
    Value matmul_of_results(Tensor t);
    Value cast_weights(Tensor t);

    // These are in importer_state.cpp.
    Value attention(Tensor t);
    Value stored(Tensor cache_tensor, int cache, int value_columns);
    Value delta_rule(Tensor t);
    Value channel_delta_rule(Tensor t);
    Value convolution(Tensor t);
    Value tap_of_window(Tensor t);
    Value selective_scan(Tensor t);
    RecurrenceLaunch recurrence_on(Tensor t, RecurrenceLaunch::Kind kind) const;

    bool holds(Tensor t) const { return model_.holds(layers_, t); }
    bool is_offloaded(Tensor weights) const;
    Matrix matrix(Tensor weights, bool may_be_on_host = false) const;

    const TargetModel& model_;
    const LayerRange& layers_;
    const TokenGraph& source_;
    const MemoryParts& memory_;
    RowGraph& graph_;
    std::map<Tensor, Value> values_;
    std::map<Tensor, std::vector<Tensor>> cache_writes_;  // by the cache's tensor

    // The input that holds the position of a pooled block's first member, and by node the angles that turn
    // it.
    Tensor block_position_ = nullptr;
    std::map<int, Value> block_angles_;
};

}  // namespace pydflash
