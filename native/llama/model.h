// The target's weights and tokenizer, as llama.cpp loads them.
#pragma once

#include <mutex>

#include "kernels/executor.h"
#include "pydflash/generator.h"

struct llama_adapter_lora;
struct llama_model;
struct llama_vocab;

namespace pydflash {

class HostWeights;
class Projector;

// The layers first..end, which lie on one device, and our kernels there.
struct LayerRange {
    int first, end;
    const Device* device;
    std::shared_ptr<Executor> executor;
};

class TargetModel final : public Tokenizer {
public:
    // A model may also draft for another, whole or with its layer for multi-token prediction (MTP) alone.
    enum Role { kTarget, kTargetWithMtp, kDrafter, kMtp };

    // A LoRA adapter, whose weights the model owns.
    struct Adapter {
        std::string path;
        llama_adapter_lora* weights;
        float scale;
    };

    // A dry run reads no weights. With a `fallback_reason`, layers are placed as llama.cpp's own pass wants
    // them, and weights on the CPU are repacked for its kernels.
    TargetModel(const std::string& path, const TargetOptions& options, bool dry_run = false,
                const std::string& fallback_reason = "", Role role = kTarget);

    // The MTP layer of a kTargetWithMtp, on the same weights.
    TargetModel(const TargetModel& whole, Role role);

    llama_model* get() const { return model_.get(); }
    const llama_vocab* vocab() const { return vocab_; }
    const std::string& path() const { return path_; }
    const std::vector<Adapter>& adapters() const { return adapters_; }  // none in a dry run

    const Projector* projector() const { return projector_.get(); }  // null without options.mmproj

    bool drafts() const { return role_ >= kDrafter; }
    bool is_mtp() const { return role_ == kMtp; }
    bool is_assistant() const;  // Gemma 4's kind of MTP layers, which read the target's cache

    int vocab_size() const;
    int hidden_size() const;  // for an assistant, that of the states which it takes and gives
    int layers() const;
    bool has_experts() const;
    size_t weight_bytes() const;
    int trained_context() const;
    int stretched_context() const { return stretched_context_; }  // the same after the options' RoPE scaling
    int longest_context() const;                                  // a table of positions has an end
    int window() const;                                           // of its sliding layers; 0: it has none
    bool wholly_on_gpus() const;  // neither n_gpu_layers nor override_tensor keeps a layer back
    bool all_float32() const;
    bool recurrent() const;
    bool rolls_back() const;  // whether llama.cpp can take rejected tokens out again
    bool ends_generation(int32_t token) const;

    // Where lm_head lies, and so where the drafter goes.
    const Device& output_device() const;
    bool on_cpu() const { return on_cpu_; }
    bool dry_run() const { return dry_run_; }

    int n_threads() const { return n_threads_; }

    // The threads that build the slots' trees side by side.
    int slot_threads() const;

    // Our kernels on the output device, for the drafter too. Null if there are none.
    const std::shared_ptr<Executor>& executor() const { return executor_; }

    // The last is on the output device. There are none if our kernels cannot run the layers where they are.
    const std::vector<LayerRange>& layer_ranges() const { return ranges_; }
    bool holds(const LayerRange& range,
               const ggml_tensor* tensor) const;  // whether it can read that in place

    std::string describe_placement() const;  // all about its weights' places that can change its bits

    // Null unless it was placed for our kernels on one GPU, with some weights in host memory.
    HostWeights* host_weights() const { return host_weights_.get(); }

    // Why they cannot run the target, as far as that is known before it is imported.
    const std::string& fallback_reason() const { return fallback_reason_; }

    // Both are views of the model's own memory.
    Array embedding() const;
    Array lm_head() const;
    float lm_head_scale() const;
    float embedding_scale() const;  // what a drafter that borrows the table multiplies its rows by

    // These are in tokenizer.cpp.
    std::vector<int32_t> tokenize(std::string_view text, bool add_special, bool parse_special) const override;
    std::string detokenize(std::span<const int32_t> tokens, bool special) const override;
    std::string piece(int32_t token, bool special) const override;
    std::vector<int32_t> special_tokens() const override;
    int32_t bos() const override;
    int32_t eos() const override;
    bool adds_bos() const override;
    std::string chat_template(const char* name = nullptr) const override;
    std::map<std::string, int32_t> infill_tokens() const override;
    bool reads_images() const override { return projector_ != nullptr; }
    std::vector<int32_t> image_tokens(int width, int height, int index) const override;

private:
    const Device& device_of(ggml_backend_dev_t ggml) const;
    void find_layer_ranges();

    std::string path_;
    Role role_;
    bool on_cpu_, dry_run_;
    int n_threads_;
    int stretched_context_ = 0;
    std::string fallback_reason_;
    std::shared_ptr<Executor> executor_;
    std::vector<LayerRange> ranges_;
    std::shared_ptr<llama_model> model_;
    const llama_vocab* vocab_;
    std::shared_ptr<HostWeights> host_weights_;
    std::vector<Adapter> adapters_;
    std::shared_ptr<const Projector> projector_;
    mutable std::once_flag found_special_;
    mutable std::vector<int32_t> cut_first_;  // the special tokens, in the order that a text is searched
};

}  // namespace pydflash
