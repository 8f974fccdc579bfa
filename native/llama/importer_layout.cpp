// The ops that only move values about, and the sums that are built on them. Those that no view can express
// become a gather with fixed indices, which every device has.
#include "llama/importer.h"
#include "llama/importer_helpers.h"

namespace pydflash {

using namespace importing;

namespace {

using Place = std::array<int64_t, GGML_MAX_DIMS>;

// Calls `f` with each place in a tensor of this shape, in the order of memory, and lists the results.
template <class F>
std::vector<float> for_each_place(Tensor t, F f) {
    expect_plain(ggml_nelements(t) <= kMaxGathered, t);
    std::vector<float> results;
    for (int64_t i = 0; i < ggml_nelements(t); i++) {
        Place place;
        ggml_unravel_index(t, i, &place[0], &place[1], &place[2], &place[3]);
        results.push_back(f(place));
    }
    return results;
}

// The index of a place among a tensor's values. A short axis repeats.
int64_t index_in(Tensor t, const Place& place) {
    int64_t index = 0;
    for (int axis = GGML_MAX_DIMS - 1; axis >= 0; axis--)
        index = index * t->ne[axis] + place[axis] % t->ne[axis];
    return index;
}

size_t bytes_before(Tensor t, const Place& place) {
    size_t bytes = 0;
    for (int axis = 0; axis < GGML_MAX_DIMS; axis++) bytes += place[axis] * t->nb[axis];
    return bytes;
}

}  // namespace

// Results are laid out as ggml's are, so a view keeps its offset and strides if its outer axes make one.
Value Importer::view(Tensor t) {
    const Value whole = graph_.contiguous(value(viewed(t)));
    const int offset = offset_in_viewed(t);
    expect_plain(
        ggml_is_contiguous(viewed(t)) && offset + ggml_nbytes(t) / sizeof(float) <= size_t(whole.size()), t);
    bool strided = t->nb[0] == sizeof(float) || t->ne[0] == 1;
    int count = 1, stride = t->ne[0];
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++) {
        if (t->ne[axis] == 1) continue;
        if (count == 1) stride = t->nb[axis] / sizeof(float);
        strided &= t->nb[axis] == sizeof(float) * stride * count;
        count *= t->ne[axis];
    }
    if (strided) return whole.part(offset, t->ne[0], count, stride);
    const auto index = [&](const Place& place) { return offset + bytes_before(t, place) / sizeof(float); };
    return graph_.gathered(whole, for_each_place(t, index), t->ne[0]);
}

Value Importer::repeated(Tensor t, Tensor shape) {
    const Value v = value(t);
    if (ggml_are_same_shape(t, shape)) return v;
    const auto index = [&](const Place& place) { return index_in(t, place); };
    return graph_.gathered(v, for_each_place(shape, index), shape->ne[0]);
}

// The second input of an elementwise op. Steps themselves repeat one vector, or one value for each vector.
Value Importer::broadcast(Tensor t, Tensor shape) {
    const bool whole_vectors = t->ne[0] == 1 || t->ne[0] == shape->ne[0];
    const bool all_or_one = ggml_nrows(t) == 1 || ggml_nrows(t) == ggml_nrows(shape);
    return whole_vectors && all_or_one ? value(t) : repeated(t, shape);
}

Value Importer::concatenation(Tensor t) {
    for (int side : {0, 1}) {
        if (ggml_is_empty(t->src[side])) return graph_.contiguous(value(t->src[1 - side]));
    }
    const Value first = value(t->src[0]), second = value(t->src[1]);
    if (ggml_nrows(t) == 1) return graph_.concatenated(first, second);
    const int axis = ggml_get_op_params_i32(t, 0), border = t->src[0]->ne[axis];
    const auto index = [&](Place place) {
        if (place[axis] < border) return index_in(t->src[0], place);
        place[axis] -= border;
        return first.size() + index_in(t->src[1], place);
    };
    return graph_.gathered(first, second, for_each_place(t, index), t->ne[0]);
}

// Some of a small tensor of float16 or bfloat16 weights, as float32. They are converted once.
Value Importer::cast_weights(Tensor t) {
    const Tensor copied = viewed(t->src[0]), part = copied->op == GGML_OP_CONT ? copied->src[0] : t->src[0];
    const Tensor all = viewed(part);
    expect_plain(is_weights(part) && (all->type == GGML_TYPE_F16 || all->type == GGML_TYPE_BF16) &&
                     ggml_is_contiguous(all) && ggml_is_contiguous(t->src[0]) &&
                     ggml_nelements(part) == ggml_nelements(t) && ggml_nelements(all) <= kMaxGathered,
                 t);
    std::vector<uint16_t> halves(ggml_nelements(all));
    if (!model_.dry_run()) ggml_backend_tensor_get(all, halves.data(), 0, ggml_nbytes(all));
    std::vector<float> floats(halves.size());
    ggml_get_type_traits(all->type)->to_float(halves.data(), floats.data(), floats.size());
    const auto weight = [&](const Place& place) {
        return floats[(part->view_offs + bytes_before(part, place)) / sizeof(uint16_t)];
    };
    return graph_.constant(for_each_place(part, weight)).in_vectors_of(t->ne[0]);
}

// A matmul of two small results, such as the mixing of several residual streams.
Value Importer::matmul_of_results(Tensor t) {
    const Tensor a = t->src[0], b = t->src[1];
    expect_plain(a->ne[2] == b->ne[2] && a->ne[3] == b->ne[3] && a->ne[0] * ggml_nelements(t) <= kMaxGathered,
                 t);
    const auto factors = [&](Tensor side, int axis) {
        std::vector<float> indices;
        for (int64_t k = 0; k < a->ne[0]; k++) {
            const std::vector<float> term = for_each_place(
                t, [&](const Place& place) { return index_in(side, {k, place[axis], place[2], place[3]}); });
            indices.insert(indices.end(), term.begin(), term.end());
        }
        return graph_.gathered(value(side), indices, ggml_nelements(t));
    };
    const Value left = factors(a, 0), terms = graph_.apply(ops::multiply(), left, factors(b, 1));
    return graph_.source(ops::sum_vectors(terms.count), terms.width, 1, terms).in_vectors_of(t->ne[0]);
}

}  // namespace pydflash
