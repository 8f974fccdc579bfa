#include "llama/llama_context.h"

#include <llama-batch.h>
#include <llama-context.h>
#include <llama-model.h>

#include <algorithm>
#include <numeric>

#include "core/checks.h"
#include "core/ggml_log.h"
#include "kernels/program.h"
#include "llama/projector.h"
#include "llama/token_graph.h"
#include "runtime/backends.h"

namespace pydflash {
namespace {

constexpr int kMaxContext = 1 << 24;
constexpr int kMaxRolledBack = 16;  // tokens, each of which costs a copy of the recurrent state

// Each row of a round's pass takes memory from the context. So the rare round in which all slots have wide
// trees has several passes.
constexpr int kRoundRowsPerSlot = 32, kLeastRoundRows = 128;

ggml_type cache_type(const char* name, std::optional<ggml_type> asked, bool float32) {
    const ggml_type type = asked.value_or(float32 ? GGML_TYPE_F32 : GGML_TYPE_F16);
    constexpr ggml_type kAllowed[] = {GGML_TYPE_F32,  GGML_TYPE_F16,  GGML_TYPE_BF16,
                                      GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1,
                                      GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_IQ4_NL};
    require(std::ranges::count(kAllowed, type), name, " cannot be ", type_name(type));
    return type;
}

// Most models ignore the sections of M-RoPE. ggml aborts on the others if there are none.
bool lacks_rope_sections(ggml_cgraph* graph) {
    return std::ranges::any_of(std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph)),
                               [](const ggml_tensor* node) {
                                   const int32_t mode = node->op_params[2], *sections = node->op_params + 11;
                                   return node->op == GGML_OP_ROPE && mode & GGML_ROPE_TYPE_MROPE &&
                                          !sections[0] && !sections[1] && !sections[2];
                               });
}

// These have several residual streams, whose mean is in their graph only once it has been asked for.
bool gives_layer_inputs_on_demand(llm_arch arch) {
    return arch == LLM_ARCH_QWEN4EXP || arch == LLM_ARCH_DEEPSEEK4 || arch == LLM_ARCH_DEEPSEEK41;
}

void set_rope(llama_context_params& params, const RopeOptions& rope) {
    if (const auto& kind = rope.rope_scaling) {
        require(kind == "none" || kind == "linear" || kind == "yarn",
                "rope_scaling must be none, linear or yarn, not '", *kind, "'");
        params.rope_scaling_type = kind == "none"     ? LLAMA_ROPE_SCALING_TYPE_NONE
                                   : kind == "linear" ? LLAMA_ROPE_SCALING_TYPE_LINEAR
                                                      : LLAMA_ROPE_SCALING_TYPE_YARN;
    }
    // llama.cpp's own default, 0 or -1, also stands for the model's value.
    const auto set = [](const char* name, auto& to, const auto& given, double low, double high) {
        if (given && *given != static_cast<double>(to)) to = in_range(name, *given, low, high);
    };
    set("rope_freq_base", params.rope_freq_base, rope.rope_freq_base, 1.001, 1e20);
    set("rope_freq_scale", params.rope_freq_scale, rope.rope_freq_scale, 1e-6, 1e3);
    set("yarn_ext_factor", params.yarn_ext_factor, rope.yarn_ext_factor, 0, 1);
    set("yarn_attn_factor", params.yarn_attn_factor, rope.yarn_attn_factor, 1e-3, 1e3);
    set("yarn_beta_fast", params.yarn_beta_fast, rope.yarn_beta_fast, 1e-3, 1e6);
    set("yarn_beta_slow", params.yarn_beta_slow, rope.yarn_beta_slow, 1e-3, 1e6);
    set("yarn_orig_ctx", params.yarn_orig_ctx, rope.yarn_orig_ctx, 1, kMaxContext);
}

}  // namespace

LlamaContext::LlamaContext(const TargetModel& model, const TargetOptions& options, const Features& features,
                           Layout layout, const LlamaContext* target)
    : model_(model),
      features_(features),
      wants_final_hidden_(std::ranges::count(features.layers, model.layers())),
      wants_mtp_state_(std::ranges::count(features.layers, Features::kMtpState)) {
    const int slots = in_range("n_parallel", options.n_parallel, 1, kMaxSlots);
    const int width = 1 + std::max(features.max_depth,
                                   in_range("max_tree_budget", options.max_tree_budget, 0, kMaxTreeBudget));
    size_cache(options, layout, width);
    if (target) {
        params.n_ctx = target->params.n_ctx;
        params.kv_unified = target->params.kv_unified;
    }
    bidirectional_rows =
        options.mmproj.empty() ? 0 : std::min(model.projector()->bidirectional_rows(), n_ctx);
    params.n_batch = std::min<int64_t>(options.n_batch, std::max<int>(params.n_ctx, slots));
    require(options.n_batch >= slots, "n_batch (", options.n_batch, ") must be at least n_parallel (", slots,
            ")");
    params.n_ubatch = std::min<int>(in_range("n_ubatch", options.n_ubatch, 1, 1 << 20), params.n_batch);
    params.n_batch = std::max<int>(params.n_batch, bidirectional_rows);
    params.n_ubatch = std::max<int>(params.n_ubatch, bidirectional_rows);
    params.n_seq_max = slots;
    images.resize(slots);
    params.swa_full = model.is_mtp();  // which goes back to any token
    if (model.is_mtp()) params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;

    // A sliding window has room for one micro-batch more. llama.cpp rolls recurrent layers back only within
    // one.
    const bool rolled_back = layout == kFallback && model.recurrent();
    max_rows = std::min<int>(rolled_back || model.window() ? params.n_ubatch : params.n_batch, slots * width);
    if (layout == kFused) max_rows = std::min(max_rows, kMaxPassRows);
    if (layout == kFused && !model.drafts())
        max_rows = std::min(max_rows, std::max({width, kLeastRoundRows, slots * kRoundRowsPerSlot}));
    max_depth = max_rows - 1;
    if (rolled_back && model.rolls_back()) {
        const int asked =
            std::min(features.max_depth, std::max(1, options.max_draft.value_or(kMaxRolledBack)));
        params.n_rs_seq = max_depth = std::clamp<int>(params.n_ubatch - 2, 0, asked);
    }
    max_outputs_ = params.n_outputs_max = std::min<int>(
        params.n_batch,
        std::max({max_rows, slots, wants_final_hidden_ ? std::max(128, bidirectional_rows) : 1}));

    // An F32 target on the CPU keeps float32 throughout, which ggml's flash attention would not.
    const bool float32 = model.on_cpu() && model.all_float32();
    params.n_threads = params.n_threads_batch = model.n_threads();
    params.type_k = cache_type("cache_type_k", options.cache_type_k, float32);
    params.type_v = cache_type("cache_type_v", options.cache_type_v, float32);
    // Without flash attention, llama.cpp would give this model dense attention in place of its sparse one.
    const bool needs_flash_attn = model.get()->arch == LLM_ARCH_MINIMAX_M3;
    if (layout == kFallback && float32 && !needs_flash_attn && !ggml_is_quantized(params.type_v))
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (layout == kFused)
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;  // even where ggml has no kernel
    if (options.flash_attn)
        params.flash_attn_type =
            *options.flash_attn ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.ctx_other = target ? target->get() : nullptr;
    params.pooling_type = LLAMA_POOLING_TYPE_NONE;
    params.offload_kqv = options.kv_offload;
    set_rope(params, options.rope);

    llama_context_params own = params;
    if (layout == kFused) {
        own.n_ctx = own.n_batch = own.n_ubatch = own.n_seq_max = own.n_outputs_max = 1;
        own.kv_unified = false;  // or attention would get a further input, which lists a sequence's cells
    }
    take_logged_errors();
    llama_context* context = llama_init_from_model(model.get(), own);
    if (!context) {
        const std::string reason = take_logged_errors();
        require<OutOfMemory>(reason.find("alloc") == std::string::npos, "there is no memory for n_ctx ",
                             n_ctx_pool, " and n_parallel ", slots, ": ", reason);
        throw std::invalid_argument(
            concat("llama.cpp cannot run ", model.path(), " with these options: ", reason));
    }
    context_.reset(context, llama_free);
    require<ModelError>(context->get_memory() && context->get_gf_res_reserve()->get_logits(), model.path(),
                        " is not a model that writes text a token at a time");
    require<ModelError>(!lacks_rope_sections(context->get_gf_res_reserve()->get_gf()), model.path(), ": ",
                        model.get()->arch_name(), ".rope.dimension_sections is all zeros");
    enable_features();
    // Once its cache is made, llama.cpp reads this only to choose LongRoPE's factors. The cells that we add
    // for drafts and for other slots must not change those.
    const_cast<llama_cparams&>(context->get_cparams()).n_ctx_seq = GGML_PAD(n_ctx, 256);
    settings_ = std::make_shared<llama_cparams>(context->get_cparams());
    if (layout == kFused && !target) {
        make_cache();
    } else {
        memory_ = {context_, context->get_memory()};
    }

    std::vector<llama_adapter_lora*> adapters;
    std::vector<float> scales;
    for (const TargetModel::Adapter& adapter : model.adapters()) {
        adapters.push_back(adapter.weights);
        scales.push_back(adapter.scale);
    }
    if (!adapters.empty()) llama_set_adapters_lora(context, adapters.data(), adapters.size(), scales.data());
}

// Sets the lengths, and llama.cpp's count of cells. `width` is that of the widest draft.
void LlamaContext::size_cache(const TargetOptions& options, Layout layout, int width) {
    const int slots = options.n_parallel;
    const int per_slot = in_range("n_ctx_per_slot", options.n_ctx_per_slot, 0, kMaxContext);
    const int64_t own_pool = per_slot ? int64_t{per_slot} * slots : model_.trained_context();
    const int pool = in_range("n_ctx", options.n_ctx ? options.n_ctx : own_pool, 2, kMaxContext);
    // A pool that is longer than the model's own context is meant for several requests, unless it has more
    // than that for each slot.
    const int usual_limit = pool / slots > model_.stretched_context() ? pool : model_.stretched_context();
    n_ctx = std::min({pool, std::max(2, per_slot ? per_slot : usual_limit), model_.longest_context()});

    // In llama.cpp's own pass, sparse attention of these two needs a stream of cells for each slot. A drafter
    // has those too, since nothing could make room in its pool for a copy of a slot.
    const llm_arch arch = model_.get()->arch;
    const bool needs_streams =
        layout == kFallback && (model_.drafts() || arch == LLM_ARCH_MINIMAX_M3 || arch == LLM_ARCH_DEEPSEEK4);
    // llama.cpp aborts when it reserves the graphs of these two for several streams.
    const bool refuses_streams = arch == LLM_ARCH_KIMI_LINEAR || arch == LLM_ARCH_MINIMAX_01;
    const int64_t all_slots = int64_t{n_ctx} * slots;
    n_ctx_pool = in_range("n_ctx times n_parallel",
                          needs_streams ? all_slots : std::min<int64_t>(pool, all_slots), 2, 2 * kMaxContext);
    params.kv_unified = layout == kFused || refuses_streams || n_ctx_pool < all_slots;

    // A drafter's trees stay uncommitted through several passes.
    const int pass_rows = std::min(in_range("n_batch", options.n_batch, 1, 1 << 20),
                                   layout == kFused ? kMaxPassRows : INT32_MAX);
    headroom = model_.drafts() ? slots * width : std::min(slots * width, std::max(pass_rows, width));
    params.n_ctx =
        params.kv_unified ? GGML_PAD(n_ctx_pool + headroom, 256) : GGML_PAD(n_ctx + width, 256) * slots;
}

void LlamaContext::make_cache() {
    settings_->n_seq_max = params.n_seq_max;
    settings_->n_batch = params.n_batch;
    settings_->n_ubatch = params.n_ubatch;
    settings_->n_ctx = params.n_ctx;

    // llama.cpp gives sliding layers a window for each slot and one micro-batch, or else the whole pool.
    llama_cparams sizes = *settings_;
    sizes.kv_unified = true;
    sizes.n_ctx_seq = params.n_ctx;
    const int window = model_.window(), quota = GGML_PAD(window + params.n_ubatch, 256);
    const bool slides = window && !params.swa_full && quota < n_ctx;
    if (slides) window_quota = quota;
    sizes.n_ubatch = slides ? (quota - window) * params.n_seq_max : params.n_ctx;
    const llama_memory_params layout{.type_k = params.type_k,
                                     .type_v = params.type_v,
                                     .swa_full = params.swa_full,
                                     .ctx_type = params.ctx_type,
                                     .no_alloc = model_.dry_run()};
    try {
        memory_.reset(model_.get()->create_memory(layout, sizes));
    } catch (const std::exception& error) {
        throw OutOfMemory(concat("there is no memory for n_ctx ", n_ctx_pool, " and n_parallel ",
                                 params.n_seq_max, ": ", error.what(), "; ", take_logged_errors()));
    }
}

void LlamaContext::enable_features() {
    const std::vector<int>& layers = features_.layers;
    const llm_graph_result& graph = *context_->get_gf_res_reserve();
    for (int layer : layers) {
        if (layer >= 0 && layer < model_.layers() && gives_layer_inputs_on_demand(model_.get()->arch))
            continue;
        const ggml_tensor* source = feature_tensor(graph, layer, model_.layers());
        char architecture[64] = "";
        llama_model_meta_val_str(model_.get(), "general.architecture", architecture, sizeof(architecture));
        require<ModelError>(source && source->ne[0] == model_.hidden_size(),
                            "llama.cpp gives no features for the architecture ", architecture, " of ",
                            model_.path(), ", so it cannot have this drafter");
    }
    if (wants_mtp_state_) return llama_set_embeddings_nextn(get(), true, /*masked=*/false);
    for (int layer : layers) {
        if (layer < model_.layers()) llama_set_embeddings_layer_inp(get(), layer, true);
    }
}

void LlamaContext::decode(std::span<const Row> rows, bool with_logits) {
    if (has_final_hidden_ != (with_logits && wants_final_hidden_))
        llama_set_embeddings(get(), has_final_hidden_ = !has_final_hidden_);

    llama_batch_ext batch(get());
    for (const Row& row : rows) {
        batch.tokens.push_back({.id = row.embedding ? LLAMA_TOKEN_NULL : row.token,
                                .output = with_logits,
                                .seq_ids = {row.slot},
                                .pos = images[row.slot].rope(row.position)});
        if (row.embedding)
            batch.set_token_embd(batch.tokens.size() - 1, {row.embedding, 1, batch.n_embd_inp});
        if (!model_.is_mtp()) continue;
        const float* state = features_.mtp_input(row.slot, row.position, row.node).state;
        batch.set_token_state(batch.tokens.size() - 1, {state, 1, batch.n_embd_state});
    }
    take_logged_errors();
    if (bidirectional_rows) llama_set_causal_attn(get(), !rows.front().embedding);
    const int status = llama_process(get(), LLAMA_PROCESS_TYPE_DECODE, &batch);
    llama_synchronize(get());
    if (status != 0)
        throw std::runtime_error(
            concat("llama.cpp failed to decode (status ", status, "): ", take_logged_errors()));
}

// The final hidden state comes only with logits, which are dear. A drafter that wants only the newest one
// gets it from the first round. A batch holds either text or rows of one tile.
//
// With a sliding window it is one micro-batch. While llama.cpp looks for the cells of a later one, it can
// drop keys that an earlier one has yet to see.
void LlamaContext::prefill(const PromptChunk& chunk, const Verifier::Observe& observe) {
    const auto& [slot, length, tokens, embeddings] = chunk;
    const bool with_logits = wants_final_hidden_ && !features_.newest_only;
    const int count = tokens.size();
    const int most =
        std::min<int>(with_logits ? max_outputs_ : count, model_.window() ? params.n_ubatch : count);
    for (int next = 0; next < count;) {
        std::vector<Row> rows;
        const ImageTile* tile = images[slot].tile_at(length + next);
        for (; next < count && std::ssize(rows) < most && images[slot].tile_at(length + next) == tile; next++)
            rows.push_back({tokens[next], length + next, slot, -1, tile ? embeddings.at(next) : nullptr});
        decode(rows, with_logits);
        std::vector<int> all(rows.size());
        std::iota(all.begin(), all.end(), 0);
        if (!features_.layers.empty() && !features_.newest_only) observe(slot, features(all));
    }
}

const float* LlamaContext::logits(int row) const {
    return llama_get_logits_ith(get(), row);
}

FeatureRows LlamaContext::features(std::span<const int> rows) {
    const size_t width = model_.hidden_size();
    gathered_.resize(rows.size() * features_.layers.size() * width);
    FeatureRows result{gathered_.data()};
    float* to = gathered_.data();
    for (int row : rows) {
        result.rows.push_back(result.rows.size());
        for (int layer : features_.layers) {
            // The context has been waited for, which llama.cpp's C functions would do again for each row.
            const float* from = wants_mtp_state_ ? context_->get_embeddings_nextn_ith(row)
                                : layer == model_.layers()
                                    ? context_->get_embeddings_ith(row)
                                    : context_->get_embeddings_layer_inp(layer) + row * width;
            to = std::copy_n(from, width, to);
        }
    }
    return result;
}

}  // namespace pydflash
