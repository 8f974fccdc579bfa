// An ordinary language model as the drafter, which llama.cpp calls draft-simple.
#include "speculation/drafters/cached_drafter.h"
#include "speculation/drafters/kind.h"

namespace pydflash {
namespace {

class SimpleDrafter final : public CachedDrafter {
public:
    SimpleDrafter(const TargetModel& target, const std::string& path, const TargetOptions& options)
        : CachedDrafter(load_model(target, path, options, TargetModel::kDrafter), target, options) {}

    void describe(GeneratorInfo& info) const override {
        CachedDrafter::describe(info);
        info.draft_kind = "simple";
    }

    // Between drafts it may lag behind by any number of tokens.
    void advance(int slot, std::span<const int32_t> tokens, bool will_draft) override {
        will_draft ? catch_up(slot, tokens) : settle(slot, tokens);
    }
};

}  // namespace

extern const DrafterKind kSimple{
    .name = "simple",
    .spec_type = "simple",
    .make = make_kind<SimpleDrafter>,
};

}  // namespace pydflash
