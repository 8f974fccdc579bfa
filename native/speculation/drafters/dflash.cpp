// Plain DFlash: the backbone, and lm_head on each of its rows.
#include "heads/plain.h"
#include "speculation/drafters/lm_head.h"

namespace pydflash {
namespace {

struct DflashModel final : LmHeadModel {
    using LmHeadModel::LmHeadModel;

    std::unique_ptr<Head> make_head(const TargetHead& target, bool screen,
                                    const Placement& placement) const override {
        const Vocabulary::Options options{.scale = scale(target),
                                          .tokens = target.weights.shape[0],
                                          .target_ids = target_ids,
                                          .screen = screen};
        return std::make_unique<PlainHead>(lm_head(target), options, placement);
    }
};

}  // namespace

extern const DrafterKind kDflash{
    .name = "dflash",
    .architecture = kDflashArchitecture,
    .spec_type = "dflash",
    .read = read_head<DflashModel>,
};

}  // namespace pydflash
