// Plain DFlash, in which each row's logits stand alone.
#pragma once

#include "heads/vocabulary.h"

namespace pydflash {

class PlainHead final : public Head {
public:
    PlainHead(const Array& lm_head, const Vocabulary::Options& options, const Placement& placement);

    std::vector<TreeScores> draft(const DraftBatch& batch) override;

private:
    Vocabulary vocabulary_;
    int k_;
};

}  // namespace pydflash
