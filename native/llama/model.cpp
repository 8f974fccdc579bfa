#include "llama/model.h"

#include <llama-adapter.h>
#include <llama-model.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "core/checks.h"
#include "core/ggml_log.h"
#include "core/gguf_file.h"
#include "core/test_hooks.h"
#include "core/threads.h"
#include "llama/host_weights.h"
#include "llama/load_params.h"
#include "llama/projector.h"
#include "runtime/backends.h"
#include "runtime/pass.h"

namespace pydflash {
namespace {

bool has_trunk(const llama_model& model) {
    return std::ranges::any_of(model.tensors_by_name,
                               [](const auto& named) { return named.first.starts_with("blk.0."); });
}

// A RoPE scale stretches the length that the model had before any scaling that its file states.
int stretched(const llama_hparams& model, const RopeOptions& rope) {
    const double trained = model.n_ctx_train, scale = rope.rope_freq_scale.value_or(0);
    if (!(scale > 0) || rope.rope_scaling == "none") return std::min<double>(trained, INT32_MAX);
    double original =
        model.n_ctx_orig_yarn < trained ? model.n_ctx_orig_yarn : trained * model.rope_freq_scale_train;
    if (rope.yarn_orig_ctx > 0) original = *rope.yarn_orig_ctx;
    return std::min<double>(std::max(trained, std::round(original / scale)), INT32_MAX);
}

}  // namespace

TargetModel::TargetModel(const std::string& path, const TargetOptions& options, bool dry_run,
                         const std::string& fallback_reason, Role role)
    : path_(path),
      role_(role),
      dry_run_(dry_run),
      n_threads_(thread_count(options.n_threads)),
      fallback_reason_(fallback_reason) {
    const std::optional<TargetOptions> placed =
        fallback_reason_.empty() ? placed_for_our_kernels(path, options) : std::nullopt;
    LoadParams load(placed ? *placed : options);
    on_cpu_ = load.on_cpu();
    static std::once_flag started;
    std::call_once(started, [] { llama_log_set(capture_log, nullptr), llama_backend_init(); });

    llama_model_params& params = load.params;
    params.use_extra_bufts = (!on_cpu_ && !placed) || !kernels_enabled() || !fallback_reason_.empty();
    params.no_alloc = dry_run;
    params.load_mtp = role == kTargetWithMtp || role == kMtp;
    if (dry_run) params.load_mode = LLAMA_LOAD_MODE_NONE;

    take_logged_errors();
    llama_model* model = llama_model_load_from_file(path.c_str(), params);
    if (!model) {
        const std::string reason = take_logged_errors();
        require<OutOfMemory>(reason.find("alloc") == std::string::npos || dry_run, "there is no memory for ",
                             path, ": ", reason);
        throw ModelError(concat(path, ": llama.cpp cannot load it: ", reason));
    }
    model_.reset(model, llama_model_free);
    vocab_ = llama_model_get_vocab(model);
    if (placed) host_weights_ = std::make_shared<HostWeights>(*model, *placed);
    stretched_context_ = stretched(model->hparams, options.rope);
    require<ModelError>(model->tok_embd && llama_model_has_decoder(model) &&
                            !llama_model_has_encoder(model) && !llama_model_is_diffusion(model) &&
                            model->hparams.causal_attn,
                        path, " is not a model that writes text a token at a time");
    // Its graph masks the image tokens in a pass's first row alone, and aborts in a pass without logits.
    require<ModelError>(
        model->arch != LLM_ARCH_CHAMELEON, path,
        ": the architecture chameleon is not supported, since llama.cpp gives the right logits "
        "for only one token of a pass");
    require<ModelError>(llama_vocab_type(vocab_) != LLAMA_VOCAB_TYPE_NONE && vocab_size() > 0, path,
                        " has no tokenizer");
    const bool names_mtp = llama_model_n_layer_nextn(model) > 0;
    require<ModelError>(!is_assistant() || role == kMtp, path,
                        ": this is an assistant; name it with -md or draft=, beside its target");
    require<ModelError>(
        !params.load_mtp || is_assistant() || (names_mtp && model->layers[layers()].nextn.eh_proj), path,
        " has no MTP layer that llama.cpp reads");
    require<ModelError>(role == kMtp || !names_mtp || has_trunk(*model), path,
                        ": this is only an MTP layer; name it with -md or draft=, beside its target");
    for (const auto& [file, scale] : options.lora) {
        in_range("a LoRA adapter's scale", scale, -1e3, 1e3);
        if (dry_run) continue;
        llama_adapter_lora* adapter = llama_adapter_lora_init(model, file.c_str());  // which the model owns
        if (!adapter)
            throw ModelError(
                concat(file, ": llama.cpp cannot apply this LoRA adapter: ", take_logged_errors()));
        require<ModelError>(!llama_adapter_get_alora_n_invocation_tokens(adapter), file,
                            " is an activated LoRA adapter, which is not supported");
        // The importer tells weights from the graph's inputs by this.
        for (const ggml_backend_buffer_ptr& buffer : adapter->bufs)
            ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        adapters_.push_back({file, adapter, scale});
    }
    try {
        executor_ = make_executor(output_device(), n_threads_);
        require<Unsupported>(on_cpu_ == output_device().is_cpu(), "its layers are not all on one device");
        find_layer_ranges();
    } catch (const Unsupported& reason) {
        if (fallback_reason_.empty()) fallback_reason_ = reason.what();  // Else this follows from that.
    }
    if (!options.mmproj.empty()) projector_ = std::make_shared<Projector>(*this, options);
}

void TargetModel::find_layer_ranges() {
    const int simulated = drafts() ? 0 : test_hooks().simulated_gpus;
    std::vector<LayerRange> ranges = {{0, layers(), &output_device(), executor_}};
    for (int layer = layers() - 1; layer >= 0 && !drafts(); layer--) {
        const Device* device = &device_of(model_->dev_layer(layer));
        require<Unsupported>(device->is_cpu() == on_cpu_, "some of its layers are on the CPU");
        const bool simulated_border =
            layer + 1 < layers() && layer * simulated / layers() != (layer + 1) * simulated / layers();
        if (device->name == ranges.back().device->name && !simulated_border) continue;
        require<Unsupported>(layer + 1 < layers(), "its output is on a GPU that has none of its layers");
        ranges.back().first = layer + 1;
        ranges.push_back({0, layer + 1, device, make_executor(*device, n_threads_)});
    }
    ranges_.assign(ranges.rbegin(), ranges.rend());
}

TargetModel::TargetModel(const TargetModel& whole, Role role)
    : path_(whole.path_),
      role_(role),
      on_cpu_(whole.on_cpu_),
      dry_run_(whole.dry_run_),
      n_threads_(whole.n_threads_),
      fallback_reason_(whole.fallback_reason_),
      executor_(whole.executor_),
      ranges_{{0, whole.layers(), &whole.output_device(), executor_}},
      model_(whole.model_),
      vocab_(whole.vocab_),
      host_weights_(whole.host_weights_) {}

int TargetModel::vocab_size() const {
    return llama_vocab_n_tokens(vocab_);
}

bool TargetModel::is_assistant() const {
    return model_->arch == LLM_ARCH_GEMMA4_ASSISTANT;
}

int TargetModel::hidden_size() const {
    return is_assistant() ? llama_model_n_embd_out(get()) : llama_model_n_embd(get());
}

int TargetModel::layers() const {
    return model_->hparams.n_layer();
}

bool TargetModel::has_experts() const {
    return model_->hparams.n_expert > 0;
}

size_t TargetModel::weight_bytes() const {
    return llama_model_size(get());
}

int TargetModel::trained_context() const {
    return llama_model_n_ctx_train(get());
}

int TargetModel::longest_context() const {
    return model_->pos_embd ? model_->pos_embd->ne[1] : INT32_MAX;
}

int TargetModel::window() const {
    return llama_model_n_swa(get());
}

bool TargetModel::holds(const LayerRange& range, const ggml_tensor* tensor) const {
    if (!tensor->buffer || (host_weights_ && host_weights_->has(tensor))) return false;
    // A simulated GPU has only its own layers' weights.
    if (int layer; on_cpu_ && ranges_.size() > 1 && std::sscanf(tensor->name, "blk.%d.", &layer) == 1)
        return range.first <= layer && layer < range.end;
    if (on_cpu_) return ggml_backend_buffer_is_host(tensor->buffer);
    return ggml_backend_buffer_get_type(tensor->buffer) == ggml_backend_dev_buffer_type(range.device->ggml);
}

std::string TargetModel::describe_placement() const {
    std::string text;
    for (const LayerRange& range : ranges_) text += concat(" ", range.end, " ", range.device->description);
    return host_weights_ ? concat(text, " ", host_weights_->dense_names()) : text;
}

bool TargetModel::wholly_on_gpus() const {
    return !on_cpu_ && !model_->has_tensor_overrides() && static_cast<int>(model_->n_gpu_layers()) > layers();
}

// They spin between rounds. Where layers run on the CPU, they are the threads that do so anyway.
int TargetModel::slot_threads() const {
    return wholly_on_gpus() ? std::min(n_threads_, 8) : n_threads_;
}

bool TargetModel::all_float32() const {
    return std::ranges::all_of(model_->tensors_by_name,
                               [](const auto& named) { return named.second->type == GGML_TYPE_F32; });
}

bool TargetModel::recurrent() const {
    return !is_mtp() && (llama_model_is_recurrent(get()) || llama_model_is_hybrid(get()));
}

bool TargetModel::rolls_back() const {
    return !recurrent() || llm_arch_supports_rs_rollback(model_->arch);
}

bool TargetModel::ends_generation(int32_t token) const {
    return llama_vocab_is_eog(vocab_, token);
}

// A model on the CPU must not start the GPUs.
const Device& TargetModel::device_of(ggml_backend_dev_t ggml) const {
    return on_cpu_ ? find_device("cpu") : pydflash::device_of(ggml);
}

const Device& TargetModel::output_device() const {
    return device_of(model_->dev_output());
}

Array TargetModel::embedding() const {
    const ggml_tensor* table = model_->tok_embd;
    require<ModelError>(ggml_backend_buffer_is_host(table->buffer),
                        "the target's token embeddings are not on the host");
    Array array(table->data, table->type, {table->ne[1], table->ne[0]});
    array.owner = model_;
    return array;
}

Array TargetModel::lm_head() const {
    ggml_tensor* head = model_->output ? model_->output : model_->tok_embd;  // BitNet has no other
    const Device& device = output_device();
    const bool plain = device.is_cpu() ? ggml_backend_buffer_is_host(head->buffer)
                                       : ggml_backend_buffer_get_type(head->buffer) ==
                                             ggml_backend_dev_buffer_type(device.ggml);
    if (!plain) return map_lm_head(path_).weights;  // repacked for the CPU, or split among GPUs
    Array array(head->data, head->type, {head->ne[1], head->ne[0]}, device.cuda);
    array.owner = model_;
    array.tensor = head;
    return array;
}

// No key states it. Gemma scales its embeddings, and the drafters for Gemma are trained on the scaled rows.
float TargetModel::embedding_scale() const {
    return model_->arch_name().starts_with("gemma") ? std::sqrt(static_cast<float>(hidden_size())) : 1;
}

float TargetModel::lm_head_scale() const {
    float scale = 1;
    if (const ggml_tensor* tensor = model_->output_s) {
        require<ModelError>(tensor->type == GGML_TYPE_F32 && ggml_nelements(tensor) == 1,
                            "lm_head's scale is not one float32");
        ggml_backend_tensor_get(tensor, &scale, 0, sizeof(scale));
    }
    return scale;
}

}  // namespace pydflash
