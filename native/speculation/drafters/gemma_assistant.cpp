// Gemma 4's assistants, which llama.cpp runs as draft-mtp. They read the target's cache, and keep nothing of
// a text but the target's newest hidden state.
#include "llama/assistant.h"
#include "speculation/drafters/kind.h"
#include "speculation/drafters/step_drafter.h"

namespace pydflash {
namespace {

class AssistantDrafter final : public StepDrafter {
public:
    AssistantDrafter(const TargetModel& target, const std::string& path, const TargetOptions& options)
        : StepDrafter(load_model(target, path, options, TargetModel::kMtp), target, options),
          target_(target) {
        AssistantPass::check_fit(*model_, target);
    }

    Features features() const override {
        return {.layers = {Features::kMtpState}, .newest_only = true, .max_depth = max_depth_};
    }

    void describe(GeneratorInfo& info) const override {
        info.draft_kind = "assistant";
        info.draft_weight_bytes = model_->weight_bytes();
        info.draft_path = pass_->fused() ? "fused" : "ggml";
        info.draft_kernels = pass_->fused() ? target_.executor()->name() : "ggml";
        info.draft_scratch_bytes = pass_->scratch_bytes();
    }

    void start(const TargetContext& target, int slots) override {
        pass_.emplace(*model_, target_, target, kLeavesAPass * slots);
        states_.resize(slots);
    }

    void observe(int slot, const FeatureRows& features) override {
        const size_t width = target_.hidden_size();
        const float* newest = features.data + features.rows.back() * width;
        if (!features.on_host) newest = target_.executor()->fetch(newest, width);
        states_[slot] = {{-1, {newest, newest + width}}};
    }

private:
    bool plant(const DraftRequest&) override { return true; }

    Reach reach(const Growth&) const override { return {.chain = !pass_->fused()}; }

    void run(std::span<Growth* const> growths) override {
        std::vector<AssistantPass::Row> rows;
        std::vector<std::pair<Growth*, int>> guesses;
        for (Growth* growth : growths) {
            const int slot = growth->request.slot;
            for (int guess : growth->fresh) {
                const Tree& tree = growth->guesses;
                rows.push_back({slot, tree.tokens[guess], states_[slot].at(tree.parents[guess]).data()});
                guesses.emplace_back(growth, guess);
            }
        }
        for (int first = 0; first < std::ssize(rows); first += pass_->max_rows()) {
            const int count = std::min<int>(pass_->max_rows(), rows.size() - first);
            pass_->run(std::span(rows).subspan(first, count), kCandidates);
            for (int row = 0; row < count; row++) {
                const auto [growth, guess] = guesses[first + row];
                add_children(*growth, guess, pass_->logits(row));
                const std::span<const float> state = pass_->state(row);
                states_[growth->request.slot][guess].assign(state.begin(), state.end());
            }
        }
    }

    const TargetModel& target_;
    std::optional<AssistantPass> pass_;

    // Of each slot: the hidden state that each guess has given, and the target's as that of the anchor's
    // parent.
    std::vector<std::map<int, std::vector<float>>> states_;
};

}  // namespace

extern const DrafterKind kAssistant{
    .name = "assistant",
    .spec_type = "mtp",
    .matches = [](const GgufFile& file) { return file.text("general.architecture") == "gemma4-assistant"; },
    .make = make_kind<AssistantDrafter>,
};

}  // namespace pydflash
