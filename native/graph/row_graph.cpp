#include "graph/row_graph.h"

#include <algorithm>
#include <bit>

#include "core/checks.h"
#include "runtime/partitions.h"

namespace pydflash {

Value RowGraph::add(Node node) {
    nodes.push_back(std::move(node));
    const Node& added = nodes.back();
    return {static_cast<int>(nodes.size()) - 1, nullptr, 0, added.width, added.count, added.width};
}

bool RowGraph::recurrent() const {
    return std::ranges::any_of(nodes, [](const Node& node) {
        return std::holds_alternative<DeltaLaunch>(node.work) ||
               std::holds_alternative<RecurrenceLaunch>(node.work);
    });
}

bool RowGraph::is_whole(const Value& v) const {
    return v.node >= 0 && v.contiguous() && v.size() == nodes[v.node].width * nodes[v.node].count;
}

Value RowGraph::apply(Step step, Value v, Value x, Value y) {
    const OpTraits traits = op_traits(step.op);
    if (traits.op_class == OpTraits::kVector) {
        require<Unsupported>(v.width <= kMaxVectorWidth, "it has a norm over ", v.width, " values");
        require<Unsupported>(
            step.op != Op::kHadamard || (v.width >= 8 && std::has_single_bit<unsigned>(v.width)),
            "it has a Hadamard transform of ", v.width, " values");
    }
    if (traits.commutes && x.size() > v.size()) std::swap(v, x);
    if (traits.binary) {
        require<Unsupported>((x.width == v.width || x.width == 1) && (x.count == v.count || x.count == 1),
                             "it broadcasts ", x.count, " x ", x.width, " values over ", v.count, " x ",
                             v.width);
    }
    step.width = v.width;
    return add({step, v.width, v.count, {v, x, y}});
}

Value RowGraph::source(Step step, int width, int count, Value x, Value y) {
    step.width = width;
    return add({step, width, count, {{}, x, y}});
}

Value RowGraph::contiguous(Value v) {
    return v.contiguous() ? v : source(ops::load(), v.width, v.count, v);
}

// Both are stored side by side. The load names them as inputs only so that it comes after the stores.
Value RowGraph::concatenated(Value first, Value second) {
    const int width = first.size() + second.size();
    constant_bytes += sizeof(float) * max_rows * width;
    float* both = static_cast<float*>(
        constants.emplace_back(executor.allocate(sizeof(float) * max_rows * width)).get());
    first = computed(first), second = computed(second);
    output(first, both, width, false), output(second, both + first.size(), width, false);
    return add(
        {Step{.op = Op::kLoad, .width = width}, width, 1, {{}, input(both, width), {}, first, second}});
}

Value RowGraph::gathered(Value v, const std::vector<float>& indices, int width) {
    require<Unsupported>(v.size() <= kMaxGathered, "it rearranges ", v.size(), " values of a token");
    return source(ops::gather(v.size()), width, indices.size() / width, v, constant(indices));
}

// Each side is gathered to the full size, and multiplied by 0 where the other's values belong.
Value RowGraph::gathered(Value first, Value second, const std::vector<float>& indices, int width) {
    const auto side = [&](Value v, int begin) {
        std::vector<float> own, mask;
        for (float index : indices) {
            mask.push_back(index >= begin && index < begin + v.size());
            own.push_back(mask.back() ? index - begin : 0);
        }
        return apply(ops::multiply(), gathered(v, own, width), constant(mask).in_vectors_of(width));
    };
    const Value left = side(first, 0);
    return apply(ops::add(), left, side(second, first.size()));
}

// The vectors are transposed, and then added up in stages, so that no thread has a long sum to itself.
Value RowGraph::sums(Value v) {
    constexpr int kLongestSum = 32;
    const int count = v.count;
    std::vector<float> transposed;
    for (int i = 0; i < v.size(); i++) transposed.push_back(i % count * v.width + i / count);
    Value rest = gathered(v, transposed, v.size());
    for (int terms = v.width; terms > 1;) {
        int now = std::min(terms, kLongestSum);
        while (terms % now) now--;
        if (now == 1) now = terms;
        terms /= now;
        rest = source(ops::sum_vectors(now), terms * count, 1, rest.in_vectors_of(terms * count));
    }
    return rest.in_vectors_of(1);
}

// The value as the whole result of a step, which can be given stores.
Value RowGraph::computed(Value v) {
    if (is_whole(v) && std::holds_alternative<Step>(nodes[v.node].work)) return v;
    return source(ops::load(), v.width, v.count, v);
}

// The value in one piece, and not as the partial sums that a matmul may leave.
Value RowGraph::whole_sums(Value v) {
    return v.node >= 0 && std::holds_alternative<MatmulNode>(nodes[v.node].work) ? computed(v)
                                                                                 : contiguous(v);
}

Value RowGraph::embedding(const Matrix& table, bool on_host, EmbeddingIndex index) {
    require<Unsupported>(executor.reads_weights(table.type), "it has a table of type ",
                         type_name(table.type));
    Step step{.op = Op::kEmbedding, .embedding = {table, index, -1}};
    if (on_host && !executor.on_host()) {
        require<Unsupported>(embeddings.size() < kMaxEmbeddings, "it has too many tables on the host");
        embeddings.push_back({table, index == EmbeddingIndex::kPosition});
        step.embedding.on_host = embeddings.size() - 1;
    }
    return source(step, table.cols, 1);
}

const void* RowGraph::on_device(const void* data, size_t bytes) {
    constant_bytes += bytes;
    void* memory = constants.emplace_back(executor.allocate(bytes)).get();
    executor.upload(memory, data, bytes);
    return memory;
}

Value RowGraph::constant(const std::vector<float>& values) {
    Value& known = shared_constants_[values];
    if (known) return known;
    const void* copy = on_device(values.data(), values.size() * sizeof(float));
    return known = Value::of(static_cast<const float*>(copy), values.size());
}

// Layers mostly share their angles, which are then worked out once a pass.
Value RowGraph::angles(const std::vector<float>& frequencies, float gain, const std::vector<int>& axes) {
    std::vector<float> table = frequencies;
    table.insert(table.end(), axes.begin(), axes.end());
    std::vector<float> key = table;
    key.push_back(axes.size());
    key.push_back(gain);
    for (const auto& [known, value] : angles_) {
        if (known == key) return value;
    }
    const int count = frequencies.size();
    const Value made =
        source({.op = Op::kAngles, .angles = {count, gain, !axes.empty()}}, 2 * count, 1, constant(table));
    return angles_.emplace_back(key, made).second;
}

// Kernels that read floats take neither partial sums nor weights. The others take what a step has stored.
Value RowGraph::activations(const Matrix& matrix, int experts, Value x) {
    require<Unsupported>(executor.reads_weights(matrix.type), "it has weights of type ",
                         type_name(matrix.type));
    require<Unsupported>(x.count == 1 || x.width % kChunk == 0 || x.width <= kMaxVectorWidth,
                         "its experts have ", x.width, " columns");
    x = computed(x);
    const int format = executor.activation_format(matrix, experts);
    std::vector<Step>& stores = nodes[x.node].stores;
    const bool stored = std::ranges::any_of(stores, [&](const Step& store) {
        return store.op == Op::kStoreActivations && store.activations.format == format &&
               store.width == x.width;
    });
    if (format != kFloatActivations && !stored)
        stores.push_back(
            {.op = Op::kStoreActivations, .width = x.width, .activations = {nullptr, format, x.count}});
    return x;
}

Value RowGraph::matmul(const Matrix& matrix, Value x) {
    return add({MatmulNode{matrix}, matrix.rows, 1, {activations(matrix, 0, x)}});
}

Value RowGraph::host_matmul(const Matrix& matrix, Value x) {
    return add({MatmulNode{.matrix = matrix, .in_host_memory = true}, matrix.rows, 1, {computed(x)}});
}

Value RowGraph::expert_matmul(const Matrix& matrices, int experts, Value x, Value ids, bool in_host_memory) {
    require<Unsupported>(ids.count == 1 && (x.count == 1 || x.count == ids.width),
                         "it shares inputs among experts in an unusual way");
    return add({MatmulNode{matrices, experts, in_host_memory},
                matrices.rows / experts,
                ids.width,
                {activations(matrices, experts, x), ids}});
}

Value RowGraph::store_in_cache(Value v, const Matrix& cells, int cache, int value_columns) {
    require<Unsupported>(executor.keeps_cache(cells.type), "its cache is of type ", type_name(cells.type));
    v = computed(v);
    nodes[v.node].stores.push_back({.op = Op::kStoreCache, .store_cache = {cells, cache, value_columns}});
    nodes[v.node].needed_by_prefill = true;
    return v;
}

void RowGraph::require_head_widths(const Matrix& keys, const Matrix& values) const {
    const int widest = executor.on_host() ? kMaxHostHeadWidth : kMaxGpuHeadWidth;
    for (int width : {keys.cols, values.cols})
        require<Unsupported>(width % 8 == 0 && width <= widest, "its heads are ", width, " wide");
}

Value RowGraph::attention(AttentionLaunch attention, const Mask& mask, Value q, Value keys, Value values,
                          Value sinks) {
    require_head_widths(attention.keys, attention.values);
    attention.mask = std::ranges::find(masks, mask) - masks.begin();
    if (attention.mask == std::ssize(masks)) masks.push_back(mask);
    require<Unsupported>(masks.size() <= kMaxMasks, "its layers have too many kinds of attention");
    attention.cache = mask.cache, attention.group = mask.group;

    const int width = attention.values.cols, entry = width + AttentionLaunch::kExtra;
    const int partitions = partition_of(max_positions - 1) + 1;
    const Value partial = add({attention, entry, partitions * q.count, {computed(q), keys, values, sinks}});
    return source({.op = Op::kMergePartitions, .merge = {attention.mask}}, width, q.count,
                  partial.part(0, width, q.count, entry), sinks);
}

Value RowGraph::indexer(IndexerLaunch indexer, Value q, Value weights, Value keys) {
    const int width = indexer.keys.cols;
    indexer.heads = q.size() / width;
    require<Unsupported>(
        width % 8 == 0 && width <= IndexerLaunch::kMaxWidth && indexer.heads <= IndexerLaunch::kMaxHeads,
        "its indexer has ", indexer.heads, " heads that are ", width, " wide");
    indexer.max_blocks = indexer.blocks(max_positions - 1);
    indexer.top = std::min(indexer.top, indexer.max_blocks);
    const int most_cells = (indexer.top + 1) * indexer.block - 1 + indexer.newest;
    q = computed(q);
    if (weights) weights = whole_sums(weights);
    return add({indexer, 1 + most_cells, indexer.choices(), {q, weights, keys}});
}

Value RowGraph::sparse_attention(SparseAttentionLaunch attention, Value q, Value choices, Value keys,
                                 Value values, Value sinks) {
    require_head_widths(attention.keys, attention.values);
    require<Unsupported>(choices.count == 1 || choices.count == attention.key_heads, "its indexer makes ",
                         choices.count, " choices for ", attention.key_heads, " key heads");
    const int heads = q.size() / attention.keys.cols;
    attention.group = heads / attention.key_heads;
    return add({attention, attention.values.cols, heads, {computed(q), keys, values, sinks, choices}});
}

Value RowGraph::delta_rule(const DeltaLaunch& layer, Value mixed, Value log_decay, Value beta) {
    require<Unsupported>(
        layer.taps <= kMaxConvTaps && (layer.width == 32 || layer.width == 64 || layer.width == 128),
        "its recurrent heads are ", layer.width, " wide, with ", layer.taps, " taps");
    for (const Node& node : nodes) {
        const auto* other = std::get_if<DeltaLaunch>(&node.work);
        require<Unsupported>(!other || (other->width == layer.width && other->heads == layer.heads &&
                                        other->key_heads == layer.key_heads),
                             "its recurrent layers differ in shape");
    }
    return add(
        {layer, layer.width, layer.heads, {computed(mixed), computed(log_decay), computed(beta)}, {}, true});
}

Value RowGraph::recurrence(const RecurrenceLaunch& layer, std::vector<Value> inputs) {
    const int widest =
        layer.kind == RecurrenceLaunch::kConvolution ? kMaxConvolutionWidth : kMaxRecurrenceWidth;
    require<Unsupported>(layer.width <= widest, "its recurrent states are ", layer.width, " wide");
    for (Value& input : inputs) input = whole_sums(input);
    return add({layer, layer.head_rows, layer.heads, std::move(inputs), {}, true});
}

// A convolution with one weight of 1 for each channel. A lag that is too long for it takes two in a row.
Value RowGraph::earlier(Value v, std::vector<int> lags, int slots) {
    const int size = v.size(), longest = std::ranges::max(lags);
    if (longest == 0) return contiguous(v).in_vectors_of(size);
    if (lags.size() == 1 && longest > kMaxConvolutionWidth)
        return earlier(earlier(v, {kMaxConvolutionWidth}, slots), {longest - kMaxConvolutionWidth}, slots);

    const int channels = size * lags.size();
    std::vector<float> weights(channels * (longest + 1)), sources;
    for (int channel = 0; channel < channels; channel++) {
        weights[channel * (longest + 1) + longest - lags[channel / size]] = 1;
        sources.push_back(channel % size);
    }
    RecurrenceLaunch layer{.kind = RecurrenceLaunch::kConvolution,
                           .slot_stride = channels * longest,
                           .width = longest,
                           .heads = channels,
                           .weights = constant(weights).weights};
    layer.states = static_cast<float*>(
        constants.emplace_back(executor.allocate(sizeof(float) * slots * layer.slot_stride)).get());
    return recurrence(layer, {lags.size() == 1 ? v : gathered(v, sources, size)}).in_vectors_of(size);
}

Value RowGraph::host_op(HostLaunch op, std::vector<Value> inputs, int width, int count) {
    for (Value& input : inputs) input = whole_sums(input);
    return add({std::move(op), width, count, std::move(inputs)});
}

// A matmul can write there itself, unless it has several readers.
void RowGraph::output(Value v, float* to, int row_stride, bool needed_by_prefill) {
    const bool direct = is_whole(v) && v.node + 1 == std::ssize(nodes) && row_stride == v.size() &&
                        std::holds_alternative<MatmulNode>(nodes[v.node].work);
    Node& node = nodes[direct ? v.node : computed(v).node];
    node.stores.push_back({.op = Op::kStore, .x = {to, row_stride, v.size(), v.size()}});
    node.needed_by_prefill |= needed_by_prefill;
}

}  // namespace pydflash
