#include "llama/fallback_verifier.h"

#include <llama-model.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/checks.h"
#include "core/ggml_log.h"
#include "runtime/backends.h"

namespace pydflash {
namespace {

// ggml's kernels for the CPU gain next to nothing from wider passes.
constexpr int kHostPromptRows = 256;

llama_state_seq_flags flags_of(SlotState::Extent extent) {
    return extent == SlotState::kCheckpoint ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0;
}

}  // namespace

// Padding is always rejected, which costs a model that cannot roll back a second pass.
FallbackVerifier::FallbackVerifier(const TargetModel& model, LlamaContext& context, bool fixed_shapes)
    : model_(model), context_(context), fixed_shapes_(fixed_shapes && model.rolls_back()) {}

// Padding hangs below a draft's last node, and must not run off a model's table of positions.
int FallbackVerifier::widest(const SlotDraft& draft, int wanted) const {
    const int64_t room = int64_t{model_.longest_context()} - 1 - draft.length - draft.tree.depths.back();
    return std::min<int64_t>(wanted, draft.tree.size() + room);
}

// The drafts of a pass have one width. Otherwise llama.cpp would cut the wider ones across micro-batches,
// and neither a recurrent state nor a sliding window can be rolled back over such a cut.
std::vector<int> FallbackVerifier::plan(std::vector<SlotDraft>& drafts) {
    int nodes = 0, most = 0;
    for (const SlotDraft& draft : drafts) {
        nodes += draft.tree.size();
        most = std::max(most, draft.tree.size());
    }
    // Reading the weights only once is worth as many rows again.
    const bool evened = model_.rolls_back() && most * std::ssize(drafts) <= 2 * nodes;
    for (SlotDraft& draft : drafts)
        draft.width = widest(draft, fixed_shapes_ ? draft.width : evened ? most : draft.tree.size());
    std::ranges::sort(drafts, {}, [](const SlotDraft& draft) { return std::pair(draft.width, draft.slot); });

    // llama.cpp stores a wrong state for these two if a micro-batch has several tokens of several sequences.
    const llm_arch arch = model_.get()->arch;
    const bool apart = arch == LLM_ARCH_ARWKV7 || arch == LLM_ARCH_RWKV6QWEN2;

    std::vector<int> passes;
    int rows = 0;
    for (size_t i = 0; i < drafts.size(); rows += drafts[i++].width, passes.back()++) {
        const int width = drafts[i].width;
        const bool joins = i > 0 && width == drafts[i - 1].width && rows + width <= context_.max_rows;
        if (!joins || (apart && width > 1)) passes.push_back(rows = 0);
    }
    return passes;
}

void FallbackVerifier::verify(std::span<const SlotDraft> drafts, int, std::span<const PromptChunk>) {
    ran_.clear();
    std::vector<LlamaContext::Row> rows;
    for (const SlotDraft& draft : drafts) {
        const Tree& chain = draft.tree;
        require<std::logic_error>(chain.is_chain(), "llama.cpp's pass was given a tree");
        Ran& ran = ran_.emplace_back(draft.slot, rows.size(), draft.width);
        if (!model_.rolls_back() && draft.width > 1)
            ran.checkpoint = save(draft.slot, draft.length, SlotState::kCheckpoint);
        for (int node = 0; node < draft.width; node++)
            rows.push_back(
                {node < chain.size() ? chain.tokens[node] : 0, draft.length + node, draft.slot, node});
    }
    context_.decode(rows, /*with_logits=*/true);
    if (context_.params.kv_unified) refuse_shared_nan();
}

void FallbackVerifier::refuse_shared_nan() {
    if (std::ranges::none_of(ran_,
                             [&](const Ran& ran) { return std::isnan(*context_.logits(ran.first_row)); }))
        return;
    int texts = 0;
    for (int slot = 0; slot < static_cast<int>(context_.params.n_seq_max); slot++)
        texts += llama_memory_seq_pos_max(context_.memory(), slot) >= 0;
    if (texts == 1) return;
    llama_memory_clear(context_.memory(), /*data=*/true);
    poisoned_.clear();
    throw NanInSharedCache();
}

Logits FallbackVerifier::logits(int draft, int node) {
    const float* row = context_.logits(ran_[draft].first_row + node);
    if (std::isnan(row[0])) poisoned_.insert(ran_[draft].slot);
    return {{}, [row] { return row; }};
}

FeatureRows FallbackVerifier::features(int draft, std::span<const int> nodes) {
    std::vector<int> rows;
    for (int node : nodes) rows.push_back(ran_[draft].first_row + node);
    return context_.features(rows);
}

// A state that cannot roll back returns to its checkpoint, and reads the accepted tokens again.
void FallbackVerifier::commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths) {
    std::vector<std::vector<LlamaContext::Row>> replays;
    for (size_t i = 0; i < drafts.size(); i++) {
        const SlotDraft& draft = drafts[i];
        const int accepted = paths[i].size();
        if (accepted == ran_[i].rows) continue;
        if (ran_[i].checkpoint) {
            restore(draft.slot, *ran_[i].checkpoint);
            // Paths of different lengths take several micro-batches, which a window cannot have: see
            // LlamaContext::prefill.
            if (replays.empty() || model_.window()) replays.emplace_back();
            for (int node : paths[i])
                replays.back().push_back({draft.tree.tokens[node], draft.length + node, draft.slot});
        } else {
            rewind(draft.slot, draft.length + accepted);
        }
    }
    for (const auto& rows : replays) context_.decode(rows, /*with_logits=*/false);
}

int FallbackVerifier::prompt_rows() const {
    return std::min<int>(context_.params.n_batch, model_.on_cpu() ? kHostPromptRows : INT32_MAX);
}

void FallbackVerifier::prefill(std::span<const PromptChunk> chunks, const Observe& observe) {
    for (const PromptChunk& chunk : chunks) context_.prefill(chunk, observe);
}

// ggml's attention multiplies even masked cells, so a NaN in a free cell would spoil every later text.
// llama.cpp can only zero its whole cache, so the other slots are set aside meanwhile.
void FallbackVerifier::zero_cache_of(int slot) {
    std::map<int, SlotState> others;
    for (int other = 0; other < static_cast<int>(context_.params.n_seq_max); other++) {
        const int length = llama_memory_seq_pos_max(context_.memory(), other) + 1;
        if (other != slot && length > 0) others.emplace(other, save(other, length, SlotState::kWhole));
    }
    llama_memory_clear(context_.memory(), /*data=*/true);
    for (const auto& [other, state] : others) restore(other, state);
}

// llama.cpp knows a cell by its RoPE position.
bool FallbackVerifier::drop_from(int slot, int position) {
    return llama_memory_seq_rm(context_.memory(), slot, context_.images[slot].rope(position)[0], -1);
}

void FallbackVerifier::rewind(int slot, int kept) {
    if (kept == 0 && poisoned_.erase(slot)) zero_cache_of(slot);
    if (!drop_from(slot, kept))
        throw std::runtime_error("llama.cpp could not rewind its cache: " + take_logged_errors());
}

// llama.cpp leaves out what a sliding window no longer sees, so such a copy cannot be rewound at all.
SlotState FallbackVerifier::save(int slot, int length, SlotState::Extent extent) {
    const size_t bytes = llama_state_seq_get_size_ext(context_.get(), slot, flags_of(extent));
    const std::shared_ptr<uint8_t[]> data = std::make_unique_for_overwrite<uint8_t[]>(bytes);
    if (!llama_state_seq_get_data_ext(context_.get(), data.get(), bytes, slot, flags_of(extent)))
        throw std::runtime_error("llama.cpp could not copy its cache: " + take_logged_errors());
    return {extent, length, model_.window() ? length : 0, bytes, data};
}

void FallbackVerifier::restore(int slot, const SlotState& state, const RestoredPart&) {
    if (state.extent == SlotState::kWhole) rewind(slot, 0);
    const bool done =
        llama_state_seq_set_data_ext(context_.get(), static_cast<const uint8_t*>(state.data.get()),
                                     state.bytes, slot, flags_of(state.extent)) &&
        (state.extent == SlotState::kWhole || drop_from(slot, state.length));
    if (!done) throw std::runtime_error("llama.cpp could not restore its cache: " + take_logged_errors());
}

}  // namespace pydflash
