#include "target/context.h"

#include <llama-batch.h>
#include <llama-context.h>

#include "core/backends.h"
#include "core/checks.h"
#include "core/threads.h"
#include "pydflash/models.h"

namespace pydflash {
namespace {

constexpr int kMaxContext = 1 << 24;

// A chat's next prompt may differ in the last tokens of this one, so the checkpoint lies a little before
// them.
constexpr int kCheckpointMargin = 8;

ggml_type cache_type(const char* name, std::optional<ggml_type> asked, bool exact) {
    const ggml_type type = asked.value_or(exact ? GGML_TYPE_F32 : GGML_TYPE_F16);
    constexpr ggml_type kAllowed[] = {GGML_TYPE_F32,  GGML_TYPE_F16,  GGML_TYPE_BF16,
                                      GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1,
                                      GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_IQ4_NL};
    require(std::ranges::count(kAllowed, type), name, " cannot be ", type_name(type));
    return type;
}

}  // namespace

struct TargetContext::Batch {
    std::vector<llama_batch_ext::token> rows;
    int32_t sequences = 0;

    void add(int32_t token, int position, const std::vector<int32_t>& ids, bool output) {
        rows.push_back(
            {.id = token, .output = output, .seq_ids = {ids.begin(), ids.end()}, .pos = {position}});
        sequences = std::max(sequences, std::ranges::max(ids) + 1);
    }
};

TargetContext::TargetContext(const TargetModel& model, const TargetOptions& options, const Features& features)
    : model_(model),
      features_(features),
      wants_final_hidden_(std::ranges::count(features.layers, model.layers())),
      n_ctx_(in_range("n_ctx", options.n_ctx ? options.n_ctx : model.trained_context(), 2, kMaxContext)),
      lanes_(in_range("n_parallel", options.n_parallel, 1, kMaxLanes)) {
    n_ctx_ = std::min(n_ctx_, model.longest_context());
    const int lanes = options.n_parallel;
    const int width = 1 + std::max(features.max_depth,
                                   in_range("max_tree_budget", options.max_tree_budget, 0, kMaxTreeBudget));
    const int64_t cells = int64_t{n_ctx_ + width} * lanes;
    require(cells <= kMaxContext * 2, "n_ctx times n_parallel must be below ", 2 * kMaxContext);
    const bool exact = model.on_cpu() && model.all_float32();

    llama_context_params params = llama_context_default_params();
    params.n_ctx = cells;
    params.n_batch = std::min<int64_t>(in_range("n_batch", options.n_batch, 1, 1 << 20), cells);
    require(options.n_batch >= lanes, "n_batch (", options.n_batch, ") must be at least n_parallel (", lanes,
            ")");
    params.n_ubatch = std::min<int>(in_range("n_ubatch", options.n_ubatch, 1, 1 << 20), params.n_batch);
    params.n_seq_max = lanes;
    params.kv_unified = true;
    params.swa_full = true;  // llama.cpp never evicts a cell that has several ids

    // Recurrent layers roll back only their last micro-batch. A sliding window would drop keys for one
    // micro-batch's drafts that are needed again when those are rejected.
    max_rows_ = std::min<int>(
        model.recurrent() || llama_model_n_swa(model.get()) > 0 ? params.n_ubatch : params.n_batch,
        lanes * width);
    max_depth_ =
        model.recurrent() ? std::clamp<int>(params.n_ubatch - 2, 0, features.max_depth) : max_rows_ - 1;
    if (!model.rolls_back()) max_depth_ = 0;
    params.n_rs_seq = model.recurrent() ? max_depth_ : 0;
    params.n_outputs_max =
        std::min<int>(params.n_batch, std::max({max_rows_, lanes, wants_final_hidden_ ? 128 : 1}));
    max_outputs_ = params.n_outputs_max;

    params.n_threads = params.n_threads_batch = thread_count(options.n_threads);
    params.type_k = cache_type("cache_type_k", options.cache_type_k, exact);
    params.type_v = cache_type("cache_type_v", options.cache_type_v, exact);
    params.flash_attn_type = options.flash_attn ? (*options.flash_attn ? LLAMA_FLASH_ATTN_TYPE_ENABLED
                                                                       : LLAMA_FLASH_ATTN_TYPE_DISABLED)
                             : exact && !ggml_is_quantized(params.type_v) ? LLAMA_FLASH_ATTN_TYPE_DISABLED
                                                                          : LLAMA_FLASH_ATTN_TYPE_AUTO;
    params.pooling_type = LLAMA_POOLING_TYPE_NONE;

    take_logged_errors();
    llama_context* context = llama_init_from_model(model.get(), params);
    if (!context) {
        const std::string reason = take_logged_errors();
        require<OutOfMemory>(reason.find("alloc") == std::string::npos, "there is no memory for n_ctx ",
                             n_ctx_, " x n_parallel ", lanes, ": ", reason);
        throw std::invalid_argument(
            concat("llama.cpp cannot run ", model.path(), " with these options: ", reason));
    }
    context_.reset(context, llama_free);
    require<ModelError>(llama_get_memory(context), model.path(),
                        " is not a model that writes text a token at a time");
    branches_.emplace(llama_get_memory(context), lanes);
    enable_features();
}

TargetContext::~TargetContext() = default;

void TargetContext::enable_features() {
    const llm_graph_result& graph = *context_->get_gf_res_reserve();
    for (int layer : features_.layers) {
        const ggml_tensor* source = layer == model_.layers() ? graph.get_embd() : graph.get_layer_inp(layer);
        char architecture[64] = "";
        llama_model_meta_val_str(model_.get(), "general.architecture", architecture, sizeof(architecture));
        require<ModelError>(source && source->ne[0] == model_.hidden_size(),
                            "llama.cpp gives no features for the architecture ", architecture, " of ",
                            model_.path(), ", so it cannot have this drafter");
    }
    for (int layer : features_.layers) {
        if (layer < model_.layers()) llama_set_embeddings_layer_inp(context_.get(), layer, true);
    }
    row_.resize(features_.layers.size() * model_.hidden_size());
}

int TargetContext::prompt_piece(bool others_wait) const {
    if (!others_wait) return llama_n_batch(context_.get());
    return std::min<int>(llama_n_ubatch(context_.get()), model_.on_cpu() ? 128 : INT32_MAX);
}

bool TargetContext::rewinds_freely(int lane, int kept) const {
    if (kept == 0 || kept == std::ssize(lanes_[lane].tokens)) return true;
    if (model_.recurrent()) return false;
    return llama_memory_seq_pos_min(llama_get_memory(context_.get()), lane) <=
           std::max(0, kept - llama_model_n_swa(model_.get()));
}

int TargetContext::reusable(int lane, int wanted) const {
    if (rewinds_freely(lane, wanted)) return wanted;
    return lanes_[lane].checkpoint_length <= wanted ? lanes_[lane].checkpoint_length : 0;
}

void TargetContext::rewind(int index, int kept) {
    Lane& lane = lanes_[index];
    llama_memory_t memory = llama_get_memory(context_.get());
    const bool restore = !rewinds_freely(index, kept), whole = kept > 0 && kept == std::ssize(lane.tokens);
    if (restore || kept == 0) branches_->release(index);
    bool done = !restore ||
                llama_state_seq_set_data_ext(context_.get(), lane.checkpoint.data(), lane.checkpoint.size(),
                                             index, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    done = done && (whole || llama_memory_seq_rm(memory, index, kept, -1));
    branches_->refresh(index);
    lane.tokens.resize(kept);
    if (lane.checkpoint_length > kept) lane.checkpoint_length = 0;
    if (!done) throw std::runtime_error("llama.cpp could not rewind its cache: " + take_logged_errors());
}

void TargetContext::decode(Batch& batch, bool with_final_hidden) {
    if (with_final_hidden != has_final_hidden_)
        llama_set_embeddings(context_.get(), has_final_hidden_ = with_final_hidden);
    take_logged_errors();
    // The batch states its own count of sequences. As the context's, the leaf ids would each reserve memory.
    const llama_batch_ext usual(context_.get());
    llama_batch_ext own(usual.n_tokens_max, usual.n_embd_inp, usual.n_embd_inp_enc,
                        std::max(batch.sequences, usual.n_seq_max), usual.mem, usual.n_vocab,
                        usual.n_pos_per_embd);
    own.tokens = std::move(batch.rows);
    const int status = llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, &own);
    llama_synchronize(context_.get());
    if (status != 0)
        throw std::runtime_error(
            concat("llama.cpp failed to decode (status ", status, "): ", take_logged_errors()));
}

int TargetContext::read_prompt(int index, std::span<const int32_t> prompt, int limit) {
    Lane& lane = lanes_[index];
    const int begin = lane.tokens.size(), length = prompt.size();
    const bool partial = model_.recurrent() || llama_model_n_swa(model_.get()) > 0;
    const int checkpoint = partial ? length - kCheckpointMargin : 0;
    int end = std::min(begin < checkpoint ? checkpoint : length - 1, begin + limit);

    // The final hidden state comes only with logits, which are dear.
    const bool all_outputs = wants_final_hidden_ && !features_.newest_only;
    if (all_outputs) end = std::min(end, begin + max_outputs_);

    Batch batch;
    const std::vector<int32_t> ids = {index};
    for (int i = begin; i < end; i++) batch.add(prompt[i], i, ids, all_outputs);
    decode(batch, all_outputs);
    lane.tokens.insert(lane.tokens.end(), prompt.begin() + begin, prompt.begin() + end);

    if (end == checkpoint) {
        constexpr auto kFlags = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
        lane.checkpoint.resize(llama_state_seq_get_size_ext(context_.get(), index, kFlags));
        const bool saved = llama_state_seq_get_data_ext(context_.get(), lane.checkpoint.data(),
                                                        lane.checkpoint.size(), index, kFlags);
        lane.checkpoint_length = saved ? end : 0;
    }
    return end - begin;
}

void TargetContext::verify(std::vector<Draft> drafts) {
    drafts_ = std::move(drafts);
    ids_.clear();
    for (const Draft& draft : drafts_) {
        ids_.push_back(draft.leaves ? branches_->label(draft.lane, draft.tree, draft.leaves)
                                    : std::vector<std::vector<int32_t>>(draft.tree.size(), {draft.lane}));
    }
    Batch batch;
    for (size_t i = 0; i < drafts_.size(); i++) {
        const Tree& tree = drafts_[i].tree;
        const int position = lanes_[drafts_[i].lane].tokens.size();
        for (int node = 0; node < tree.size(); node++)
            batch.add(tree.tokens[node], position + tree.depths[node], ids_[i][node], true);
    }
    decode(batch, wants_final_hidden_);
}

void TargetContext::commit(const std::vector<std::vector<int>>& paths) {
    for (size_t i = 0; i < drafts_.size(); i++) {
        const Draft& draft = drafts_[i];
        std::vector<int32_t>& tokens = lanes_[draft.lane].tokens;
        if (draft.leaves) branches_->keep(draft.lane, tokens.size(), draft.tree, ids_[i], paths[i]);
        for (int node : paths[i]) tokens.push_back(draft.tree.tokens[node]);
        if (draft.leaves || std::ssize(paths[i]) == draft.tree.size()) continue;
        require<std::runtime_error>(
            llama_memory_seq_rm(llama_get_memory(context_.get()), draft.lane, tokens.size(), -1),
            "llama.cpp could not take rejected tokens out of its cache");
    }
    branches_->sweep();
}

const float* TargetContext::logits(int row) const {
    return llama_get_logits_ith(context_.get(), row);
}

bool TargetContext::has_features() const {
    return !features_.layers.empty() && has_final_hidden_ == wants_final_hidden_;
}

std::span<const float> TargetContext::features(int row) {
    const size_t width = model_.hidden_size();
    float* to = row_.data();
    for (int layer : features_.layers) {
        // The context has been waited for, which llama.cpp's C functions would do again for each row.
        const float* from = layer == model_.layers()
                                ? context_->get_embeddings_ith(row)
                                : context_->get_embeddings_layer_inp(layer) + row * width;
        to = std::copy_n(from, width, to);
    }
    return row_;
}

size_t TargetContext::cache_bytes() const {
    size_t total = 0;
    for (const auto& [buffer_type, bytes] : context_->memory_breakdown()) total += bytes.context;
    return total;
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
