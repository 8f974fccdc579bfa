// Usage: ops DEVICE
//
// Runs each op of kernels/ops.h on random rows, beside the same arithmetic in ggml's ops on the CPU. A line
// has the op, a description, and the largest difference as a share of ggml's largest value.
#include <bit>
#include <cmath>
#include <cstdio>

#include "matmul_rig.h"
#include "runtime/ggml_graph.h"

using namespace pydflash;

namespace {

constexpr int kRows = 70;  // a chain, which reaches into attention's second partition
constexpr int kCells = 256;

// The same values in our graph and in ggml's. There, the axes are the width, the vectors and the rows.
struct Both {
    Value ours;
    ggml_tensor* theirs;
};

class Case {
public:
    explicit Case(std::shared_ptr<Executor> executor) : graph(*executor, kCells), executor_(executor) {}

    ggml_context_ptr context{ggml_init({.mem_size = 32 << 20})};
    ggml_context* g = context.get();
    RowGraph graph;
    std::mt19937 random;

    Both input(int width, int count) {
        ggml_tensor* t = filled(ggml_new_tensor_3d(g, GGML_TYPE_F32, width, count, kRows));
        return {graph.input(upload(t), width * count).in_vectors_of(width), t};
    }

    Both weights(int width, int count) {
        ggml_tensor* t = filled(ggml_new_tensor_2d(g, GGML_TYPE_F32, width, count));
        return {Value::of(upload(t), width, count), t};
    }

    // Each row has `count` of them, below `limit`.
    Both indices(int count, int limit) {
        ggml_tensor* t = ggml_new_tensor_2d(g, GGML_TYPE_I32, count, kRows);
        std::vector<float> floats;
        for (int32_t& index : std::span(static_cast<int32_t*>(t->data), count * kRows))
            floats.push_back(index = random() % limit);
        return {graph.input(graph.constant(floats).weights, count), t};
    }

    std::pair<Matrix, ggml_tensor*> matrix(ggml_type type, int rows, int cols) {
        ggml_tensor* t = ggml_new_tensor_2d(g, type, cols, rows);
        std::ranges::copy(random_weights(type, rows, cols, random), static_cast<uint8_t*>(t->data));
        return {{upload(t), type, rows, cols, t->nb[1]}, t};
    }

    // The rows' positions, which are their tokens too.
    ggml_tensor* positions() {
        ggml_tensor* t = ggml_new_tensor_1d(g, GGML_TYPE_I32, kRows);
        std::iota(static_cast<int32_t*>(t->data), static_cast<int32_t*>(t->data) + kRows, 0);
        return t;
    }

    // Prints the line for `op`, which must be in the program.
    void compare(Op op, const std::string& description, Value ours, ggml_tensor* theirs) {
        const Memory out = executor_->allocate(sizeof(float) * kRows * ours.size());
        graph.output(ours, static_cast<float*>(out.get()), ours.size(), false);
        Pass pass(executor_, schedule(std::move(graph), kRows, kRows));
        require(has(pass.scheduled().program, op), op_traits(op).name, " is not in its program");
        std::vector<int32_t> counting(kRows);
        std::iota(counting.begin(), counting.end(), 0);
        const Pass::Sequence chain{.tokens = counting, .depths = counting, .cells = {counting}};
        pass.run({&chain, 1});
        const float* found = executor_->fetch(static_cast<float*>(out.get()), kRows * ours.size());

        theirs = ggml_cont(g, theirs);
        ggml_cgraph* reference = ggml_new_graph(g);
        ggml_build_forward_expand(reference, theirs);
        ggml_backend_graph_compute(start_backend(find_device("cpu"), 1).get(), reference);
        require(ggml_nelements(theirs) == kRows * ours.size(), op_traits(op).name, " has another shape");
        float difference = 0, largest = 0;
        for (int i = 0; i < ggml_nelements(theirs); i++) {
            const float expected = theirs->type == GGML_TYPE_I32 ? static_cast<int32_t*>(theirs->data)[i]
                                                                 : static_cast<float*>(theirs->data)[i];
            difference = std::max(difference,
                                  std::isnan(found[i] - expected) ? INFINITY : std::abs(found[i] - expected));
            largest = std::max(largest, std::abs(expected));
        }
        std::printf("%s\t%s\t%g\n", op_traits(op).name, description.c_str(), difference / largest);
    }

private:
    static bool has(const Program& program, Op op) {
        for (const Launch& launch : program.launches) {
            const auto* elementwise = std::get_if<ElementwiseLaunch>(&launch);
            for (size_t i = 0; elementwise && i < elementwise->kernels.size(); i++) {
                for (const Step& step : elementwise->kernels[i].steps) {
                    if (step.op == op) return true;
                }
            }
        }
        return false;
    }

    ggml_tensor* filled(ggml_tensor* t) {
        std::ranges::copy(normal_values(ggml_nelements(t), 1, random), static_cast<float*>(t->data));
        return t;
    }

    const float* upload(ggml_tensor* t) {
        return static_cast<const float*>(graph.on_device(t->data, ggml_nbytes(t)));
    }

    std::shared_ptr<Executor> executor_;
};

using Tensor = ggml_tensor*;
using Context = ggml_context*;

// The ops that work on `count` vectors of `width` of any size.
void check_shape(std::shared_ptr<Executor> executor, int width, int count) {
    const std::string shape = concat(count, "x", width);
    const auto unary = [&](Step step, const char* how, const std::function<Tensor(Context, Tensor)>& theirs) {
        Case c(executor);
        const Both v = c.input(width, count);
        c.compare(step.op, shape + how, c.graph.apply(step, v.ours), theirs(c.g, v.theirs));
    };
    unary(ops::affine(3, -1), "", [](Context g, Tensor v) { return ggml_scale_bias(g, v, 3, -1); });
    unary(ops::clamp(-0.5, 1), "",
          [](Context g, Tensor v) { return ggml_clamp(g, ggml_cont(g, v), -0.5, 1); });
    unary(ops::rms_norm(0.1), "", [](Context g, Tensor v) { return ggml_rms_norm(g, v, 0.1); });
    unary(ops::layer_norm(0.1), "", [](Context g, Tensor v) { return ggml_norm(g, v, 0.1); });
    unary(ops::softmax(), "", ggml_soft_max);
    unary(ops::argsort(), "", [](Context g, Tensor v) { return ggml_argsort(g, v, GGML_SORT_ORDER_DESC); });
    unary(ops::normalize({.epsilon = 3, .floor = 2}), "", [](Context g, Tensor v) {
        return ggml_div(g, v, ggml_clamp(g, ggml_scale_bias(g, ggml_sum_rows(g, v), 1, 3), 2, INFINITY));
    });
    using enum Function;
    unary(ops::activate(kSilu), " silu", ggml_silu);
    unary(ops::activate(kSigmoid), " sigmoid", ggml_sigmoid);
    unary(ops::activate(kTanh), " tanh", ggml_tanh);
    unary(ops::activate(kRelu), " relu", ggml_relu);
    unary(ops::activate(kGelu), " gelu, float16", ggml_gelu);
    unary(ops::activate(kGeluErf), " gelu_erf", ggml_gelu_erf);
    unary(ops::activate(kGeluQuick), " gelu_quick, float16", ggml_gelu_quick);
    unary(ops::activate(kSoftplus), " softplus", ggml_softplus);
    unary(ops::activate(kExp), " exp", ggml_exp);
    unary(ops::activate(kSquare), " square", ggml_sqr);
    {
        Case c(executor);
        const Both v = c.input(width, count);
        const Value positive = c.graph.apply(ops::activate(kExp), v.ours);
        c.compare(Op::kActivate, shape + " sqrt", c.graph.apply(ops::activate(kSqrt), positive),
                  ggml_sqrt(c.g, ggml_exp(c.g, v.theirs)));
    }

    const auto binary = [&](Step step, const char* how, int x_width, int x_count,
                            const std::function<Tensor(Context, Tensor, Tensor)>& theirs) {
        Case c(executor);
        const Both v = c.input(width, count), x = c.input(x_width, x_count);
        c.compare(step.op, concat(shape, " with ", x_count, "x", x_width, how),
                  c.graph.apply(step, v.ours, x.ours), theirs(c.g, v.theirs, x.theirs));
    };
    for (const auto& [x_width, x_count] : {std::pair(width, count), {width, 1}, {1, count}}) {
        binary(ops::add(), "", x_width, x_count, ggml_add);
        binary(ops::multiply(), "", x_width, x_count, ggml_mul);
        binary(ops::divide(), "", x_width, x_count, ggml_div);
    }
    binary(ops::gate({kSilu}), "", width, count, ggml_swiglu_split);
    binary(ops::gate({kSilu, params::Gate::kClamped, 1}), " clamped", width, count,
           [](Context g, Tensor v, Tensor x) { return ggml_swiglu_clamp(g, v, x, 1); });
    binary(ops::gate({kGeluQuick, params::Gate::kClampedPlusOne, 1}), " plus one", width, count,
           [](Context g, Tensor v, Tensor x) { return ggml_swiglu_oai(g, v, x, 1.702f, 1); });

    for (Op op : {Op::kLoad, Op::kStore}) {
        Case c(executor);
        const Both v = c.input(width, count);
        const Tensor t = v.theirs;
        c.compare(op, shape, v.ours.part(4, width / 2, count, width),
                  ggml_view_3d(c.g, t, width / 2, count, kRows, t->nb[1], t->nb[2], 4 * sizeof(float)));
    }
    {
        Case c(executor);
        const Both x = c.input(1, width), ids = c.indices(count, width);
        c.compare(Op::kGather, shape, c.graph.source(ops::gather(width), 1, count, x.ours, ids.ours),
                  ggml_get_rows(c.g, x.theirs, ids.theirs));
    }
    {
        Case c(executor);
        const Both x = c.input(width, count), y = c.input(1, count);
        const Tensor terms = ggml_cont(c.g, ggml_transpose(c.g, ggml_mul(c.g, x.theirs, y.theirs)));
        c.compare(Op::kSumVectors, shape, c.graph.source(ops::sum_vectors(count), width, 1, x.ours, y.ours),
                  ggml_sum_rows(c.g, terms));
    }
    {
        Case c(executor);
        const Both v = c.input(width, count), biases = c.weights(width, 6), ids = c.indices(count, 6);
        c.compare(Op::kAddExpertBias, shape,
                  c.graph.apply(ops::add_expert_bias(6), v.ours, biases.ours, ids.ours),
                  ggml_add_id(c.g, v.theirs, biases.theirs, ids.theirs));
    }
    for (const Op op : {Op::kAngles, Op::kRope}) {
        Case c(executor);
        const Both v = c.input(width, count);
        const int pairs = 16;
        const bool neighbours = op == Op::kRope;
        std::vector<float> frequencies;
        for (int pair = 0; pair < pairs; pair++) frequencies.push_back(std::pow(1e4, -1.0 * pair / pairs));
        c.compare(op, shape + (neighbours ? " neighbours" : " halves"),
                  c.graph.apply(ops::rope({pairs, neighbours}), v.ours, c.graph.angles(frequencies, 1.5)),
                  ggml_rope_ext(c.g, v.theirs, c.positions(), nullptr, 2 * pairs,
                                neighbours ? GGML_ROPE_TYPE_NORMAL : GGML_ROPE_TYPE_NEOX, 0, 1e4, 1, 0, 1.5,
                                32, 1));
    }
}

void check_hadamard(std::shared_ptr<Executor> executor, int width) {
    Case c(executor);
    const Both v = c.input(width, 2);
    const Tensor matrix = ggml_new_tensor_2d(c.g, GGML_TYPE_F32, width, width);
    for (int i = 0; i < width * width; i++)
        static_cast<float*>(matrix->data)[i] =
            (std::popcount<unsigned>(i / width & i) % 2 ? -1 : 1) / std::sqrt(width);
    c.compare(Op::kHadamard, concat(width), c.graph.apply(ops::hadamard(), v.ours),
              ggml_mul_mat(c.g, matrix, v.theirs));
}

void check_embedding(std::shared_ptr<Executor> executor, bool on_host) {
    Case c(executor);
    auto [table, tensor] = c.matrix(GGML_TYPE_Q8_0, kRows, 96);
    if (on_host) table.data = tensor->data;
    c.compare(Op::kEmbedding, on_host ? "on the host" : "on the device",
              c.graph.embedding(table, on_host, EmbeddingIndex::kToken),
              ggml_get_rows(c.g, tensor, c.positions()));
}

void check_block_conv(std::shared_ptr<Executor> executor, int group) {
    constexpr int kWidth = 96, kTaps = 3;
    const int groups = kWidth / group;
    Case c(executor);
    const Both x = c.input(kWidth, 1), base = c.weights(kWidth, kTaps), varying = c.input(groups, kTaps);
    const Tensor spread = ggml_repeat_4d(c.g, ggml_reshape_4d(c.g, varying.theirs, 1, groups, kTaps, kRows),
                                         group, groups, kTaps, kRows);
    const Tensor taps = ggml_add(c.g, ggml_reshape_3d(c.g, spread, kWidth, kTaps, kRows), base.theirs);
    Tensor sum = nullptr;
    for (int tap = 0; tap < kTaps; tap++) {
        const Tensor padded = ggml_pad_ext(c.g, x.theirs, 0, 0, 0, 0, tap, 0, 0, 0);
        const Tensor term =
            ggml_mul(c.g, ggml_view_3d(c.g, padded, kWidth, 1, kRows, padded->nb[1], padded->nb[2], 0),
                     ggml_view_3d(c.g, taps, kWidth, 1, kRows, taps->nb[1], taps->nb[2], tap * taps->nb[1]));
        sum = sum ? ggml_add(c.g, sum, term) : term;
    }
    c.compare(
        Op::kBlockConv, concat("groups of ", group),
        c.graph.source(ops::block_conv({base.ours.weights, kTaps, group}), kWidth, 1, x.ours, varying.ours),
        sum);
}

// Causal attention with sinks shows both what was stored in the cache and how the partitions were merged.
void check_attention(std::shared_ptr<Executor> executor, Op op, int width) {
    constexpr int kHeads = 4, kKeyHeads = 2;
    Case c(executor);
    const Both q = c.input(width, kHeads), k = c.input(width, kKeyHeads), v = c.input(width, kKeyHeads);
    const Both sinks = c.weights(kHeads, 1);
    const auto cache = [&] {
        const size_t stride = ggml_row_size(GGML_TYPE_F16, kKeyHeads * width);
        const void* cells = c.graph.constants.emplace_back(executor->allocate(kCells * stride)).get();
        return Matrix{cells, GGML_TYPE_F16, kCells, kKeyHeads * width, stride};
    };
    AttentionLaunch launch{.keys = cache(),
                           .values = cache(),
                           .key_heads = kKeyHeads,
                           .cells = {.ring_size = kCells},
                           .scale = 0.1};
    const Value keys = c.graph.store_in_cache(k.ours, launch.keys, 0, 0),
                values = c.graph.store_in_cache(v.ours, launch.values, 0, v.ours.size());
    launch.keys.cols = launch.values.cols = width;

    const auto by_head = [&](Tensor t) { return ggml_cont(c.g, ggml_permute(c.g, t, 0, 2, 1, 3)); };
    const Tensor mask = ggml_new_tensor_2d(c.g, GGML_TYPE_F32, kRows, kRows);
    for (int i = 0; i < kRows * kRows; i++)
        static_cast<float*>(mask->data)[i] = i % kRows > i / kRows ? -INFINITY : 0;
    const Tensor scores = ggml_mul_mat(c.g, by_head(k.theirs), by_head(q.theirs));
    const Tensor shares = ggml_soft_max_ext(c.g, scores, mask, launch.scale, 0);
    ggml_soft_max_add_sinks(shares, sinks.theirs);
    const Tensor mixed = ggml_mul_mat(c.g, ggml_cont(c.g, ggml_transpose(c.g, by_head(v.theirs))), shares);
    c.compare(op, concat("heads of ", width, ", float16"),
              c.graph.attention(launch, {.group = kHeads / kKeyHeads}, q.ours, keys, values, sinks.ours),
              by_head(mixed));
}

void check_activations(std::shared_ptr<Executor> executor) {
    Case c(executor);
    const Both x = c.input(512, 1);
    const auto [matrix, tensor] = c.matrix(GGML_TYPE_Q8_0, 64, 512);
    c.compare(Op::kStoreActivations, "bytes", c.graph.matmul(matrix, x.ours),
              ggml_mul_mat(c.g, tensor, x.theirs));
}

}  // namespace

int main(int, char** argv) {
    const std::shared_ptr<Executor> executor = make_executor(find_device(argv[1]), 1);
    check_shape(executor, 64, 4);   // several vectors in a warp
    check_shape(executor, 576, 1);  // one in several warps
    check_shape(executor, 44, 3);   // no multiple of 8
    for (int width : {64, 512}) check_hadamard(executor, width);
    for (bool on_host : {false, true}) check_embedding(executor, on_host);
    for (int group : {16, 3}) check_block_conv(executor, group);
    check_attention(executor, Op::kStoreCache, 64);
    check_attention(executor, Op::kMergePartitions, 128);
    check_activations(executor);
}
