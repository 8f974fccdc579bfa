// Sets up a generator's caches without allocating them, to learn their sizes and whether the models fit.
#include <filesystem>

#include "engine/sources.h"
#include "speculation/backbone/backbone.h"
#include "speculation/drafters/draft_file.h"

namespace pydflash {

namespace {

DryRun dry_run_of(const TargetModel& model, const std::string& draft, const TargetOptions& options,
                  bool screen) {
    const std::string& target = model.path();
    DryRun result;
    std::optional<DraftFile> file;
    std::unique_ptr<Drafter> drafter;
    Features features = lookup_features(options);
    if (const auto make = draft.empty() ? nullptr : find_kind(target, draft).make) {
        try {
            drafter = make(model, draft, options);
            features = drafter->features();
        } catch (const ModelError& error) {
            result.problems.push_back(error.what());
        }
    } else if (!draft.empty()) {
        file.emplace(draft);
        result.problems = file->fit_problems(model.hidden_size(), model.vocab_size(), model.layers());
        features = file->features(model.layers());
    }

    // Making the context also shows whether llama.cpp gives this architecture's features.
    std::optional<TargetContext> context;
    if (!draft.empty() && result.problems.empty()) {
        try {
            context.emplace(model, options, features);
        } catch (const ModelError& error) {
            result.problems.push_back(error.what());
        } catch (const std::invalid_argument&) {
            // No fault of the drafter's: the same error is raised below, with the target's name.
        }
    }
    features.layers.clear();
    if (!context) blaming(target, [&] { context.emplace(model, options, features); });
    result.n_ctx = context->n_ctx();
    result.n_ctx_pool = context->n_ctx_pool();
    result.target_cache_bytes = context->cache_bytes();
    result.scratch_bytes += context->scratch_bytes();
    result.inexact_reason = context->fallback_reason();
    result.kernels = result.inexact_reason.empty() ? model.executor()->name() : "ggml";

    if (drafter && result.problems.empty()) {
        try {
            drafter->start(*context, options.n_parallel);
            GeneratorInfo info;
            drafter->describe(info);
            result.draft_cache_bytes = info.draft_cache_bytes;
            result.scratch_bytes += info.draft_scratch_bytes;
            // An MTP layer in the target's own file is among the target's weights.
            const bool own_file = role_of(target, draft) == TargetModel::kTarget;
            result.added_bytes =
                info.draft_cache_bytes + info.draft_scratch_bytes + (own_file ? info.draft_weight_bytes : 0);
        } catch (const ModelError& error) {
            result.problems.push_back(error.what());
        }
        drafter.reset();  // before the context that it may use
    }
    if (file && file->backbone) {
        const Backbone::Bytes bytes = Backbone::measure(*file->backbone, model.output_device(),
                                                        {.n_ctx = context->n_ctx(),
                                                         .slots = options.n_parallel,
                                                         .checkpoints = true,
                                                         .executor = model.executor(),
                                                         .n_ctx_pool = context->n_ctx_pool()});
        result.draft_cache_bytes = bytes.cache;
        result.scratch_bytes += bytes.scratch;
        result.added_bytes = bytes.scratch;
    }

    if (file) result.added_bytes += std::filesystem::file_size(draft) + result.draft_cache_bytes;
    if (screen) result.added_bytes += size_t{5} * model.vocab_size() * model.hidden_size() / 16;  // 2.5 bits
    for (const auto& [path, scale] : options.lora) result.added_bytes += std::filesystem::file_size(path);
    result.device_bytes = context->device_bytes();
    for (const LayerRange& range : model.layer_ranges())
        result.device_layers[range.device->name] += range.end - range.first;
    result.output_device = model.output_device().name;
    result.device_bytes[result.output_device] += result.added_bytes;
    result.weight_bytes = model.weight_bytes();
    result.trained_context = std::min(model.trained_context(), model.longest_context());
    result.host_expert_bytes = context->offload_bytes().host_experts;
    result.expert_cache_bytes = context->offload_bytes().expert_cache;
    result.layers = model.layers();
    result.has_experts = model.has_experts();
    result.max_depth = features.max_depth;
    result.verifies_drafts = context->max_depth() > 0;
    return result;
}

}  // namespace

// If our kernels cannot run a model that was placed for them, it is placed again for ggml's.
DryRun dry_run(const std::string& target, const std::string& draft, const TargetOptions& options,
               bool screen) {
    const TargetModel::Role role = role_of(target, draft);
    const TargetModel model(target, options, /*dry_run=*/true, "", role);
    const DryRun run = dry_run_of(model, draft, options, screen);
    if (!model.host_weights() || run.inexact_reason.empty()) return run;
    return dry_run_of(TargetModel(target, options, /*dry_run=*/true, run.inexact_reason, role), draft,
                      options, screen);
}

}  // namespace pydflash
