// DFlash2: the backbone, and a selector that scores pairs of candidates.
#include "kernels/kernels.h"
#include "speculation/drafters/draft_file.h"
#include "speculation/drafters/lm_head.h"

namespace pydflash {
namespace {

int selector_rank(const GgufFile& file) {
    return file.integer("dflash.selector_rank", 0, 1 << 16, 0);
}

struct Dflash2Model final : LmHeadModel {
    Dflash2Model(GgufFile& file, int hidden)
        : LmHeadModel(file, hidden),
          top_k(file.integer("dflash.selector_top_k", 1, kMaxTopK)),
          projection(file.tensor("selector_hidden.weight", {selector_rank(file), hidden})),
          predecessor(file.tensor("selector_predecessor.weight", {kAny, selector_rank(file)})),
          successor(file.tensor("selector_successor.weight", predecessor.shape)) {
        token_tables.push_back(predecessor);
    }

    Selector::Weights weights(const TargetHead& target) const {
        return {lm_head(target), projection, without_padding(predecessor, target),
                without_padding(successor, target), target_ids};
    }

    std::unique_ptr<Head> make_head(const TargetHead& target, bool screen,
                                    const Placement& placement) const override {
        Selector::Options options{scale(target), top_k};
        options.screen = screen;
        return std::make_unique<Selector>(weights(target), options, placement);
    }

    int top_k;
    Array projection, predecessor, successor;
};

const Dflash2Model& selector_of(const DraftFile& file) {
    const auto* model = dynamic_cast<const Dflash2Model*>(file.head.get());
    require<ModelError>(model, file.path, " is a ", file.kind, " drafter, which has no selector");
    return *model;
}

// `target` holds this process's rows of the lm_head of a target that has `tokens` tokens.
std::unique_ptr<Selector> standalone_selector(const DraftFile& file, const TargetHead& target, int64_t tokens,
                                              Selector::Options options, const Placement& placement) {
    const Dflash2Model& model = selector_of(file);
    file.check_fit(target.weights.shape[1], tokens, 0);
    static_cast<LogitScale&>(options) = model.scale(target);
    if (!options.top_k) options.top_k = model.top_k;
    const Selector::Weights weights{
        model.own_lm_head ? own_rows(model.own_lm_head, placement.shard) : target.weights,
        own_rows(model.projection, {}), own_rows(model.predecessor.slice(0, 0, tokens), {}),
        own_rows(model.successor.slice(0, 0, tokens), {}), model.target_ids};
    return std::make_unique<Selector>(weights, options, placement);
}

}  // namespace

extern const DrafterKind kDflash2{
    .name = "dflash2",
    .architecture = kDflashArchitecture,
    .spec_type = "dflash",
    .matches = [](const GgufFile& file) { return selector_rank(file) > 0; },
    .read = read_head<Dflash2Model>,
    .doubles_block = true,
};

std::unique_ptr<Selector> load_selector(const std::string& target, const std::string& draft,
                                        Selector::Options options, const Placement& placement) {
    const DraftFile file(draft);
    const TargetHead head = blaming(target, [&] { return map_lm_head(target); });
    return standalone_selector(file, {own_rows(head.weights, placement.shard), head.scale},
                               head.weights.shape[0], options, placement);
}

std::unique_ptr<Selector> load_selector(const Array& lm_head, const std::string& draft,
                                        Selector::Options options, const Placement& placement) {
    const DraftFile file(draft);
    expect(lm_head, "lm_head", Elements::kWeights, {kAny, file.hidden});
    // The head may be padded, or a slice, so the drafter says how many tokens there are.
    const int64_t codebook_rows = selector_of(file).predecessor.shape[0];
    const int64_t unstated = placement.shard ? codebook_rows : std::min(codebook_rows, lm_head.shape[0]);
    const int64_t tokens = file.tokens ? file.tokens : unstated;
    require(placement.shard || lm_head.shape[0] >= tokens, "lm_head has ", lm_head.shape[0],
            " rows, but the drafter's vocabulary has ", tokens, " tokens");
    return standalone_selector(file, {lm_head, 1}, tokens, options, placement);
}

}  // namespace pydflash
