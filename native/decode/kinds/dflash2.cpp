// DFlash2: the backbone, and a selector that scores pairs of candidates.
#include "decode/draft_file.h"
#include "decode/kinds/lm_head.h"
#include "kernels/kernels.h"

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

}  // namespace

extern const DrafterKind kDflash2{
    .name = "dflash2",
    .architecture = kDflashArchitecture,
    .spec_type = "dflash",
    .matches = [](const GgufFile& file) { return selector_rank(file) > 0; },
    .read = read_head<Dflash2Model>,
};

std::unique_ptr<Selector> load_selector(const std::string& target, const std::string& draft,
                                        Selector::Options options, const Placement& placement) {
    const DraftFile file(draft);
    const auto* model = dynamic_cast<const Dflash2Model*>(file.head.get());
    require<ModelError>(model, draft, " is a ", file.kind, " drafter, which has no selector");
    const TargetHead head = blaming(target, [&] { return map_lm_head(target); });
    file.check_fit(head.weights.shape[1], head.weights.shape[0], 0);

    static_cast<LogitScale&>(options) = model->scale(head);
    if (!options.top_k) options.top_k = model->top_k;
    Selector::Weights weights = model->weights(head);
    const int64_t rows = weights.lm_head.shape[0];
    if (const auto& shard = placement.shard; shard && shard->start >= 0 && shard->start <= rows)
        weights.lm_head = weights.lm_head.slice(0, shard->start, rows - shard->start);
    // A head that stands alone copies its weights, so that its files may change.
    for (Array* array : {&weights.lm_head, &weights.hidden_projection, &weights.predecessor_codebook,
                         &weights.successor_codebook})
        array->transient = true;
    return std::make_unique<Selector>(weights, options, placement);
}

}  // namespace pydflash
