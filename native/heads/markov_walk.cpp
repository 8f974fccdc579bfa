#include "heads/markov_walk.h"

namespace pydflash {

MarkovChain::Walk::Walk(const MarkovChain& head, Call& call, const Inputs& all, int64_t first, int rows,
                        const Steps& out)
    : head_(head),
      call_(call),
      rows_(rows),
      steps_((all.base_logits ? all.base_logits : all.hidden).shape[1]) {
    const auto batch_of = [&](const Array& array) { return array.slice(0, first, rows); };
    // With idx_map a row may use any slot, so per-slot arrays stay whole.
    const auto by_slot = [&](const Array& array) { return all.idx_map ? array : batch_of(array); };
    const int rank = head.rank();
    base_ = call.in("base_logits", batch_of(all.base_logits));
    if (head.mix_ || !base_) hidden_ = call.in("hidden", batch_of(all.hidden));
    cache_ = call.in_out("logits_cache", by_slot(all.logits_cache));
    tokens_ = call.out_or_temporary("out.tokens", batch_of(out.tokens), GGML_TYPE_I32, {rows, steps_});
    wants_embeddings_ = static_cast<bool>(out.embeddings);
    wants_tokens_ = static_cast<bool>(out.tokens);
    embeddings_ = call.out_or_temporary("out.embeddings", batch_of(out.embeddings), GGML_TYPE_F32,
                                        {rows, steps_, rank});

    sampling_.temperatures = call.in("temperatures", by_slot(all.temperatures)).as<float>();
    sampling_.seeds = ints_of(call.in("seeds", by_slot(all.seeds)));
    sampling_.positions = ints_of(call.in("sample_pos", batch_of(all.sample_pos)));
    sampling_.slots = ints_of(call.in("idx_map", batch_of(all.idx_map)));
    sampling_.rows_per_slot = steps_;
    if (all.temperatures || cache_)
        sampling_.slot_count = (all.temperatures ? all.temperatures : cache_).shape[0];

    anchors_ = ints_of(call.in("prev", all.prev_indices ? all.prev : batch_of(all.prev)));
    if (all.prev_indices) {
        const Take take{anchors_, static_cast<int>(all.prev.shape[0]),
                        ints_of(call.in("prev_indices", batch_of(all.prev_indices))),
                        ints_of(call.temporary(GGML_TYPE_I64, {rows})), rows};
        call->take(take);
        anchors_ = take.out;
    }
    if (head.mix_) {
        mix_input_ = call.temporary(GGML_TYPE_F32, {rows, head.mix_->cols});
        mix_logits_ = call.temporary(GGML_TYPE_F32, {rows, head.mix_->rows});
        query_ = call.temporary(GGML_TYPE_F32, {rows, rank});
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

Rows MarkovChain::Walk::query(int step) {
    const int rank = head_.rank(), width = head_.hidden_size_;
    const bool rnn = head_.rnn_;
    const auto columns = [&](int first, int count) { return rows_of(mix_input_.slice(1, first, count)); };
    const Rows state = columns(0, rank);

    const Gather embedding = lookup(step);
    call_->gather(embedding);
    if (rnn && step == 0) call_->activate({Activation::kCopy, {}, state});  // a copy of nothing writes zeros
    call_->activate({Activation::kCopy, embedding.out, columns(rnn ? rank : width, rank)});
    call_->activate({Activation::kCopy, rows_of(hidden_.at(1, step)), columns(rnn ? 2 * rank : 0, width)});

    call_->project(*head_.mix_, rows_of(mix_input_), mix_logits_.as<float>());
    const float* bias = head_.mix_bias_ ? static_cast<const float*>(head_.mix_bias_->data) : nullptr;
    call_->activate({rnn ? Activation::kRnn : Activation::kGated, rows_of(mix_logits_), rows_of(query_),
                     embedding.out, state, bias});
    return rows_of(query_);
}

// lm_head's logits for every step. top_k writes them as its cache; the ids that it also gives are not used.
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
        pick.x = head_.mix_ ? query(step) : pick.lookup.out;
        pick.base = rows_of(base_.at(1, step));
        pick.transform = head_.w2_->transform();
        pick.previous = previous(step);
        pick.previous_limit = head_.w1_->rows;
        pick.backwards = step % 2;  // starts on the rows of w2 that the last step left in the L2 cache
        pick.sampling = sampling(step);
        pick.cache = rows_of(cache_.at(1, step));
        pick.ids = ints_of(tokens_).slice(step, steps_);
        if (step == 0) pick.values = call_.out("logits", first_logits).as<float>();
        head_.w2_->top_k(call_, pick);
    }
}

void MarkovChain::Walk::over_top_k(int k, const Candidates& out) {
    const Array ids = call_.out_or_temporary("ids", out.ids, GGML_TYPE_I32, {rows_, steps_, k});
    Array source = base_ ? base_ : hidden_;
    if (head_.mix_) {  // It goes a step at a time, so each step's rows must lie together.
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
    if (base_) {
        call_->top_k(best);
    } else {
        head_.lm_head_->top_k(call_, best);
    }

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
    if (!head_.mix_) {  // A query depends only on the token before, so one lattice serves all steps.
        if (wants_tokens_) all.tokens = ints_of(tokens_);
        call_->lattice(all);
        if (wants_embeddings_) call_->gather({*head_.w1_, ints_of(tokens_), rows_of(embeddings_), anchors_});
        return;
    }
    for (int step = 0; step < steps_; step++) {
        Lattice one = all;
        one.positions = 1;
        one.predecessor = {.rows = head_.w1_->rows};
        one.query = static_cast<float*>(query(step).data);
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
