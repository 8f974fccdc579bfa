#include "speculation/drafters/drafter.h"

#include <cmath>
#include <utility>

#include "core/stopwatch.h"
#include "core/threads.h"
#include "speculation/backbone/backbone.h"
#include "speculation/drafters/draft_file.h"
#include "speculation/drafters/long_block.h"

namespace pydflash {
namespace {

// A drafter whose head turns hidden states into trees.
class HeadDrafter : public Drafter {
public:
    HeadDrafter(const TargetModel& target, DraftFile file, bool screen)
        : file_(std::move(file)),
          device_(target.output_device()),
          n_threads_(target.n_threads()),
          slot_threads_(target.slot_threads()),
          executor_(target.executor()) {
        file_.check_fit(target.hidden_size(), target.vocab_size(), target.layers());
        head_ = blaming(file_.path, [&] {
            return file_.make_head(target.lm_head(), target.lm_head_scale(), screen,
                                   {device_.name, Placement::kAuto, n_threads_});
        });
    }

    void describe(GeneratorInfo& info) const override {
        info.draft_kind = file_.kind;
        info.draft_path = head_->fused() ? "fused" : "ggml";
        info.draft_weight_bytes = head_->weight_bytes();
        info.screen_bytes = head_->screen_bytes();
    }

protected:
    // `rows[i]` is request i's place among the batch's slots; the others are idle.
    std::vector<SlotDraft> trees(DraftBatch batch, std::span<const DraftRequest> requests,
                                 const std::vector<int>& rows) const {
        const size_t slots = batch.hidden.shape[0];
        batch.anchors.resize(slots), batch.temperatures.resize(slots), batch.seeds.resize(slots),
            batch.anchor_positions.resize(slots);
        for (size_t i = 0; i < requests.size(); i++) {
            batch.anchors[rows[i]] = requests[i].tokens.back();
            batch.temperatures[rows[i]] = requests[i].temperature;
            batch.seeds[rows[i]] = requests[i].seed;
            batch.anchor_positions[rows[i]] = requests[i].tokens.size() - 1;
            batch.branching |= requests[i].branching;
        }
        const std::vector<TreeScores> scores = head_->draft(batch);
        std::vector<SlotDraft> drafts(requests.size());
        parallel_for(requests.size(), slot_threads_, [&](int i) {
            const TreeScores& own = scores[rows[i]];
            drafts[i].tree = build_tree(own, requests[i].tree);
            drafts[i].finite =
                std::isfinite(own.scores[0] + (own.confidence.empty() ? 0 : own.confidence[0]));
        });
        return drafts;
    }

    static int deepest(std::span<const DraftRequest> requests) {
        int depth = 1;
        for (const DraftRequest& request : requests) depth = std::max(depth, request.tree.max_depth);
        return depth;
    }

    DraftFile file_;
    const Device& device_;
    const int n_threads_, slot_threads_;
    const std::shared_ptr<Executor> executor_;
    std::unique_ptr<Head> head_;
};

// DFlash, DFlash2 and DSpark.
class BlockDrafter final : public HeadDrafter {
public:
    BlockDrafter(const TargetModel& target, DraftFile file, bool screen)
        : HeadDrafter(target, std::move(file), screen),
          embedding_(target.embedding()),
          long_blocks_(file_.features(0).max_depth) {}

    Features features() const override { return file_.features(0); }

    void describe(GeneratorInfo& info) const override {
        HeadDrafter::describe(info);
        info.draft_kernels = backbone_->kernels();
        info.sample_from_anchor = model().sample_from_anchor;
        info.draft_weight_bytes += backbone_->weight_bytes();
        info.draft_cache_bytes = backbone_->cache_bytes();
    }

    void start(const TargetContext& target, int slots) override {
        blaming(file_.path, [&] {
            backbone_.emplace(model(), embedding_, device_,
                              Backbone::Options{.n_ctx = target.n_ctx(),
                                                .slots = slots,
                                                .n_threads = n_threads_,
                                                .checkpoints = true,
                                                .executor = executor_,
                                                .n_ctx_pool = target.n_ctx_pool()});
        });
    }

    void observe(int slot, const FeatureRows& features) override {
        outdate(slot);
        backbone_->append(slot, features);
    }

    int with_whole_window(int slot, int wanted, int length) override {
        return backbone_->reusable(slot, wanted, length);
    }

    void rewind(int slot, int kept, int length) override {
        outdate(slot);
        long_blocks_.forget(slot);
        backbone_->rewind(slot, kept, length);
    }

    void end_prompt(int slot) override { backbone_->checkpoint(slot); }

    SavedDrafter save(int slot) override { return as_saved(backbone_->save(slot)); }
    void store(int slot, StoredState& state) override { backbone_->store(backbone_->save(slot), state); }
    SavedDrafter load(StateReader& reader, std::span<const int32_t> tokens) override {
        return as_saved(backbone_->load(reader, tokens.size()));
    }

    void restore(int slot, const SavedDrafter& saved, const RestoredPart& part) override {
        outdate(slot);
        backbone_->restore(slot, std::any_cast<const std::vector<DraftCache::Saved>&>(saved.state), part);
    }

    void clone(int slot, int source) override {
        outdate(slot);
        backbone_->clone(slot, source);
    }

    bool has_room(const Demand& demand) const override { return backbone_->has_room(demand); }

    void begin_draft(std::span<const Anchor> anchors) override {
        if (!backbone_->keeps_block()) return;
        begun_.clear();
        block_ = backbone_->run(anchors);
        begun_.assign(anchors.begin(), anchors.end());
    }

    // In a batch, the rows of a longer block would not be as cheap as they are for a lone request.
    std::vector<SlotDraft> draft(std::span<const DraftRequest> requests) override {
        if (requests.size() == 1 && requests[0].long_depth && model().long_block > model().block)
            return draft_alone(requests[0]);
        run_blocks(requests);
        return trees_of_block(requests);
    }

private:
    static SavedDrafter as_saved(std::vector<DraftCache::Saved> parts) {
        size_t bytes = 0;
        for (const DraftCache::Saved& part : parts) bytes += part.bytes;
        return {std::move(parts), bytes};
    }

    std::vector<SlotDraft> draft_alone(DraftRequest request) {
        const Stopwatch drafting;
        std::optional<Backbone::Block> long_block;
        if (long_blocks_.wants_long_block(request))
            long_block = backbone_->run_long({request.slot, request.tokens.back()});
        if (long_block) {
            begun_.clear();
            block_ = *long_block;
            request.tree.max_depth = std::min(request.long_depth, model().long_block - first_row());
        } else {
            run_blocks({&request, 1});
        }
        std::vector<SlotDraft> drafts = trees_of_block({&request, 1});
        long_blocks_.record(request, drafts[0].tree, request.tree.max_depth, drafting.seconds());
        return drafts;
    }

    void run_blocks(std::span<const DraftRequest> requests) {
        std::vector<Anchor> anchors;
        for (const DraftRequest& request : requests) anchors.push_back({request.slot, request.tokens.back()});
        if (anchors != std::exchange(begun_, {})) block_ = backbone_->run(anchors);
    }

    std::vector<SlotDraft> trees_of_block(std::span<const DraftRequest> requests) const {
        DraftBatch batch{block_.hidden.slice(1, first_row(), deepest(requests)), deepest(requests)};
        batch.stream = block_.stream;
        return trees(std::move(batch), requests, block_.places);
    }

    const BackboneModel& model() const { return *file_.backbone; }
    int first_row() const { return !model().sample_from_anchor; }

    // A block that was begun is of no use once the text of one of its slots changes.
    void outdate(int slot) {
        if (std::ranges::count(begun_, slot, &Anchor::slot)) begun_.clear();
    }

    Array embedding_;
    LongBlockPolicy long_blocks_;
    std::optional<Backbone> backbone_;
    Backbone::Block block_;
    std::vector<Anchor> begun_;  // the anchors of `block_`, if no draft has taken it yet
};

// Arctic, which needs only the target's newest hidden state.
class StateDrafter final : public HeadDrafter {
public:
    StateDrafter(const TargetModel& target, DraftFile file, bool screen)
        : HeadDrafter(target, std::move(file), screen), final_layer_(target.layers()) {}

    Features features() const override { return file_.features(final_layer_); }
    void start(const TargetContext&, int slots) override {
        newest_.assign(slots, std::vector<float>(file_.hidden));
    }
    void observe(int slot, const FeatureRows& features) override {
        const size_t width = file_.hidden;
        const float* hidden = features.data + features.rows.back() * width;
        if (!features.on_host) hidden = executor_->fetch(hidden, width);
        newest_[slot].assign(hidden, hidden + width);
    }

    // A request that goes on after a preemption or a shift of its context has one draft from no state.
    void rewind(int slot, int, int) override { std::ranges::fill(newest_[slot], 0); }

    std::vector<SlotDraft> draft(std::span<const DraftRequest> requests) override {
        std::vector<float> hidden;
        std::vector<int> rows;
        for (const DraftRequest& request : requests) {
            rows.push_back(rows.size());
            hidden.insert(hidden.end(), newest_[request.slot].begin(), newest_[request.slot].end());
        }
        return trees({Array::of(hidden.data(), {std::ssize(rows), 1, file_.hidden}), deepest(requests)},
                     requests, rows);
    }

private:
    int final_layer_;
    std::vector<std::vector<float>> newest_;
};

class FunctionDrafter final : public Drafter {
public:
    FunctionDrafter(DraftFunction function, int vocab, int max_depth)
        : function_(std::move(function)), vocab_(vocab), max_depth_(max_depth) {}

    Features features() const override { return {{}, false, max_depth_}; }
    void describe(GeneratorInfo& info) const override { info.draft_kind = "function"; }

    std::vector<SlotDraft> draft(std::span<const DraftRequest> requests) override {
        std::vector<SlotDraft> drafts;
        for (const DraftRequest& request : requests) {
            SlotDraft& drafted = drafts.emplace_back(SlotDraft{.tree = Tree(request.tokens.back())});
            try {
                drafted.tree = checked(function_(request.tokens, request.tree.budget), request);
            } catch (...) {
                drafted.error = std::current_exception();
            }
        }
        return drafts;
    }

private:
    Tree checked(const Tree& tree, const DraftRequest& request) const {
        require(tree.size() - 1 <= request.tree.budget, "the draft has ", tree.size() - 1,
                " tokens, but its budget is ", request.tree.budget);
        require(tree.tokens[0] == request.tokens.back(), "a draft's anchor must be the last token");
        for (int32_t token : tree.tokens) in_range("a drafted token", token, 0, vocab_ - 1);
        const int depth = request.tree.max_depth;
        return request.branching ? tree.filtered([&](int node) { return tree.depths[node] <= depth; })
                                 : tree.trunk(depth);
    }

    DraftFunction function_;
    int vocab_, max_depth_;
};

}  // namespace

std::unique_ptr<Drafter> make_drafter(const TargetModel& target, const DraftOptions& draft,
                                      const TargetOptions& options) {
    require(!draft.path.empty() || (!draft.screen && !draft.sample_from_anchor),
            "draft_screen and sample_from_anchor need a drafter's file");
    if (draft.function)
        return std::make_unique<FunctionDrafter>(draft.function, target.vocab_size(),
                                                 std::clamp(options.max_tree_budget, 1, kMaxTreeBudget));
    if (draft.path.empty()) return nullptr;

    if (const DrafterKind& kind = find_kind(target.path(), draft.path); kind.make) {
        require(!draft.screen && !draft.sample_from_anchor, "a drafter of kind ", kind.name,
                " has no screen or block layout");
        return kind.make(target, draft.path, options);
    }
    DraftFile file(draft.path);
    require(file.backbone || !draft.sample_from_anchor, "an Arctic drafter has no block layout to set");
    if (!file.backbone) return std::make_unique<StateDrafter>(target, std::move(file), draft.screen);
    if (draft.sample_from_anchor) file.backbone->sample_from_anchor = *draft.sample_from_anchor;
    if (file.scales_as_target) file.backbone->embedding_scale = target.embedding_scale();
    return std::make_unique<BlockDrafter>(target, std::move(file), draft.screen);
}

}  // namespace pydflash
