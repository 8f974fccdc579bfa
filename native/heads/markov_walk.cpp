#include "heads/markov_walk.h"

namespace pydflash {

MarkovChain::Walk::Walk(const MarkovChain& head, Call& call, const Inputs& all, int64_t first, int rows,
                        const Steps& out)
    : head_(head),
      call_(call),
      rows_(rows),
      steps_((all.base_logits ? all.base_logits : all.hidden).shape[1]) {
    const auto mine = [&](const Array& array) { return array.slice(0, first, rows); };
    const auto by_slot = [&](const Array& array) { return all.idx_map ? array : mine(array); };
    const int rank = head.rank();
    base_ = call.in("base_logits", mine(all.base_logits));
    if (head.mix_ || !base_) hidden_ = call.in("hidden", mine(all.hidden));
    cache_ = call.in_out("logits_cache", by_slot(all.logits_cache));
    tokens_ = call.out_or_temporary("out.tokens", mine(out.tokens), GGML_TYPE_I32, {rows, steps_});
    wants_embeddings_ = static_cast<bool>(out.embeddings);
    wants_tokens_ = static_cast<bool>(out.tokens);
    embeddings_ =
        call.out_or_temporary("out.embeddings", mine(out.embeddings), GGML_TYPE_F32, {rows, steps_, rank});

    sampling_.temperatures = call.in("temperatures", by_slot(all.temperatures)).as<float>();
    sampling_.seeds = ints_of(call.in("seeds", by_slot(all.seeds)));
    sampling_.positions = ints_of(call.in("sample_pos", mine(all.sample_pos)));
    sampling_.slots = ints_of(call.in("idx_map", mine(all.idx_map)));
    sampling_.rows_per_slot = steps_;
    if (all.temperatures || cache_)
        sampling_.slot_count = (all.temperatures ? all.temperatures : cache_).shape[0];

    anchors_ = ints_of(call.in("prev", all.prev_indices ? all.prev : mine(all.prev)));
    if (all.prev_indices) {
        const Take take{anchors_, static_cast<int>(all.prev.shape[0]),
                        ints_of(call.in("prev_indices", mine(all.prev_indices))),
                        ints_of(call.temporary(GGML_TYPE_I64, {rows})), rows};
        call->take(take);
        anchors_ = take.out;
    }
    if (head.mix_) {
        joined_ = call.temporary(GGML_TYPE_F32, {rows, head.mix_->cols});
        products_ = call.temporary(GGML_TYPE_F32, {rows, head.mix_->rows});
        mixed_ = call.temporary(GGML_TYPE_F32, {rows, rank});
    }
}

Ints MarkovChain::Walk::previous(int step) const {
    return step ? ints_of(tokens_).slice(step - 1, steps_) : anchors_;
}

Sampling MarkovChain::Walk::sampling(int step) const {
    Sampling one = sampling_;
    one.positions = one.positions.slice(step, steps_);
    one.slots = one.slots.slice(step, steps_);
    one.rows_per_slot = 1;
    return one;
}

Gather MarkovChain::Walk::lookup(int step) const {
    return {*head_.w1_, previous(step), rows_of(embeddings_.at(1, step))};
}

Rows MarkovChain::Walk::mixed(int step) {
    const int rank = head_.rank(), width = head_.hidden_size_;
    const Gather e = lookup(step);
    const Rows state = rows_of(joined_.slice(1, 0, rank));
    call_->gather(e);
    if (head_.rnn_ && step == 0) call_->activate({Activation::kCopy, {}, state});
    call_->activate({Activation::kCopy, e.out, rows_of(joined_.slice(1, head_.rnn_ ? rank : width, rank))});
    call_->activate({Activation::kCopy, rows_of(hidden_.at(1, step)),
                     rows_of(joined_.slice(1, head_.rnn_ ? 2 * rank : 0, width))});
    call_->project(*head_.mix_, rows_of(joined_), products_.as<float>());
    call_->activate({head_.rnn_ ? Activation::kRnn : Activation::kGated, rows_of(products_), rows_of(mixed_),
                     e.out, state,
                     head_.mix_bias_ ? static_cast<const float*>(head_.mix_bias_->data) : nullptr});
    return rows_of(mixed_);
}

void MarkovChain::Walk::make_base_logits() {
    base_ = call_.temporary(GGML_TYPE_F32, {rows_, steps_, head_.lm_head_->rows()});
    TopK all;
    all.x = rows_of(hidden_);
    all.cache = rows_of(base_);
    all.ids = ints_of(tokens_);
    head_.lm_head_->top_k(call_, all);
}

void MarkovChain::Walk::over_all_tokens(const Array& first_logits) {
    if (!base_) make_base_logits();
    for (int step = 0; step < steps_; step++) {
        TopK pick;
        if (!head_.mix_) pick.lookup = lookup(step);
        pick.x = head_.mix_ ? mixed(step) : pick.lookup.out;
        pick.base = rows_of(base_.at(1, step));
        pick.transform = head_.w2_->transform();
        pick.previous = previous(step);
        pick.previous_limit = head_.w1_->rows;
        pick.backwards = step % 2;
        pick.sampling = sampling(step);
        pick.cache = rows_of(cache_.at(1, step));
        pick.ids = ints_of(tokens_).slice(step, steps_);
        if (step == 0) pick.values = call_.out("logits", first_logits).as<float>();
        head_.w2_->top_k(call_, pick);
    }
}

void MarkovChain::Walk::over_best(int k, const Candidates& out) {
    const Array ids = call_.out_or_temporary("ids", out.ids, GGML_TYPE_I32, {rows_, steps_, k});
    Array source = base_ ? base_ : hidden_;
    if (head_.mix_) {
        std::swap(source.shape[0], source.shape[1]);
        std::swap(source.strides[0], source.strides[1]);
    }
    TopK best;
    (base_ ? best.base : best.x) = rows_of(source);
    best.vocab = head_.w2_->rows();
    best.k = k;
    best.transform.multiplier = head_.w2_->transform().multiplier;
    best.ids = ints_of(ids);
    best.values = call_.out_or_temporary("logits", out.logits, GGML_TYPE_F32, ids.shape).as<float>();
    base_ ? call_->top_k(best) : head_.lm_head_->top_k(call_, best);

    Lattice all{rows_,
                steps_,
                k,
                *head_.w1_,
                *head_.w2_->matrix(),
                nullptr,
                anchors_,
                ids.as<int32_t>(),
                best.values,
                head_.w2_->transform(),
                head_.w2_->id_map(),
                sampling_};
    all.pairs = call_.out_or_temporary("pairs", out.pairs, GGML_TYPE_F32, {rows_, steps_, k, k}).as<float>();
    if (!head_.mix_) {
        if (wants_tokens_) all.tokens = ints_of(tokens_);
        call_->lattice(all);
        if (wants_embeddings_) call_->gather({*head_.w1_, ints_of(tokens_), rows_of(embeddings_), anchors_});
        return;
    }
    for (int step = 0; step < steps_; step++) {
        Lattice one = all;
        one.positions = 1;
        one.predecessor = {.rows = head_.w1_->rows};
        one.query = static_cast<float*>(mixed(step).data);
        one.anchors = previous(step);
        one.ids += step * rows_ * k;
        one.values += step * rows_ * k;
        one.pairs += step * rows_ * k * k;
        one.sampling = sampling(step);
        one.tokens = ints_of(tokens_).slice(step, steps_);
        call_->lattice(one);
    }
}

}  // namespace pydflash
