// DSpark: the backbone, a Markov head, and optionally a confidence head.
#include "speculation/drafters/draft_file.h"
#include "speculation/drafters/lm_head.h"

namespace pydflash {
namespace {

struct DsparkModel final : LmHeadModel {
    DsparkModel(GgufFile& file, int hidden) : LmHeadModel(file, hidden) {
        markov.target_ids = target_ids;
        markov.w1 = file.tensor("markov_w1.weight", {kAny, kAny});
        const int64_t rank = markov.w1.shape[1];
        markov.w2 = file.tensor("markov_w2.weight", {kAny, rank});
        token_tables.push_back(markov.w1);

        const std::string type = file.text("pydflash.markov_head_type", "vanilla");
        if (type == "gated") {
            markov.gate_weight = file.tensor("pydflash.markov_gate.weight", {rank, hidden + rank});
            markov.gate_bias = file.tensor("pydflash.markov_gate.bias", {rank});
        } else if (type == "rnn") {
            markov.joint_weight = file.tensor("pydflash.markov_joint.weight", {3 * rank, hidden + 2 * rank});
            markov.joint_bias = file.tensor("pydflash.markov_joint.bias", {3 * rank});
        } else {
            require(type == "vanilla", "pydflash.markov_head_type '", type, "' is not supported");
        }

        if (file.number("dflash.has_confidence_head", file.has_tensor("conf_proj.weight")) == 0) return;
        // The confidence head reads the hidden state, and may also read the previous token's row of w1.
        const bool reads_token = file.tensor("conf_proj.weight", {1, kAny}).shape[1] != hidden;
        markov.confidence_weight = file.tensor("conf_proj.weight", {1, hidden + (reads_token ? rank : 0)});
        markov.confidence_bias = file.tensor("conf_proj.bias", {1});
    }

    std::unique_ptr<Head> make_head(const TargetHead& target, bool screen,
                                    const Placement& placement) const override {
        require(own_lm_head || target.scale == 1,
                "a DSpark drafter cannot share an lm_head that has a scale tensor");
        MarkovChain::Weights weights = markov;
        weights.w1 = without_padding(markov.w1, target);
        weights.lm_head = lm_head(target);
        return std::make_unique<MarkovChain>(weights, MarkovChain::Options{scale(target), {}, screen},
                                             placement);
    }

    MarkovChain::Weights markov;
};

}  // namespace

extern const DrafterKind kDspark{
    .name = "dspark",
    .architecture = kDflashArchitecture,
    .spec_type = "dspark",
    .matches = [](const GgufFile& file) { return file.has_tensor("markov_w1.weight"); },
    .read = read_head<DsparkModel>,
};

std::unique_ptr<MarkovChain> load_markov(const std::string& draft, std::optional<ggml_type> w2_type,
                                         const Placement& placement) {
    const DraftFile file(draft);
    const auto* model = dynamic_cast<const DsparkModel*>(file.head.get());
    require<ModelError>(model, draft, " is a ", file.kind, " drafter, which has no Markov head");
    MarkovChain::Weights weights = model->markov;
    weights.confidence_weight = weights.confidence_bias = {};  // only a generator's drafts use them
    if (file.tokens && file.tokens < weights.w1.shape[0]) weights.w1 = weights.w1.slice(0, 0, file.tokens);
    weights.w2 = own_rows(weights.w2, placement.shard);
    for (Array* array :
         {&weights.w1, &weights.gate_weight, &weights.gate_bias, &weights.joint_weight, &weights.joint_bias})
        *array = own_rows(*array, {});
    return std::make_unique<MarkovChain>(weights, MarkovChain::Options{model->own_scale, w2_type}, placement);
}

}  // namespace pydflash
