#include "target/context.h"

#include <llama-context.h>
#include <llama-memory-hybrid.h>
#include <llama-memory-recurrent.h>

#include "core/backends.h"
#include "core/checks.h"
#include "core/test_hooks.h"
#include "pydflash/models.h"
#include "target/fused_verifier.h"
#include "target/stock_verifier.h"

namespace pydflash {
namespace {

// A chat's next prompt may differ in the last tokens of this one, so the checkpoint lies a little before
// them.
constexpr int kCheckpointMargin = 8;

// The most tokens with which a chat template opens a reply. So few are not worth a checkpoint either.
constexpr int kLongestOpening = 64;

constexpr llama_state_seq_flags kPartial = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

// The length of the last that is no longer than `wanted`, or 0.
int last_checkpoint(const std::vector<TargetContext::Checkpoint>& checkpoints, int wanted) {
    const auto later = std::ranges::upper_bound(checkpoints, wanted, {}, &TargetContext::Checkpoint::length);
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
      stock_reason_(model.stock_reason()) {
    if (stock_reason_.empty()) {
        try {
            context_.emplace(model, options, features, LlamaContext::kFused);
            auto fused = std::make_unique<FusedVerifier>(model, *context_, options.n_parallel);
            replay_bytes_ = fused->replay_bytes();
            verifier_ = std::move(fused);
        } catch (const Unsupported& reason) {
            stock_reason_ = reason.what();
        }
    }
    if (!verifier_) {
        context_.emplace(model, options, features, LlamaContext::kStock);
        // Where the CPU runs some layers or experts, each row costs more than a change of shape does.
        verifier_ = std::make_unique<StockVerifier>(model, *context_, options.n_parallel,
                                                    model.wholly_on_gpus() || test_hooks().fixed_shapes);
    }
    lanes_.resize(options.n_parallel);
}

size_t TargetContext::cache_bytes() const {
    size_t total = 0;
    for (const auto& [buffer_type, bytes] : context_->get()->memory_breakdown()) total += bytes.context;
    return total;
}

std::map<std::string, size_t> TargetContext::device_bytes() const {
    std::map<std::string, size_t> bytes;
    for (const auto& [buffer_type, parts] : context_->get()->memory_breakdown()) {
        if (model_.on_cpu()) {
            bytes["cpu"] += parts.total();
        } else if (!ggml_backend_buft_is_host(buffer_type)) {
            const auto gpu =
                std::ranges::find(devices(), ggml_backend_buft_get_device(buffer_type), &Device::ggml);
            if (gpu != devices().end() && gpu->ggml && !gpu->is_cpu()) bytes[gpu->name] += parts.total();
        }
    }
    return bytes;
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

int TargetContext::prefill_budget(bool others_wait) const {
    if (!others_wait) return llama_n_batch(context_->get());
    return std::min<int>(llama_n_ubatch(context_->get()), model_.on_cpu() ? 128 : INT32_MAX);
}

bool TargetContext::rewinds_freely(int lane, int kept) const {
    if (kept == 0 || kept == std::ssize(lanes_[lane].tokens)) return true;
    if (model_.recurrent()) return false;
    return llama_memory_seq_pos_min(context_->memory(), lane) <= std::max(0, kept - model_.window());
}

int TargetContext::reusable(int lane, int wanted) const {
    return rewinds_freely(lane, wanted) ? wanted : last_checkpoint(lanes_[lane].checkpoints, wanted);
}

int TargetContext::reusable(const SavedLane& saved, int wanted) const {
    const bool freely = wanted == std::ssize(saved.tokens) || (!model_.recurrent() && !model_.window());
    return freely ? wanted : last_checkpoint(saved.checkpoints, wanted);
}

void TargetContext::rewind(int index, int kept) {
    Lane& lane = lanes_[index];
    const bool restore = !rewinds_freely(index, kept), whole = kept > 0 && kept == std::ssize(lane.tokens);
    std::erase_if(lane.checkpoints, [&](const Checkpoint& checkpoint) { return checkpoint.length > kept; });
    verifier_->before_cache_use(index, /*replaced=*/restore || kept == 0);
    bool done = true;
    if (restore) {
        const std::vector<uint8_t>& state = *lane.checkpoints.back().state;
        done = llama_state_seq_set_data_ext(context_->get(), state.data(), state.size(), index, kPartial);
    }
    done = done && (whole || llama_memory_seq_rm(context_->memory(), index, kept, -1));
    verifier_->after_cache_use(index, /*emptied=*/done && kept == 0);
    lane.tokens.resize(kept);
    if (!done) throw std::runtime_error("llama.cpp could not rewind its cache: " + take_logged_errors());
}

int TargetContext::settled_length(std::span<const int32_t> prompt) const {
    const int length = prompt.size(), margin = std::max(0, length - kCheckpointMargin);
    for (int border = length; border > std::max(0, length - kLongestOpening); border--) {
        if (model_.ends_generation(prompt[border - 1])) return std::min(border, margin);
    }
    return margin;
}

// A turn's border lies after a token that ends generation. Checkpoints go at the first, which other chats
// with this system message share, at others now and then, and where the reply opens.
void TargetContext::plan_checkpoints(int index, std::span<const int32_t> prompt) {
    std::vector<int>& planned = lanes_[index].planned = {};
    if (!max_checkpoints_ || (!model_.recurrent() && !model_.window())) return;
    const int settled = settled_length(prompt);
    for (int border = kLongestOpening; border < settled; border++) {
        const bool due = planned.empty() || border - planned.back() >= checkpoint_step_;
        if (due && model_.ends_generation(prompt[border - 1])) planned.push_back(border);
    }
    planned.insert(planned.end(), {settled, std::max<int>(0, std::ssize(prompt) - kCheckpointMargin)});
}

int TargetContext::prefill(int index, std::span<const int32_t> prompt, int budget,
                           const Verifier::Observe& observe) {
    Lane& lane = lanes_[index];
    const int begin = lane.tokens.size(), length = prompt.size();
    const auto next = std::ranges::upper_bound(lane.planned, begin);
    const int checkpoint = next == lane.planned.end() ? 0 : *next,
              stop = checkpoint ? checkpoint : length - 1;

    // ggml's rounding depends on where a prompt is cut. So on a GPU the cuts are at whole micro-batches, and
    // what is left over is always a piece of its own, whatever the other lanes leave of the budget.
    const int unit = model_.on_cpu() ? 1 : llama_n_ubatch(context_->get());
    const int units = std::min(stop - begin, std::max(budget, unit)) / unit;
    const auto piece = prompt.subspan(begin, units ? units * unit : stop - begin);
    verifier_->prefill(index, begin, piece, observe);
    lane.tokens.insert(lane.tokens.end(), piece.begin(), piece.end());
    if (std::ssize(lane.tokens) == checkpoint) save_checkpoint(index);
    return piece.size();
}

std::vector<uint8_t> TargetContext::read_state(int lane, llama_state_seq_flags flags) {
    verifier_->before_cache_use(lane, /*replaced=*/false);
    std::vector<uint8_t> state(llama_state_seq_get_size_ext(context_->get(), lane, flags));
    if (!llama_state_seq_get_data_ext(context_->get(), state.data(), state.size(), lane, flags))
        throw std::runtime_error("llama.cpp could not copy its cache: " + take_logged_errors());
    return state;
}

// When there are too many, the one whose neighbours are closest goes, so that the rest stay spread out.
void TargetContext::save_checkpoint(int lane) {
    std::vector<Checkpoint>& all = lanes_[lane].checkpoints;
    all.emplace_back(tokens(lane).size(), std::make_shared<std::vector<uint8_t>>(read_state(lane, kPartial)));
    if (std::ssize(all) <= max_checkpoints_) return;
    const auto gap = [&](size_t i) { return all[i + 1].length - (i ? all[i - 1].length : 0); };
    size_t closest = 0;
    for (size_t i = 1; i + 1 < all.size(); i++) {
        if (gap(i) < gap(closest)) closest = i;
    }
    all.erase(all.begin() + closest);
}

size_t TargetContext::SavedLane::bytes() const {
    size_t total = state.size() + tokens.size() * sizeof(int32_t);
    for (const Checkpoint& checkpoint : checkpoints) total += checkpoint.state->size();
    return total;
}

size_t TargetContext::state_bytes(int lane) {
    return llama_state_seq_get_size_ext(context_->get(), lane, 0);
}

TargetContext::SavedLane TargetContext::save(int lane) {
    return {tokens(lane), lanes_[lane].checkpoints, read_state(lane, 0)};
}

void TargetContext::restore(int lane, const SavedLane& saved) {
    rewind(lane, 0);
    const bool done =
        llama_state_seq_set_data_ext(context_->get(), saved.state.data(), saved.state.size(), lane, 0);
    verifier_->after_cache_use(lane, /*emptied=*/false);
    if (!done) throw std::runtime_error("llama.cpp could not restore its cache: " + take_logged_errors());
    lanes_[lane] = {saved.tokens, saved.checkpoints};
}

void TargetContext::commit(std::span<const LaneDraft> drafts, const std::vector<std::vector<int>>& paths) {
    for (size_t i = 0; i < drafts.size() && test_hooks().on_logits && !model_.drafts(); i++)
        show_logits(*verifier_, i, drafts[i].tree, tokens(drafts[i].lane), model_.vocab_size());
    verifier_->commit(drafts, paths);
    for (size_t i = 0; i < drafts.size(); i++) {
        for (int node : paths[i]) lanes_[drafts[i].lane].tokens.push_back(drafts[i].tree.tokens[node]);
    }
}

void check_target(const std::string& path, const std::vector<int>& feature_layers) {
    TargetOptions options{.device = "cpu", .n_ctx = 64, .max_tree_budget = 0, .n_threads = 1, .n_batch = 16};
    const TargetModel model(path, options, true);
    try {
        for (int layer : feature_layers) in_range("a feature layer", layer, 0, model.layers());
        const TargetContext context(model, options, {feature_layers});
        model.detokenize(model.tokenize("Any text,\n 12 \xc3\xa9\xe4\xb8\xad\xf0\x9f\x99\x82", true, true),
                         true);
    } catch (const ModelError&) {
        throw;
    } catch (const std::exception& error) {
        throw ModelError(concat(path, ": ", error.what()));
    }
}

}  // namespace pydflash
