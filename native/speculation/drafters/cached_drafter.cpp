#include "speculation/drafters/cached_drafter.h"

#include <llama.h>

#include <utility>

#include "core/checks.h"
#include "runtime/pass.h"

namespace pydflash {
namespace {

constexpr int kMaxRunUp = 16;             // unread tokens that join a draft's first pass; more are prefilled
constexpr int kMaxNodes = kMaxAncestors;  // that run for one draft
constexpr int kPromptRows = 512;          // in a pass; more would take as much scratch as the target's

}  // namespace

CachedDrafter::CachedDrafter(std::unique_ptr<TargetModel> model, const TargetModel& target,
                             const TargetOptions& options)
    : StepDrafter(std::move(model), target, options),
      own_executor_(model_->executor() != target.executor()),
      options_{.max_tree_budget = kMaxNodes - 1,
               .n_batch = kPromptRows,
               .ctx_checkpoints = options.ctx_checkpoints,
               .checkpoint_min_step = options.checkpoint_min_step,
               .cache_ram = options.cache_ram} {}

void CachedDrafter::start(const TargetContext& target, int slots) {
    options_.n_ctx = target.n_ctx_pool();
    options_.n_ctx_per_slot = target.n_ctx();
    options_.n_parallel = slots;
    if (model_->is_mtp()) options_.ctx_checkpoints = 0;  // it can go back to any token
    context_.emplace(*model_, options_, own_features());
    require<ModelError>(context_->fallback_reason().empty() || !model_->recurrent(), model_->path(),
                        " cannot draft: its recurrent layers would run on ggml's kernels, since ",
                        context_->fallback_reason());
    slots_.resize(slots);
}

void CachedDrafter::describe(GeneratorInfo& info) const {
    const bool ours = context_->fallback_reason().empty();
    info.draft_path = ours ? "fused" : "ggml";
    info.draft_kernels = ours ? model_->executor()->name() : "ggml";
    info.draft_weight_bytes = llama_model_size(model_->get());
    info.draft_cache_bytes = context_->cache_bytes();
    const OffloadBytes& offload =
        context_->offload_bytes();  // of an MTP layer whose weights are in host memory
    info.draft_scratch_bytes = context_->scratch_bytes() + offload.expert_cache + offload.weight_stream;
}

void CachedDrafter::settle(int index, std::span<const int32_t> tokens) {
    Slot& slot = slots_[index];
    if (!std::exchange(slot.unsettled, false)) return;
    // An MTP layer's guesses ran on its own hidden states, and must run again on the target's.
    const int last = model_->is_mtp() ? slot.anchor : slot.tree.tree.size();
    std::vector<int> path;
    for (int node = 0, at = length(index); node >= 0 && node <= last && at + 1 < std::ssize(tokens);) {
        path.push_back(node);
        node = slot.tree.tree.child(node, own_token(tokens[++at]));
    }
    context_->commit({&slot.tree, 1}, {path});
}

void CachedDrafter::catch_up(int slot, std::span<const int32_t> tokens) {
    settle(slot, tokens);
    tokens = tokens.first(std::min<size_t>(tokens.size(), context_->n_ctx()));
    std::vector<int32_t> own;
    if (model_->vocab_size() < target_vocab_) {
        for (int32_t token : tokens) own.push_back(own_token(token));
        tokens = own;
    }
    while (length(slot) + 1 < std::ssize(tokens)) {
        const PromptChunk chunk = context_->next_chunk(slot, tokens, kPromptRows);
        context_->prefill({&chunk, 1}, {});
    }
    if (own_executor_ && model_->executor()) model_->executor()->wait();
}

void CachedDrafter::begin_prompt(int slot, std::span<const int32_t> prompt, std::span<const int>) {
    if (std::ssize(prompt) <= context_->n_ctx()) context_->plan_checkpoints(slot, prompt);
}

void CachedDrafter::rewind(int slot, int kept, int) {
    slots_[slot].unsettled = false;
    context_->rewind(slot, context_->reusable(slot, std::min(kept, length(slot))));
}

SavedDrafter CachedDrafter::save(int slot) {
    TargetContext::SavedSlot saved = context_->save(slot);
    const size_t bytes = saved.bytes();
    return {std::move(saved), bytes};
}

void CachedDrafter::restore(int slot, const SavedDrafter& saved, const RestoredPart& part) {
    slots_[slot].unsettled = false;
    context_->restore(slot, std::any_cast<const TargetContext::SavedSlot&>(saved.state), part);
}

void CachedDrafter::store(int slot, StoredState& state) {
    context_->store(context_->save(slot), state);
}

SavedDrafter CachedDrafter::load(StateReader& reader, std::span<const int32_t> tokens) {
    TargetContext::SavedSlot saved = context_->load(reader, tokens);
    const size_t bytes = saved.bytes();
    return {std::move(saved), bytes};
}

void CachedDrafter::clone(int slot, int source) {
    slots_[slot].unsettled = false;
    context_->clone(slot, source);
}

// It reads no more of a text than its own table of positions has.
bool CachedDrafter::has_room(const Demand& demand) const {
    Demand own = demand;
    for (int& length : own.lengths) length = std::min(length, context_->n_ctx());
    return context_->has_room(own);
}

// Starts the slot's tree as a chain of the tokens that the model has not read, down to the anchor.
bool CachedDrafter::plant(const DraftRequest& request) {
    if (std::ssize(request.tokens) > context_->n_ctx()) return false;  // past its table of positions
    const bool resumes = context_->verifier().resumes();
    if (!resumes || context_->checkpoint_due(request.slot) ||
        std::ssize(request.tokens) - length(request.slot) > kMaxRunUp)
        catch_up(request.slot, request.tokens);
    const auto unread = request.tokens.subspan(length(request.slot));
    Tree chain(own_token(unread[0]));
    for (int32_t token : unread.subspan(1)) chain.add(chain.size() - 1, own_token(token));
    const int anchor = chain.size() - 1;
    slots_[request.slot] = {
        {request.slot, length(request.slot), std::move(chain)}, anchor, resumes, {{0, anchor}}};
    return true;
}

StepDrafter::Reach CachedDrafter::reach(const Growth& growth) const {
    return {.depth = context_->n_ctx() - static_cast<int>(growth.request.tokens.size()),
            .guesses = kMaxNodes - last_tree(growth.request.slot).tree.size(),
            .chain = !context_->fallback_reason().empty()};
}

void CachedDrafter::run(std::span<Growth* const> growths) {
    Verifier& verifier = context_->verifier();
    std::vector<SlotDraft> drafts;
    for (const Growth* growth : growths) {
        Slot& slot = slots_[growth->request.slot];
        for (int guess : growth->fresh) {
            const Tree& guesses = growth->guesses;
            if (guess)
                slot.nodes[guess] =
                    slot.tree.tree.add(slot.nodes[guesses.parents[guess]], guesses.tokens[guess]);
        }
        SlotDraft& draft = drafts.emplace_back(slot.tree);
        draft.width = draft.tree.size();
    }
    for (int first = 0; int count : verifier.plan(drafts)) {
        const auto some = std::span(drafts).subspan(first, count);
        verifier.verify(some, kCandidates);
        for (int i = 0; i < count; i++) {
            const auto slot_of = [](const Growth* growth) { return growth->request.slot; };
            Growth& growth = **std::ranges::find(growths, some[i].slot, slot_of);
            for (int guess : growth.fresh) {
                const int node = slots_[some[i].slot].nodes[guess];
                add_children(growth, guess, verifier.logits(i, node));
                ran(some[i].slot, i, node);
            }
            if (verifier.resumes()) slots_[some[i].slot].tree.known = some[i].tree.size();
        }
        verifier.discard(some);
        first += count;
    }
}

}  // namespace pydflash
