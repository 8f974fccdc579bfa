#include "llama/context.h"

#include <llama-context.h>
#include <llama-memory-hybrid.h>
#include <llama-memory-recurrent.h>
#include <llama-model.h>

#include <set>

#include "core/checks.h"
#include "core/test_hooks.h"
#include "llama/fallback_verifier.h"
#include "llama/fused_verifier.h"
#include "llama/host_weights.h"
#include "llama/load_check.h"
#include "llama/projector.h"
#include "pydflash/models.h"
#include "runtime/backends.h"

namespace pydflash {
namespace {

// A chat's next prompt may differ in the last tokens of this one, so the checkpoint lies a little before
// them.
constexpr int kCheckpointMargin = 8;

// The most tokens with which a chat template opens a reply. So few are not worth a checkpoint either.
constexpr int kLongestOpening = 64;

// llama-server has a checkpoint so many tokens more than a micro-batch before a prompt's end.
constexpr int kEarlyCheckpointMargin = 4;

// The length of the last that is no longer than `wanted`, or 0.
int last_checkpoint(const std::vector<SlotState>& checkpoints, int wanted) {
    const auto later = std::ranges::upper_bound(checkpoints, wanted, {}, &SlotState::length);
    return later == checkpoints.begin() ? 0 : later[-1].length;
}

void show_logits(Verifier& verifier, int draft, const Tree& tree, std::span<const int32_t> before,
                 int vocab) {
    for (int node = 0; node < tree.size(); node++) {
        std::vector<int32_t> text(before.begin(), before.end());
        text.resize(before.size() + tree.depths[node] + 1);
        for (int on = node; on >= 0; on = tree.parents[on])
            text[before.size() + tree.depths[on]] = tree.tokens[on];
        const float* logits = verifier.logits(draft, node).all();
        test_hooks().on_logits(text.data(), text.size(), logits, vocab);
    }
}

}  // namespace

TargetContext::TargetContext(const TargetModel& model, const TargetOptions& options, const Features& features)
    : model_(model),
      max_checkpoints_(in_range("ctx_checkpoints", options.ctx_checkpoints, 0, INT32_MAX)),
      checkpoint_step_(in_range("checkpoint_min_step", options.checkpoint_min_step, 0, INT32_MAX)),
      fallback_reason_(model.fallback_reason()) {
    if (fallback_reason_.empty()) {
        try {
            if (model.host_weights()) model.host_weights()->check();
            // This comes before the cache takes its memory. A drafter's faults cannot change the text.
            if (!model.dry_run() && !model.drafts()) check_against_llama(model, options.check_folder);
            context_.emplace(model, options, features, LlamaContext::kFused);
            auto fused = std::make_unique<FusedVerifier>(model, *context_, options);
            for (const Stage& stage : fused->stages()) {
                replay_bytes_ += stage.pass ? stage.pass->scheduled().replay_bytes : 0;
                scratch_bytes_ += stage.scratch_bytes;
                offload_bytes_ =
                    stage.offload_bytes;  // A model with weights in host memory has only one stage.
                stage_bytes_[stage.layers.device->name] +=
                    stage.scratch_bytes + offload_bytes_.expert_cache + offload_bytes_.weight_stream;
            }
            memory_ = &fused->memory();
            verifier_ = std::move(fused);
        } catch (const Unsupported& reason) {
            fallback_reason_ = reason.what();
        }
    }
    if (!verifier_) {
        context_.emplace(model, options, features, LlamaContext::kFallback);
        // Where the CPU runs some layers or experts, each row costs more than a change of shape does.
        verifier_ = std::make_unique<FallbackVerifier>(model, *context_,
                                                       model.wholly_on_gpus() || test_hooks().fixed_shapes);
        for (const auto& [buffer_type, parts] : context_->get()->memory_breakdown())
            scratch_bytes_ += parts.compute;
    }
    slots_.resize(options.n_parallel);
}

size_t TargetContext::cache_bytes() const {
    size_t total = 0;
    for (const auto& [buffer_type, bytes] : context_->memory()->memory_breakdown()) total += bytes;
    return total;
}

std::map<std::string, size_t> TargetContext::device_bytes() const {
    std::map<std::string, size_t> all;
    const auto add = [&](ggml_backend_buffer_type_t buffer_type, size_t bytes) {
        if (model_.on_cpu()) {
            all["cpu"] += bytes;
        } else if (!ggml_backend_buft_is_host(buffer_type)) {
            const Device& gpu = device_of(ggml_backend_buft_get_device(buffer_type));
            if (gpu.ggml && !gpu.is_cpu()) all[gpu.name] += bytes;
        }
    };
    if (fallback_reason_.empty()) {
        for (const auto& [buffer_type, bytes] : model_.get()->memory_breakdown()) add(buffer_type, bytes);
        for (const auto& [buffer_type, bytes] : context_->memory()->memory_breakdown())
            add(buffer_type, bytes);
        for (const auto& [device, bytes] : stage_bytes_) all[device] += bytes;
        if (model_.host_weights() && model_.on_cpu())
            all["cpu"] -= model_.host_weights()->bytes();  // a simulated GPU
    } else {
        for (const auto& [buffer_type, parts] : context_->get()->memory_breakdown())
            add(buffer_type, parts.total());
    }
    if (const Projector* projector = model_.projector()) {
        for (const auto& [device, bytes] : projector->device_bytes()) {
            if (all.contains(device)) all[device] += bytes;
        }
    }
    return all;
}

size_t TargetContext::recurrent_bytes() const {
    const llama_memory_i* memory = context_->memory();
    if (const auto* hybrid = dynamic_cast<const llama_memory_hybrid*>(memory))
        memory = hybrid->get_mem_recr();
    if (!dynamic_cast<const llama_memory_recurrent*>(memory)) return replay_bytes_;
    size_t total = replay_bytes_;
    for (const auto& [buffer_type, bytes] : memory->memory_breakdown()) total += bytes;
    return total;
}

// Whether a cache of `length` tokens, whose sliding layers begin at `oldest`, can simply drop all but `kept`.
bool TargetContext::can_rewind(int oldest, int length, int kept) const {
    if (kept == 0 || kept == length) return true;
    // An MTP layer keeps every position, but llama.cpp's copy of it leaves out those behind a window. It
    // drafts without them, which costs less than having the target read the text again.
    if (model_.is_mtp()) return true;
    return !model_.recurrent() && oldest <= std::max(0, kept - model_.window());
}

int TargetContext::reusable(int slot, int wanted) const {
    const bool freely = can_rewind(verifier_->oldest(slot), tokens(slot).size(), wanted);
    return freely ? wanted : last_checkpoint(slots_[slot].checkpoints, wanted);
}

int TargetContext::reusable(const SavedSlot& saved, int wanted) const {
    const bool freely = can_rewind(saved.state.oldest, saved.state.length, wanted);
    return freely ? wanted : last_checkpoint(saved.checkpoints, wanted);
}

void TargetContext::rewind(int slot, int kept) {
    Slot& own = slots_[slot];
    const int length = own.tokens.size();
    std::erase_if(own.checkpoints, [&](const SlotState& checkpoint) { return checkpoint.length > kept; });
    own.tokens.resize(kept);
    own.planned.clear();
    if (!can_rewind(verifier_->oldest(slot), length, kept)) {
        verifier_->restore(slot, own.checkpoints.back());
    } else if (kept == 0 || kept < length) {
        verifier_->rewind(slot, kept);
    }
}

// A turn's border lies after a token that ends generation.
int TargetContext::last_border(std::span<const int32_t> prompt) const {
    int border = prompt.size();
    while (border > 0 && !model_.ends_generation(prompt[border - 1])) border--;
    return border;
}

int TargetContext::settled_length(std::span<const int32_t> prompt) const {
    const int length = prompt.size(), margin = std::max(0, length - kCheckpointMargin);
    const int searched = std::min(length, kLongestOpening), border = last_border(prompt.last(searched));
    return border ? std::min(length - searched + border, margin) : margin;
}

// Each checkpoint serves a way in which the next prompt may differ from this one.
void TargetContext::plan_checkpoints(int slot, std::span<const int32_t> prompt) {
    Slot& own = slots_[slot];
    own.planned.clear();
    const bool slides = memory_ ? memory_->slides() : model_.window() > 0;
    if (!max_checkpoints_ || (!model_.recurrent() && !slides)) return;
    const int length = prompt.size(), settled = settled_length(prompt);

    // Other chats share the first message, and any message may be edited.
    std::vector<int> borders;
    for (int border = kLongestOpening; border < settled; border++) {
        const bool due = borders.empty() || border - borders.back() >= checkpoint_step_;
        if (due && model_.ends_generation(prompt[border - 1])) borders.push_back(border);
    }
    // The reply is written anew, or the last few tokens change.
    std::set<int> lengths(borders.begin(), borders.end());
    const ImageLayout& tiles = images(slot);
    lengths.insert({tiles.whole_prefix(settled), tiles.whole_prefix(length - kCheckpointMargin)});
    const int cached = own.tokens.size();
    lengths.erase(lengths.begin(), lengths.upper_bound(cached));
    lengths.insert(last_checkpoint(own.checkpoints, cached));

    // The last message is replaced, or only its end is, such as a question after a document.
    const int last_message = last_border(prompt.first(std::max(0, settled - 1)));
    for (int at : {last_message, tiles.whole_prefix(length - n_ubatch() - kEarlyCheckpointMargin)}) {
        if (at > cached && at - *std::prev(lengths.upper_bound(at)) >= kLongestOpening) lengths.insert(at);
    }
    own.planned.assign(lengths.upper_bound(cached), lengths.end());
}

// A recurrent state can be saved only between two passes. A window's keys stay for the length of a chunk.
PromptChunk TargetContext::next_chunk(int slot, std::span<const int32_t> prompt, int rows) const {
    const Slot& own = slots_[slot];
    const int begin = own.tokens.size();
    int end = std::min<int>(begin + std::min(rows, verifier_->chunk_rows()), prompt.size() - 1);
    if (checkpoint_due(slot) && (model_.recurrent() || !verifier_->mixes_prompts()))
        end = std::min(end, own.planned.front());
    if (const ImageTile* cut = context_->bidirectional_rows ? images(slot).tile_at(end) : nullptr)
        end = cut->begin > begin ? cut->begin : cut->end;
    return {slot, begin, prompt.subspan(begin, end - begin)};
}

void TargetContext::prefill(std::span<const PromptChunk> chunks, const Verifier::Observe& observe) {
    verifier_->prefill(chunks, observe);
    for (const PromptChunk& chunk : chunks) append(chunk);
}

void TargetContext::commit_chunks(std::span<const PromptChunk> chunks, const Verifier::Observe& observe) {
    verifier_->observe_chunks(chunks, observe);
    for (const PromptChunk& chunk : chunks) append(chunk);
}

void TargetContext::append(const PromptChunk& chunk) {
    if (test_hooks().on_prompt_chunk) test_hooks().on_prompt_chunk(chunk.tokens.size());
    Slot& own = slots_[chunk.slot];
    own.tokens.insert(own.tokens.end(), chunk.tokens.begin(), chunk.tokens.end());
    while (checkpoint_due(chunk.slot) && own.planned.front() <= std::ssize(own.tokens)) {
        save_checkpoint(chunk.slot, own.planned.front());
        own.planned.erase(own.planned.begin());
    }
}

// When there are too many, the one whose neighbours are closest goes, so that the rest stay spread out.
void TargetContext::save_checkpoint(int slot, int length) {
    std::vector<SlotState>& all = slots_[slot].checkpoints;
    all.push_back(verifier_->save(slot, length, SlotState::kCheckpoint));
    if (std::ssize(all) <= max_checkpoints_) return;
    const auto gap = [&](size_t i) { return all[i + 1].length - (i ? all[i - 1].length : 0); };
    size_t closest = 0;
    for (size_t i = 1; i + 1 < all.size(); i++) {
        if (gap(i) < gap(closest)) closest = i;
    }
    all.erase(all.begin() + closest);
}

size_t TargetContext::SavedSlot::bytes() const {
    size_t total = state.bytes + tokens.size() * sizeof(int32_t);
    for (const ImageTile& tile : images.tiles) total += tile.rows() * sizeof(RopePosition);
    for (const SlotState& checkpoint : checkpoints) total += checkpoint.bytes;
    return total;
}

TargetContext::SavedSlot TargetContext::save(int slot) {
    return {tokens(slot), slots_[slot].checkpoints,
            verifier_->save(slot, tokens(slot).size(), SlotState::kWhole), images(slot)};
}

void TargetContext::restore(int slot, const SavedSlot& saved, const RestoredPart& part) {
    slots_[slot] = {};
    verifier_->restore(slot, saved.state, part);
    slots_[slot] = {saved.tokens, saved.checkpoints};
    set_images(slot, saved.images);
}

void TargetContext::store(const SavedSlot& saved, StoredState& stored) const {
    const auto add = [&](const SlotState& state) {
        stored.add(state.length);
        stored.add(state.oldest);
        verifier_->store(state, stored);
    };
    add(saved.state);
    stored.add(saved.checkpoints.size());
    for (const SlotState& checkpoint : saved.checkpoints) add(checkpoint);
}

TargetContext::SavedSlot TargetContext::load(StateReader& reader, std::span<const int32_t> tokens) const {
    const auto next = [&](SlotState::Extent extent, int shortest, int longest) {
        SlotState state{extent, reader.number(shortest, longest)};
        state.oldest = reader.number(0, state.length);
        verifier_->load(reader, state);
        return state;
    };
    SavedSlot saved{.state = next(SlotState::kWhole, 0, std::min<int>(tokens.size(), n_ctx()))};
    saved.tokens.assign(tokens.begin(), tokens.begin() + saved.state.length);
    for (int left = reader.number(0, INT32_MAX), last = 0; left > 0; left--) {
        const SlotState checkpoint = next(SlotState::kCheckpoint, last + 1, saved.state.length);
        last = checkpoint.length;
        if (left <= max_checkpoints_) saved.checkpoints.push_back(checkpoint);
    }
    return saved;
}

std::string TargetContext::describe_cache() const {
    const llama_cparams& own = context_->settings();
    const llama_model& model = *model_.get();
    const bool long_rope = model.layers[0].rope_long && own.n_ctx_seq > model.hparams.n_ctx_orig_yarn;
    std::string text =
        concat(std::hexfloat, context_->params.type_k, " ", context_->params.type_v, " ", long_rope);
    for (double value : {own.rope_freq_base, own.rope_freq_scale, own.yarn_ext_factor, own.yarn_attn_factor,
                         own.yarn_beta_fast, own.yarn_beta_slow, static_cast<float>(own.n_ctx_orig_yarn)})
        text += concat(" ", std::hexfloat, value);
    if (memory_) return concat(text, " ", memory_->slides(), model_.describe_placement());
    return concat(text, " ", own.flash_attn, " ", own.kv_unified ? 1 : own.n_seq_max);
}

void TargetContext::clone(int slot, int source) {
    slots_[slot] = {};
    verifier_->clone(slot, source, tokens(source).size());
    slots_[slot] = {tokens(source), slots_[source].checkpoints};
    set_images(slot, images(source));
}

int TargetContext::used_cells() const {
    if (memory_ && !memory_->tables.empty()) return memory_->tables[0].used();
    int cells = 0;
    for (const Slot& slot : slots_) cells += slot.tokens.size();
    return cells;
}

bool TargetContext::has_room(const Demand& demand) const {
    if (memory_) return memory_->has_room(demand);
    int64_t cells = 0;
    for (size_t slot = 0; slot < slots_.size(); slot++)
        cells += std::max<int>(tokens(slot).size(), demand.lengths[slot]);
    return cells <= n_ctx_pool();
}

void TargetContext::commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths) {
    for (const SlotDraft& draft : drafts) {
        std::vector<int32_t>& tokens = slots_[draft.slot].tokens;
        tokens.insert(tokens.end(), draft.run_up.begin(), draft.run_up.end());
    }
    for (size_t i = 0; i < drafts.size() && test_hooks().on_logits && !model_.drafts(); i++)
        show_logits(*verifier_, i, drafts[i].tree, tokens(drafts[i].slot), model_.vocab_size());
    verifier_->commit(drafts, paths);
    for (size_t i = 0; i < drafts.size(); i++) {
        for (int node : paths[i]) slots_[drafts[i].slot].tokens.push_back(drafts[i].tree.tokens[node]);
    }
}

void check_target(const std::string& path, const std::vector<int>& feature_layers) {
    TargetOptions options{.device = "cpu", .n_ctx = 64, .max_tree_budget = 0, .n_threads = 1, .n_batch = 16};
    const TargetModel model(path, options, true);
    try {
        for (int layer : feature_layers) in_range("a feature layer", layer, 0, model.layers());
        const TargetContext context(model, options, {feature_layers});
        // The check at load builds llama.cpp's own graphs even for a model that runs on our kernels.
        for (bool flash_attn : {true, false}) {
            options.flash_attn = flash_attn;
            if (context.fallback_reason().empty()) LlamaContext(model, options, {}, LlamaContext::kFallback);
        }
        model.detokenize(model.tokenize("Any text,\n 12 \xc3\xa9\xe4\xb8\xad\xf0\x9f\x99\x82", true, true),
                         true);
    } catch (const ModelError&) {
        throw;
    } catch (const std::exception& error) {
        throw ModelError(concat(path, ": ", error.what()));
    }
}

}  // namespace pydflash
