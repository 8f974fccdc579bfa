#include "target/stock_verifier.h"

#include <llama.h>

#include <algorithm>
#include <bit>

#include "core/backends.h"
#include "core/checks.h"

namespace pydflash {
namespace {

// ggml's kernels for the CPU gain next to nothing from wider passes.
constexpr int kHostPromptRows = 256;

llama_state_seq_flags flags_of(SlotState::Extent extent) {
    return extent == SlotState::kCheckpoint ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0;
}

}  // namespace

StockVerifier::StockVerifier(const TargetModel& model, LlamaContext& context, int lanes, bool fixed_shapes)
    : model_(model),
      context_(context),
      branches_(context.memory(), lanes),
      lanes_(lanes),
      fixed_shapes_(fixed_shapes) {}

int StockVerifier::padded_lanes(int lanes) const {
    return fixed_shapes_ && !model_.recurrent() ? std::min<int>(std::bit_ceil<unsigned>(lanes), lanes_)
                                                : lanes;
}

// Padding hangs below a draft's last node, and must not run off a model's table of positions.
int StockVerifier::widest(const LaneDraft& draft, int wanted) const {
    const int64_t room = int64_t{model_.longest_context()} - 1 - draft.length - draft.tree.depths.back();
    return std::min<int64_t>(wanted, draft.tree.size() + room);
}

std::vector<int> StockVerifier::plan(std::vector<LaneDraft>& drafts) {
    // Recurrent layers roll back only lanes of one length.
    const bool recurrent = model_.recurrent(), padded = fixed_shapes_ || (recurrent && drafts.size() > 1);
    for (LaneDraft& draft : drafts) {
        draft.branching &= fixed_shapes_ ? draft.width > 2 : !draft.tree.is_chain();
        draft.width = padded ? widest(draft, draft.width) : draft.tree.size();
    }
    if (recurrent) std::ranges::stable_sort(drafts, {}, &LaneDraft::width);

    std::vector<int> passes;
    int rows = 0;
    for (size_t i = 0; i < drafts.size(); rows += drafts[i++].width, passes.back()++) {
        const bool fits = i > 0 && rows + drafts[i].width <= context_.max_rows;
        if (!fits || (recurrent && drafts[i].width != drafts[i - 1].width)) passes.push_back(rows = 0);
    }
    // More padding stands in for lanes that have left.
    if (passes.size() == 1) {
        const int spare = (padded_lanes(drafts.size()) - drafts.size()) * drafts[0].width;
        if (rows + spare <= context_.max_rows)
            drafts.back().width = widest(drafts.back(), drafts.back().width + spare);
    }
    return passes;
}

void StockVerifier::verify(std::span<const LaneDraft> drafts, int, std::span<const PromptChunk>) {
    padded_.clear();
    std::vector<LlamaContext::Row> rows;
    for (const LaneDraft& draft : drafts) {
        Padded& own = padded_.emplace_back(draft.tree, rows.size(), draft.branching);
        Tree& tree = own.tree;
        while (tree.size() < draft.width) tree.add(tree.size() - 1, 0);
        own.sequences.assign(tree.size(), {draft.lane});
        if (own.labelled)
            own.sequences = branches_.label(draft.lane, tree, std::min(draft.width - 1, max_leaves()));
        for (int node = 0; node < tree.size(); node++)
            rows.push_back({tree.tokens[node], draft.length + tree.depths[node], own.sequences[node], node});
    }
    context_.decode(rows);
}

Logits StockVerifier::logits(int draft, int node) {
    return {{}, [row = context_.logits(padded_[draft].first_row + node)] { return row; }};
}

FeatureRows StockVerifier::features(int draft, std::span<const int> nodes) {
    std::vector<int> rows;
    for (int node : nodes) rows.push_back(padded_[draft].first_row + node);
    return context_.features(rows);
}

void StockVerifier::commit(std::span<const LaneDraft> drafts, const std::vector<std::vector<int>>& paths) {
    for (size_t i = 0; i < drafts.size(); i++) {
        const auto& [lane, length] = std::pair(drafts[i].lane, drafts[i].length);
        const Padded& own = padded_[i];
        if (own.labelled) {
            branches_.keep(lane, length, own.tree, own.sequences, paths[i]);
        } else if (std::ssize(paths[i]) < own.tree.size()) {
            require<std::runtime_error>(
                llama_memory_seq_rm(context_.memory(), lane, length + paths[i].size(), -1),
                "llama.cpp could not take rejected tokens out of its cache");
        }
    }
    branches_.sweep();
}

int StockVerifier::prompt_rows() const {
    return std::min<int>(context_.params.n_batch, model_.on_cpu() ? kHostPromptRows : INT32_MAX);
}

void StockVerifier::prefill(std::span<const PromptChunk> chunks, const Observe& observe) {
    for (const PromptChunk& chunk : chunks) context_.prefill(chunk, observe);
}

void StockVerifier::rewind(int slot, int kept) {
    if (kept == 0) branches_.release(slot);
    const bool done = llama_memory_seq_rm(context_.memory(), slot, kept, -1);
    branches_.refresh(slot);
    if (!done) throw std::runtime_error("llama.cpp could not rewind its cache: " + take_logged_errors());
}

// llama.cpp leaves out what a sliding window no longer sees, so such a copy cannot be rewound at all.
SlotState StockVerifier::save(int slot, int length, SlotState::Extent extent) {
    const size_t bytes = llama_state_seq_get_size_ext(context_.get(), slot, flags_of(extent));
    const std::shared_ptr<uint8_t[]> data = std::make_unique_for_overwrite<uint8_t[]>(bytes);
    if (!llama_state_seq_get_data_ext(context_.get(), data.get(), bytes, slot, flags_of(extent)))
        throw std::runtime_error("llama.cpp could not copy its cache: " + take_logged_errors());
    return {extent, length, model_.window() ? length : 0, bytes, data};
}

void StockVerifier::restore(int slot, const SlotState& state) {
    branches_.release(slot);
    const bool done =
        llama_state_seq_set_data_ext(context_.get(), static_cast<const uint8_t*>(state.data.get()),
                                     state.bytes, slot, flags_of(state.extent)) &&
        (state.extent == SlotState::kWhole || llama_memory_seq_rm(context_.memory(), slot, state.length, -1));
    branches_.refresh(slot);
    if (!done) throw std::runtime_error("llama.cpp could not restore its cache: " + take_logged_errors());
}

}  // namespace pydflash
