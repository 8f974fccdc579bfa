// A target's own layer for multi-token prediction (MTP), in its file or in one beside it.
//
// The layer reads each token with the target's hidden state of the token before, and a guess with its own
// hidden state of the guess's parent.
#include <llama.h>

#include <deque>
#include <map>
#include <utility>

#include "speculation/drafters/kind.h"
#include "speculation/drafters/step_drafter.h"

namespace pydflash {
namespace {

constexpr int kMaxWaiting = 64;  // hidden states that a lane holds while it does not draft
constexpr int kMaxCopied = 32;   // more of them are read where they lie

class MtpDrafter final : public StepDrafter {
public:
    MtpDrafter(const TargetModel& target, const std::string& path, const TargetOptions& options)
        : StepDrafter(path == target.path() ? std::make_unique<TargetModel>(target, TargetModel::kMtp)
                                            : load(target, path, options, TargetModel::kMtp),
                      target, options),
          target_(target),
          width_(target.hidden_size()) {
        require<ModelError>(model_->hidden_size() == target.hidden_size(), path,
                            " does not fit the target: the drafter's hidden size is ", model_->hidden_size(),
                            ", but the target's is ", target.hidden_size());
    }

    Features features() const override {
        return {.layers = {Features::kMtpState}, .max_depth = StepDrafter::features().max_depth};
    }

    void describe(GeneratorInfo& info) const override {
        StepDrafter::describe(info);
        info.draft_kind = "mtp";
        if (model_->get() == target_.get()) info.draft_weight_bytes = 0;
    }

    void start(int n_ctx, int lanes) override {
        StepDrafter::start(n_ctx, lanes);
        lanes_.assign(lanes, {.inputs = {State(width_)}});
    }

    // A prompt's states stay where the target has left them, since advance() comes before its next pass.
    void observe(int index, const FeatureRows& features) override {
        const int count = features.rows.size();
        const bool in_place =
            count > kMaxCopied && context_->stock_reason().empty() && features.on_host == model_->on_cpu();
        if (in_place) {
            lanes_[index].lent = features;
        } else {
            keep(index, features);
        }
    }

    void advance(int index, std::span<const int32_t> tokens, bool will_draft) override {
        Lane& lane = lanes_[index];
        const bool lent = !lane.lent.rows.empty();
        if (lent && own_executor_) target_.executor()->wait();
        keep_checkpoint_inputs(lane, tokens.size() - 1);
        settle(index, tokens);
        if (will_draft || lent || std::ssize(tokens) - length(index) > kMaxWaiting) catch_up(index, tokens);
        for (; lane.first < length(index) && !lane.inputs.empty(); lane.first++) lane.inputs.pop_front();
        if (!lent) return;
        FeatureRows unread = std::exchange(lane.lent, {});
        unread.rows.erase(unread.rows.begin(), unread.rows.begin() + (length(index) - lane.first));
        lane.first = length(index);
        keep(index, unread);
    }

    // Without the hidden state before a token, the layer keeps the token, and the target reads it again.
    int reusable(int index, int wanted, int) override {
        const Lane& lane = lanes_[index];
        return wanted >= lane.first || lane.at_checkpoints.contains(wanted) ? wanted
                                                                            : std::max(0, wanted - 1);
    }

    void rewind(int index, int kept, int length) override {
        Lane& lane = lanes_[index];
        std::map<int, State>& saved = lane.at_checkpoints;
        saved.erase(saved.upper_bound(kept), saved.end());
        lane.planned.clear();
        if (kept == 0) {
            lane = {.inputs = {State(width_)}};
        } else if (kept >= lane.first) {
            lane.inputs.resize(kept + 1 - lane.first);
        } else if (saved.contains(kept)) {
            lane.first = kept;
            lane.inputs = {saved[kept]};
        } else {
            lane.first = ++kept;
            lane.inputs.clear();
        }
        StepDrafter::rewind(index, kept, length);
    }

    // The layer itself needs no checkpoints, since it can go back to any token.
    void begin_prompt(int lane, std::span<const int32_t>, std::span<const int> checkpoints) override {
        lanes_[lane].planned.assign(checkpoints.begin(), checkpoints.end());
    }

    SavedDrafter save(int index) override {
        SavedDrafter cache = StepDrafter::save(index);
        const Lane& lane = lanes_[index];
        const size_t bytes =
            cache.bytes + (lane.inputs.size() + lane.at_checkpoints.size()) * width_ * sizeof(float);
        return {std::pair(std::move(cache), Lane{lane.first, lane.inputs, lane.at_checkpoints}), bytes};
    }

    void restore(int index, const SavedDrafter& saved) override {
        const auto& [cache, lane] = std::any_cast<const std::pair<SavedDrafter, Lane>&>(saved.state);
        StepDrafter::restore(index, cache);
        lanes_[index] = lane;
    }

private:
    using State = std::vector<float>;

    struct Lane {
        int first = 0;
        std::deque<State> inputs;             // of the positions from `first` on. Position 0 has zeros
        std::map<int, State> at_checkpoints;  // of the target's, which cannot read just one token again
        std::deque<int> planned;              // the positions of those to come
        std::vector<State> outputs;           // of the nodes of its tree
        FeatureRows lent;  // the target's, which follow `inputs` from observe() to advance()
    };

    std::vector<State> on_host(const FeatureRows& features, const TargetModel& model) const {
        const auto [low, high] = std::ranges::minmax(features.rows);
        const float* rows = features.data + low * width_;
        if (!features.on_host) rows = model.executor()->fetch(rows, (high - low + 1) * width_);
        std::vector<State> states;
        for (int row : features.rows)
            states.emplace_back(rows + (row - low) * width_, rows + (row - low + 1) * width_);
        return states;
    }

    void keep(int index, const FeatureRows& features) {
        for (State& state : on_host(features, target_)) lanes_[index].inputs.push_back(std::move(state));
    }

    void keep_checkpoint_inputs(Lane& lane, int last_position) const {
        for (; !lane.planned.empty() && lane.planned.front() <= last_position; lane.planned.pop_front()) {
            const size_t place = lane.planned.front() - lane.first;
            State& state = lane.at_checkpoints[lane.planned.front()];
            if (place < lane.inputs.size()) {
                state = lane.inputs[place];
            } else {
                const int row = lane.lent.rows.at(place - lane.inputs.size());
                state = on_host({lane.lent.data, lane.lent.on_host, {row}}, target_)[0];
            }
        }
    }

    Features::MtpInput input(int index, int position, int node) const {
        const Lane& lane = lanes_[index];
        if (node <= last_anchor(index)) {
            const size_t place = position - lane.first;
            if (place < lane.inputs.size()) return {lane.inputs[place].data()};
            return {lane.lent.data + lane.lent.rows.at(place - lane.inputs.size()) * width_,
                    /*on_device=*/true};
        }
        const Tree& tree = last_tree(index).tree;
        if (node >= tree.size()) return {lane.inputs.back().data()};  // padding
        return {lane.outputs.at(tree.parents[node]).data()};
    }

    Features own_features() override {
        return {
            .layers = {Features::kMtpState},
            .newest_only = true,
            .mtp_input = [this](int lane, int position, int node) { return input(lane, position, node); }};
    }

    void ran(int lane, int draft, int node) override {
        std::vector<State>& outputs = lanes_[lane].outputs;
        outputs.resize(last_tree(lane).tree.size());
        outputs[node] = std::move(on_host(context_->verifier().features(draft, {&node, 1}), *model_)[0]);
    }

    const TargetModel& target_;
    const size_t width_;
    std::vector<Lane> lanes_;
};

int stated_mtp_layers(const GgufFile& file) {
    return file.integer(file.text("general.architecture") + ".nextn_predict_layers", 0, INT32_MAX, 0);
}

bool has_tensor_like(const GgufFile& file, const char* part) {
    return std::ranges::any_of(file.tensor_names(),
                               [&](const std::string& name) { return name.find(part) != name.npos; });
}

bool holds_only_mtp_layer(const GgufFile& file) {
    return has_tensor_like(file, ".nextn.") && !has_tensor_like(file, "blk.0.");
}

}  // namespace

extern const DrafterKind kMtp{
    .name = "mtp",
    .spec_type = "mtp",
    .matches = holds_only_mtp_layer,
    .make = make_kind<MtpDrafter>,
};

// Some files keep the key and leave the tensors out. Those of a split file may be in any of its parts.
int mtp_layers(const std::string& target) {
    const GgufFile file(target);
    const bool may_hold = has_tensor_like(file, ".nextn.") || file.number("split.count", 1) > 1;
    return may_hold ? stated_mtp_layers(file) : 0;
}

TargetModel::Role role_of(const std::string& target, const std::string& draft) {
    return draft == target && stated_mtp_layers(GgufFile(target)) ? TargetModel::kTargetWithMtp
                                                                  : TargetModel::kTarget;
}

}  // namespace pydflash
