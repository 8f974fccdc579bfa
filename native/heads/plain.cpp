#include "heads/plain.h"

#include "heads/draft.h"

namespace pydflash {

PlainHead::PlainHead(const Array& lm_head, const Vocabulary::Options& options, const Placement& placement)
    : Head(placement),
      vocabulary_(*runtime_, "lm_head", lm_head, options),
      k_(std::min(kDraftCandidates, vocabulary_.rows())) {
    runtime_->reserve(lm_head.shape[1], k_, 0);
}

std::vector<TreeScores> PlainHead::draft(const DraftBatch& batch) {
    const HostCandidates found(batch.anchors.size(), batch.positions, k_, false);
    Call call(*runtime_, batch.stream);
    call.in_batches(found.sequences, kMaxRows / batch.positions, [&](int64_t first, int count) {
        TopK best;
        best.x = rows_of(call.in("hidden", batch.hidden.slice(0, first, count)));
        best.k = k_;
        best.transform = vocabulary_.transform();
        best.ids = ints_of(call.out("ids", found.id_array().slice(0, first, count)));
        best.values = call.out("logits", found.logit_array().slice(0, first, count)).as<float>();
        vocabulary_.top_k(call, best);
    });
    return with_noise(found.scores(batch.anchors), batch);
}

}  // namespace pydflash
