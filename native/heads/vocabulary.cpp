#include "heads/vocabulary.h"

#include <utility>

#include "core/checks.h"
#include "kernels/cpu/screen.h"

namespace pydflash {
namespace {

Transform checked(const LogitScale& scale) {
    const auto positive = [](const char* name, float value) {
        require(value > 0 && std::isfinite(value), name, " must be a finite number above 0, not ", value);
        return value;
    };
    return {positive("output_multiplier", scale.output_multiplier),
            scale.soft_cap ? positive("soft_cap", *scale.soft_cap) : 0};
}

}  // namespace

Vocabulary::Vocabulary(Runtime& runtime, std::string_view name, const Array& matrix, const Options& options)
    : runtime_(runtime), transform_(checked(options.scale)), tokens_(options.tokens) {
    if (matrix) expect(matrix, name, Elements::kWeights, {kAny, kAny});
    require(tokens_ > 0, "the vocabulary is empty");
    const auto& shard = runtime.shard;
    rows_ = shard ? shard->stop - shard->start : tokens_;
    const int64_t given = matrix ? matrix.shape[0] : rows_;

    if (shard) {
        require(!options.target_ids, "target_ids cannot be used with a shard");
        require(shard->stop <= tokens_, "the shard ends at token ", shard->stop, " of ", tokens_);
        require(given >= rows_, name, " has ", given, " rows, but its shard has ", rows_, " tokens");
    } else if (options.target_ids) {
        expect(options.target_ids, "target_ids", Elements::kIntegers, {kAny});
        rows_ = in_range("the length of target_ids", options.target_ids.shape[0], 1, given);
        const Array ids = runtime.to_host("target_ids", options.target_ids);
        for (int i = 0; i < rows_; i++)
            target_ids_.push_back(in_range("target_ids", ints_of(ids)[i], 0, tokens_ - 1));
        const Matrix table{target_ids_.data(), GGML_TYPE_I32, 1, rows_, rows_ * sizeof(int32_t)};
        id_table_ = runtime.add_bytes(table, nullptr);
    } else {
        require(given > 0 && std::abs(given - tokens_) <= kMaxPadding, name, " has ", given,
                " rows, but the vocabulary has ", tokens_, " tokens");
        tokens_ = rows_ = std::min<int64_t>(given, tokens_);
    }
    if (!matrix) return;

    const Array used = matrix.slice(0, 0, rows_);
    matrix_ = runtime.add_matrix(name, used, options.type);
    require(!options.screen || runtime.fused, "a screen needs the fused path, which does not serve ",
            type_name(matrix_->type), " here");
    if (!options.screen || rows_ <= kShortlist) return;
    const Array host = runtime.to_host(name, used);
    const Screen screen =
        make_screen({host.data, host.type, rows_, matrix_->cols, static_cast<size_t>(host.strides[0])},
                    runtime.n_threads);
    screen_ = runtime.add_bytes(screen.matrix, screen.memory);
    mean_ = runtime.add_vector("the mean row", Array::of(screen.mean.data(), {matrix_->cols}), matrix_->cols);
    runtime.screen_bytes += rows_ * screen.matrix.stride;
    runtime.screened_tokens = std::max(runtime.screened_tokens, rows_);
}

IdMap Vocabulary::id_map() const {
    return {id_table_ ? static_cast<const int32_t*>(id_table_->data) : nullptr,
            runtime_.shard ? runtime_.shard->start : 0};
}

void Vocabulary::check_width(std::string_view name, const Array& logits) const {
    const int64_t width = logits.shape.back();
    require(width >= rows_ && width <= rows_ + kMaxPadding, name, " has ", width, " columns; expected ",
            rows_);
}

void Vocabulary::top_k(Call& call, TopK args) const {
    args.head = *matrix_;
    if (screen_ && !args.cache.data && args.x.count <= kMaxScreenedRows) {
        args.screen = *screen_;
        args.mean = static_cast<const float*>(mean_->data);
    }
    top_k_of_base(call, args);
}

void Vocabulary::top_k_of_base(Call& call, TopK args) const {
    args.vocab = rows_;
    args.id_map = id_map();
    if (!runtime_.shard) return call->top_k(args);

    // Sharded: this process finds the best of its own slice, and the exchange merges those of all slices.
    const int rows = std::max(args.x.count, args.base.count);
    const Array ids = call.temporary(GGML_TYPE_I32, {rows, args.k});
    const Array values = args.values ? Array(args.values, GGML_TYPE_F32, ids.shape, ids.gpu)
                                     : call.temporary(GGML_TYPE_F32, ids.shape);
    const Ints result = std::exchange(args.ids, ints_of(ids));
    args.values = values.as<float>();
    if (rows_ > 0) {
        call->top_k(args);
    } else {  // An empty slice has nothing to scan, but still owes top_k's side results.
        if (args.lookup.table.data) call->gather(args.lookup);
        if (args.projection.data) call->project(args.projection, args.x, args.projected);
    }
    runtime_.shard->exchange(ids, values,
                             args.log_sums ? Array(args.log_sums, GGML_TYPE_F32, {rows}, ids.gpu) : Array());

    // The exchange is the caller's code, and its ids will index tables. On the host, checking them is free.
    if (ids.gpu == Array::kHost) call.check_range("an id from the exchange", ids, 0, tokens_ - 1);
    call->take({ints_of(ids), rows * args.k, {}, result, rows * args.k});
}

}  // namespace pydflash
