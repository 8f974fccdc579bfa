// The work of one row as a graph of values, from which schedule() makes a program.
#pragma once

#include <map>

#include "core/checks.h"
#include "graph/ops.h"
#include "kernels/executor.h"

namespace pydflash {

constexpr int kMaxGathered = 1 << 22;  // values of a row. Their indices are kept as floats

// `count` vectors of `width` floats, `stride` apart, in a node's result or in weights.
struct Value {
    int node = -1;
    const float* weights = nullptr;
    int offset = 0, width = 0, count = 1, stride = 0;
    int row_stride = 0;  // if `weights` is really an input, with values for each row

    static Value of(const float* weights, int width, int count = 1) {
        return {-1, weights, 0, width, count, width};
    }

    explicit operator bool() const { return width > 0; }
    int size() const { return width * count; }
    bool contiguous() const { return count == 1 || stride == width; }
    Value part(int first, int new_width, int new_count, int new_stride) const {
        return {node, weights, offset + first, new_width, new_count, new_stride, row_stride};
    }
    Value in_vectors_of(int new_width) const { return part(0, new_width, size() / new_width, new_width); }
};

class RowGraph {
public:
    struct MatmulNode {
        Matrix matrix;
        int experts = 0;
        bool in_host_memory = false;

        // plan_offload() sets these for experts in host memory.
        Matrix cached;
        std::shared_ptr<const ExpertFetch> fetch, next_fetch;
        Value guesses;  // of the next layer's choices. They come from later nodes

        bool makes_guesses = false;  // a copy of a router, on which no result depends
    };

    struct Node {
        std::variant<Step, MatmulNode, AttentionLaunch, IndexerLaunch, SparseAttentionLaunch, DeltaLaunch,
                     RecurrenceLaunch, HostLaunch>
            work;
        int width, count;  // of the result
        std::vector<Value> inputs;
        std::vector<Step> stores;
        bool needed_by_prefill = false;
    };

    // `max_positions` bounds the positions that attention reads.
    RowGraph(Executor& executor, int max_positions) : executor(executor), max_positions(max_positions) {}

    // A step that works on `v`, with the other inputs that its Op names. They broadcast as in NumPy.
    Value apply(Step step, Value v, Value x = {}, Value y = {});
    Value source(Step step, int width, int count, Value x = {}, Value y = {});
    Value contiguous(Value v);
    Value concatenated(Value first, Value second);
    Value sums(Value v);  // of each vector

    // The values with these indices, in vectors of `width`. Those of `second` are counted on from `first`'s.
    Value gathered(Value v, const std::vector<float>& indices, int width);
    Value gathered(Value first, Value second, const std::vector<float>& indices, int width);

    Value embedding(const Matrix& table, bool on_host, EmbeddingIndex index);
    // With M-RoPE, `axes` says which of a row's four positions turns each pair.
    Value angles(const std::vector<float>& frequencies, float gain, const std::vector<int>& axes = {});
    Value input(const float* rows, int width) const { return {-1, rows, 0, width, 1, width, width}; }
    const void* on_device(const void* data, size_t bytes);  // a copy that lasts as long as the program
    Value constant(const std::vector<float>& values);
    Value matmul(const Matrix& matrix, Value x);
    Value host_matmul(const Matrix& matrix, Value x);  // see HostMatmuls
    Value expert_matmul(const Matrix& matrices, int experts, Value x, Value ids, bool in_host_memory = false);

    // Gives the value to pass to attention(), which then comes after the store. Its first `value_columns`
    // are read as values. A GPU makes those finite, since a masked NaN would reach other rows. A key stays
    // NaN, so that the rows which do see it fail.
    Value store_in_cache(Value v, const Matrix& cells, int cache, int value_columns);
    Value attention(AttentionLaunch attention, const Mask& mask, Value q, Value keys, Value values,
                    Value sinks = {});
    // Both take what store_in_cache() gave. The first gives the second its `choices`.
    Value indexer(IndexerLaunch indexer, Value q, Value weights, Value keys);
    Value sparse_attention(SparseAttentionLaunch attention, Value q, Value choices, Value keys, Value values,
                           Value sinks = {});

    Value delta_rule(const DeltaLaunch& layer, Value mixed, Value log_decay, Value beta);
    Value recurrence(const RecurrenceLaunch& layer, std::vector<Value> inputs);
    // For each of `lags`, a vector with the values that `v` had so many tokens before, or zeros before the
    // text's start. It is a recurrent layer, with a state for each of the `slots`.
    Value earlier(Value v, std::vector<int> lags, int slots);

    Value host_op(HostLaunch op, std::vector<Value> inputs, int width, int count);

    // Writes a value to `to`, whose rows are `row_stride` floats apart.
    void output(Value v, float* to, int row_stride, bool needed_by_prefill);

    Executor& executor;
    const int max_positions;
    int max_rows = std::max(kMaxPassRows, executor.prompt_rows());  // that a pass of it may have
    std::vector<Node> nodes;
    std::vector<Mask> masks;
    std::vector<HostEmbedding> embeddings;
    std::vector<Memory> constants;
    size_t constant_bytes = 0;  // that those take, or would take but for a dry run
    int host_threads = 1;

    bool recurrent() const;
    bool is_whole(const Value& v) const;  // all of its node's result, in order

    template <class Work>
    bool made_by(const Value& v) const {
        return v.node >= 0 && std::holds_alternative<Work>(nodes[v.node].work);
    }

private:
    Value add(Node node);
    Value computed(Value v);
    Value whole_sums(Value v);
    void require_head_widths(const Matrix& keys, const Matrix& values) const;
    Value activations(const Matrix& matrix, int experts, Value x);

    std::vector<std::pair<std::vector<float>, Value>> angles_;
    std::map<std::vector<float>, Value> shared_constants_;
};

}  // namespace pydflash
