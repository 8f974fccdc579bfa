// Model files: heads loaded from them, and what they say without their weights.
#pragma once

#include "pydflash/arctic.h"
#include "pydflash/generator.h"
#include "pydflash/markov.h"
#include "pydflash/selector.h"

namespace pydflash {

// The scale comes from the file, and so does top_k if it is 0.
std::unique_ptr<Selector> load_selector(const std::string& target, const std::string& draft,
                                        Selector::Options options = {{}, 0}, const Placement& placement = {});

// The same, with the target's lm_head [V, H] from memory. It may be padded. Under a shard it is the slice.
std::unique_ptr<Selector> load_selector(const Array& lm_head, const std::string& draft,
                                        Selector::Options options = {{}, 0}, const Placement& placement = {});

// A DSpark drafter's Markov head, for a caller who computes the base logits.
std::unique_ptr<MarkovChain> load_markov(const std::string& draft, std::optional<ggml_type> w2_type = {},
                                         const Placement& placement = {});

// Of the options, only the head's type is the caller's.
std::unique_ptr<ArcticSpeculator> load_arctic(const std::string& path,
                                              const ArcticSpeculator::Options& options = {},
                                              const Placement& placement = {});

// Throws ModelError unless the file is a drafter whose keys and tensors agree. It reads no weights.
void check_draft(const std::string& path);

struct DraftDescription {
    std::string kind;
    int layers = 0;  // of its backbone, if it has one
    int hidden_size = 0;
    int vocab_size = 0;  // 0: the file does not say
};

// Makes the same checks, and says what it found.
DraftDescription describe_draft(const std::string& path);

// Tries llama.cpp's loader without reading weights. That aborts on some broken files, so run it in a child
// process. It also throws if llama.cpp gives no features for `feature_layers`.
void check_target(const std::string& path, const std::vector<int>& feature_layers = {});

struct DryRun {
    std::vector<std::string> problems;  // why the drafter does not fit the target; empty if it does
    int n_ctx = 0, n_ctx_pool = 0;      // as in GeneratorInfo
    size_t target_cache_bytes = 0, draft_cache_bytes = 0;
    size_t scratch_bytes = 0;             // of the passes of the target and the drafter
    std::string kernels, inexact_reason;  // as in GeneratorInfo

    // All that is needed on each GPU, or else on the CPU.
    std::map<std::string, size_t> device_bytes;
    std::map<std::string, int> device_layers;  // how many of the target's each has, on our kernels
    std::string output_device;
    size_t added_bytes = 0;   // the part of its bytes that the drafter and adapters take
    size_t weight_bytes = 0;  // the target's
    size_t host_expert_bytes = 0, expert_cache_bytes = 0;  // as in GeneratorInfo
    int layers = 0;
    bool has_experts = false;
    int trained_context = 0, max_depth = 0;
    bool verifies_drafts = false;  // whether a pass has room for one, and its rejected tokens can be undone
};

// What a Generator would find and allocate, without reading weights. An empty `draft` is no drafter. The
// target should have passed check_target.
DryRun dry_run(const std::string& target, const std::string& draft, const TargetOptions& options = {},
               bool screen = false);

// The options after fit_context and fit_layers. The context is as much of the model's own as fits with all
// layers in place, which several GPUs share by the room that they have. Only if not even fit_ctx does,
// experts and layers move to the host. Experts there get their cache.
TargetOptions fitted(const std::string& target, const DraftOptions& draft, TargetOptions options);

// The machine's, or less if a control group or `ulimit` limits this process.
size_t host_memory();

}  // namespace pydflash
