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

void show_logits(Verifier& verifier, int draft, const Tree& tree, std::span<const int32_t> before,
                 int vocab) {
    for (int node = 0; node < tree.size(); node++) {
        std::vector<int32_t> text(before.begin(), before.end());
        text.resize(before.size() + tree.depths[node] + 1);
        for (int on = node; on >= 0; on = tree.parents[on])
            text[before.size() + tree.depths[on]] = tree.tokens[on];
        const float* logits = verifier.logits(draft, node).all();
        test_hooks().on_logits(std::move(text), {logits, logits + vocab});
    }
}

}  // namespace

TargetContext::TargetContext(const TargetModel& model, const TargetOptions& options, const Features& features)
    : model_(model), stock_reason_(model.stock_reason()) {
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
        verifier_ = std::make_unique<StockVerifier>(model, *context_, options.n_parallel,
                                                    !model.on_cpu() || test_hooks().fixed_shapes);
    }
    lanes_.resize(options.n_parallel);
}

size_t TargetContext::cache_bytes() const {
    size_t total = 0;
    for (const auto& [buffer_type, bytes] : context_->get()->memory_breakdown()) total += bytes.context;
    return total;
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
    if (rewinds_freely(lane, wanted)) return wanted;
    return lanes_[lane].checkpoint_length <= wanted ? lanes_[lane].checkpoint_length : 0;
}

void TargetContext::rewind(int index, int kept) {
    Lane& lane = lanes_[index];
    const bool restore = !rewinds_freely(index, kept), whole = kept > 0 && kept == std::ssize(lane.tokens);
    verifier_->before_cache_use(index, /*replaced=*/restore || kept == 0);
    bool done = !restore ||
                llama_state_seq_set_data_ext(context_->get(), lane.checkpoint.data(), lane.checkpoint.size(),
                                             index, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    done = done && (whole || llama_memory_seq_rm(context_->memory(), index, kept, -1));
    verifier_->after_cache_use(index, /*emptied=*/done && kept == 0);
    lane.tokens.resize(kept);
    if (lane.checkpoint_length > kept) lane.checkpoint_length = 0;
    if (!done) throw std::runtime_error("llama.cpp could not rewind its cache: " + take_logged_errors());
}

int TargetContext::prefill(int index, std::span<const int32_t> prompt, int budget,
                           const Verifier::Observe& observe) {
    Lane& lane = lanes_[index];
    const int begin = lane.tokens.size(), length = prompt.size();
    const int checkpoint = model_.recurrent() || model_.window() ? length - kCheckpointMargin : 0;
    const int stop = begin < checkpoint ? checkpoint : length - 1;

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

void TargetContext::save_checkpoint(int index) {
    constexpr auto kFlags = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
    Lane& lane = lanes_[index];
    verifier_->before_cache_use(index, /*replaced=*/false);
    lane.checkpoint.resize(llama_state_seq_get_size_ext(context_->get(), index, kFlags));
    const bool saved = llama_state_seq_get_data_ext(context_->get(), lane.checkpoint.data(),
                                                    lane.checkpoint.size(), index, kFlags);
    lane.checkpoint_length = saved ? lane.tokens.size() : 0;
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
