// A target's own layer for multi-token prediction (MTP), in its file or in one beside it.
//
// The layer reads each token with the target's hidden state of the token before, and a guess with its own
// hidden state of the guess's parent.
#include <llama.h>

#include <deque>
#include <map>
#include <utility>

#include "speculation/drafters/cached_drafter.h"
#include "speculation/drafters/kind.h"

namespace pydflash {
namespace {

constexpr int kMaxWaiting = 64;  // hidden states that a slot holds while it does not draft
constexpr int kMaxCopied = 32;   // more of them are read where they lie

class MtpDrafter final : public CachedDrafter {
public:
    MtpDrafter(const TargetModel& target, const std::string& path, const TargetOptions& options)
        : CachedDrafter(path == target.path() ? std::make_unique<TargetModel>(target, TargetModel::kMtp)
                                              : load_model(target, path, options, TargetModel::kMtp),
                        target, options),
          target_(target),
          width_(target.hidden_size()) {
        require<ModelError>(model_->hidden_size() == target.hidden_size(), path,
                            " does not fit the target: the drafter's hidden size is ", model_->hidden_size(),
                            ", but the target's is ", target.hidden_size());
    }

    Features features() const override {
        return {.layers = {Features::kMtpState}, .max_depth = CachedDrafter::features().max_depth};
    }

    void describe(GeneratorInfo& info) const override {
        CachedDrafter::describe(info);
        info.draft_kind = "mtp";
        if (model_->get() == target_.get()) info.draft_weight_bytes = 0;
    }

    void start(const TargetContext& target, int slots) override {
        CachedDrafter::start(target, slots);
        slots_.assign(slots, {.inputs = {State(width_)}});
    }

    // A prompt's states stay where the target has left them, since advance() comes before its next pass.
    void observe(int index, const FeatureRows& features) override {
        const int count = features.rows.size();
        const bool in_place =
            count > kMaxCopied && context_->fallback_reason().empty() && features.on_host == model_->on_cpu();
        if (in_place) {
            slots_[index].lent = features;
        } else {
            keep(index, features);
        }
    }

    void advance(int index, std::span<const int32_t> tokens, bool will_draft) override {
        Slot& slot = slots_[index];
        const bool lent = !slot.lent.rows.empty();
        if (lent && own_executor_) target_.executor()->wait();
        keep_checkpoint_inputs(slot, tokens.size() - 1);
        settle(index, tokens);
        if (will_draft || lent || std::ssize(tokens) - length(index) > kMaxWaiting) catch_up(index, tokens);
        for (; slot.first < length(index) && !slot.inputs.empty(); slot.first++) slot.inputs.pop_front();
        if (!lent) return;
        FeatureRows unread = std::exchange(slot.lent, {});
        unread.rows.erase(unread.rows.begin(), unread.rows.begin() + (length(index) - slot.first));
        slot.first = length(index);
        keep(index, unread);
    }

    // Without the hidden state before a token, the layer keeps the token, and the target reads it again.
    int reusable(int index, int wanted) override {
        const Slot& slot = slots_[index];
        return wanted >= slot.first || slot.at_checkpoints.contains(wanted) ? wanted
                                                                            : std::max(0, wanted - 1);
    }

    void rewind(int index, int kept, int length) override {
        Slot& slot = slots_[index];
        std::map<int, State>& saved = slot.at_checkpoints;
        saved.erase(saved.upper_bound(kept), saved.end());
        slot.planned.clear();
        if (kept == 0) {
            slot = {.inputs = {State(width_)}};
        } else if (kept >= slot.first) {
            slot.inputs.resize(kept + 1 - slot.first);
        } else if (saved.contains(kept)) {
            slot.first = kept;
            slot.inputs = {saved[kept]};
        } else {
            slot.first = ++kept;
            slot.inputs.clear();
        }
        CachedDrafter::rewind(index, kept, length);
    }

    // The layer itself needs no checkpoints, since it can go back to any token.
    void begin_prompt(int slot, std::span<const int32_t>, std::span<const int> checkpoints) override {
        slots_[slot].planned.assign(checkpoints.begin(), checkpoints.end());
    }

    SavedDrafter save(int index) override { return as_saved(CachedDrafter::save(index), slots_[index]); }

    void store(int index, StoredState& stored) override {
        CachedDrafter::store(index, stored);
        const Slot& slot = slots_[index];
        stored.add(slot.first);
        for (const State& state : slot.inputs) stored.add(Blob::copy_of(state));
        stored.add(slot.at_checkpoints.size());
        for (const auto& [position, state] : slot.at_checkpoints) {
            stored.add(position);
            stored.add(Blob::copy_of(state));
        }
    }

    SavedDrafter load(StateReader& reader, std::span<const int32_t> tokens) override {
        const auto next_state = [&] {
            const std::shared_ptr<const void> bytes = reader.bytes(width_ * sizeof(float));
            const float* values = static_cast<const float*>(bytes.get());
            return State(values, values + width_);
        };
        SavedDrafter cache = CachedDrafter::load(reader, tokens);
        const int cached = std::any_cast<const TargetContext::SavedSlot&>(cache.state).tokens.size();
        Slot slot{.first = reader.number(0, cached)};
        while (slot.first + slot.inputs.size() <= tokens.size()) slot.inputs.push_back(next_state());
        for (int left = reader.number(0, INT32_MAX); left > 0; left--) {
            const int position = reader.number(0, tokens.size());
            slot.at_checkpoints[position] = next_state();
        }
        return as_saved(std::move(cache), slot);
    }

    void restore(int index, const SavedDrafter& saved, const RestoredPart& part) override {
        const auto& [cache, slot] = std::any_cast<const std::pair<SavedDrafter, Slot>&>(saved.state);
        CachedDrafter::restore(index, cache, part);
        slots_[index] = slot;
    }

    void clone(int index, int source) override {
        CachedDrafter::clone(index, source);
        const Slot& slot = slots_[source];
        slots_[index] = {slot.first, slot.inputs, slot.at_checkpoints};
    }

private:
    using State = std::vector<float>;

    struct Slot {
        int first = 0;
        std::deque<State> inputs;             // of the positions from `first` on. Position 0 has zeros
        std::map<int, State> at_checkpoints;  // of the target's, which cannot read just one token again
        std::deque<int> planned;              // the positions of those to come
        std::vector<State> outputs;           // of the nodes of its tree
        FeatureRows lent;  // the target's, which follow `inputs` from observe() to advance()
    };

    SavedDrafter as_saved(SavedDrafter cache, const Slot& slot) const {
        const size_t bytes =
            cache.bytes + (slot.inputs.size() + slot.at_checkpoints.size()) * width_ * sizeof(float);
        return {std::pair(std::move(cache), Slot{slot.first, slot.inputs, slot.at_checkpoints}), bytes};
    }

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
        for (State& state : on_host(features, target_)) slots_[index].inputs.push_back(std::move(state));
    }

    void keep_checkpoint_inputs(Slot& slot, int last_position) const {
        for (; !slot.planned.empty() && slot.planned.front() <= last_position; slot.planned.pop_front()) {
            const size_t place = slot.planned.front() - slot.first;
            State& state = slot.at_checkpoints[slot.planned.front()];
            if (place < slot.inputs.size()) {
                state = slot.inputs[place];
            } else {
                const int row = slot.lent.rows.at(place - slot.inputs.size());
                state = on_host({slot.lent.data, slot.lent.on_host, {row}}, target_)[0];
            }
        }
    }

    Features::MtpInput input(int index, int position, int node) const {
        const Slot& slot = slots_[index];
        if (node <= last_anchor(index)) {
            const size_t place = position - slot.first;
            if (place < slot.inputs.size()) return {slot.inputs[place].data()};
            return {slot.lent.data + slot.lent.rows.at(place - slot.inputs.size()) * width_,
                    /*on_device=*/true};
        }
        const Tree& tree = last_tree(index).tree;
        if (node >= tree.size()) return {slot.inputs.back().data()};  // padding
        return {slot.outputs.at(tree.parents[node]).data()};
    }

    Features own_features() override {
        return {
            .layers = {Features::kMtpState},
            .newest_only = true,
            .mtp_input = [this](int slot, int position, int node) { return input(slot, position, node); }};
    }

    void ran(int slot, int draft, int node) override {
        std::vector<State>& outputs = slots_[slot].outputs;
        outputs.resize(last_tree(slot).tree.size());
        outputs[node] = std::move(on_host(context_->verifier().features(draft, {&node, 1}), *model_)[0]);
    }

    const TargetModel& target_;
    const size_t width_;
    std::vector<Slot> slots_;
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
