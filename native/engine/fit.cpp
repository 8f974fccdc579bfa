// Fits a generator's context, and then its layers, to the memory that there is.
#include "llama/fit.h"

#include <algorithm>
#include <utility>

#include "core/checks.h"
#include "core/test_hooks.h"
#include "pydflash/models.h"
#include "speculation/drafters/drafter.h"

namespace pydflash {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int kMaxCells = 1 << 24;  // of all slots
constexpr int kFitSlots = -1;       // as n_parallel

// The most of a fitted pool that is given up for more slots.
constexpr double kSlotsShare = 0.25;

// A cache for less of the experts misses so often that the CPU would multiply them sooner than they are
// copied.
constexpr double kLeastCachedShare = 0.125;

// Where experts have a cache, a fitted context takes at most this share of the memory that the two have.
constexpr double kContextShare = 1.0 / 3;

// llama.cpp's pattern for -cmoe.
constexpr const char* kExpertTensors = "\\.ffn_(up|down|gate|gate_up)_(ch|)exps";

// A dry run allocates llama.cpp's records of the cells. They must fit too, and no model's cache is this
// small.
constexpr size_t kLeastBytesACell = 1024;

void check_margins(const TargetOptions& options) {
    require(!options.fit_target.empty(), "fit_target is empty");
    for (int mib : options.fit_target) in_range("fit_target", mib, 0, INT32_MAX);
}

int shortest_pool(const TargetOptions& options) {
    return options.n_ctx_per_slot ? options.n_ctx_per_slot
                                  : in_range("fit_ctx", options.fit_ctx, 2, kMaxCells);
}

// The context that one request gets if memory allows.
int64_t one_request(const TargetOptions& options, const DryRun& least) {
    return options.n_ctx_per_slot ? least.n_ctx : least.trained_context;
}

int64_t margin(const TargetOptions& options, const Device& gpu) {
    const std::vector<int>& mib = options.fit_target;
    return kMiB * mib[std::min<size_t>(&gpu - &devices()[1], mib.size() - 1)];
}

// The bytes that the run leaves of what it may take: negative if it does not fit. Other programs share the
// host, so there it takes half of what the weights leave.
int64_t surplus(const DryRun& run, const TargetOptions& options, const Device& device) {
    const int64_t needed = run.device_bytes.contains(device.name) ? run.device_bytes.at(device.name) : 0;
    if (test_hooks().simulated_gpu_bytes) return test_hooks().simulated_gpu_bytes - needed;
    if (!device.is_cpu()) return device.free_and_total_memory().first - margin(options, device) - needed;
    const int64_t weights = run.weight_bytes;
    return (static_cast<int64_t>(host_memory()) - weights) / 2 - (needed - weights);
}

// Of the device that has the least.
int64_t surplus(const DryRun& run, const TargetOptions& options) {
    int64_t least = INT64_MAX;
    for (const auto& [name, bytes] : run.device_bytes)
        least = std::min(least, surplus(run, options, find_device(name)));
    return least;
}

// llama.cpp shares the layers out by the GPUs' free memory, but the last also holds the output and the
// drafter. This goes by what each has left for layers, so that none limits the context before the others.
// False if the options stay as they are.
bool balance_gpus(TargetOptions& options, const DryRun& run) {
    const bool placed =
        options.n_gpu_layers >= 0 || !options.override_tensor.empty() || !options.tensor_split.empty();
    if (!options.fit_layers || placed || !run.inexact_reason.empty() || run.layers < 2) return false;
    const double layer_bytes = static_cast<double>(run.weight_bytes + run.target_cache_bytes) / run.layers;
    options.tensor_split = split_by_room(options, run.layers, [&](const Device& gpu) {
        const int layers = run.device_layers.contains(gpu.name) ? run.device_layers.at(gpu.name) : 0;
        return surplus(run, options, gpu) + layers * layer_bytes;
    });
    return !options.tensor_split.empty();
}

// Dry runs of one pair of models.
class Fitter {
public:
    Fitter(const std::string& target, const DraftOptions& draft) : target_(target), draft_(draft) {}

    DryRun run(const TargetOptions& options) const {
        return dry_run(target_, draft_.path, options, draft_.screen);
    }

    TargetOptions fit(TargetOptions options) const;
    int choose_slots(TargetOptions options) const;

private:
    int64_t grow_pool(TargetOptions& options, int64_t room, int longest, int64_t kept_free) const;
    void fit_pool(TargetOptions& options, const DryRun& least) const;
    std::optional<TargetOptions> with_expert_cache(TargetOptions options, const DryRun& least) const;
    std::optional<TargetOptions> with_weights_in_host_memory(TargetOptions options,
                                                             const DryRun& whole) const;

    const std::string& target_;
    const DraftOptions& draft_;
};

// Lengthens a pool that leaves `room` bytes, toward `longest`, and gives the bytes that it then leaves.
int64_t Fitter::grow_pool(TargetOptions& options, int64_t room, int longest, int64_t kept_free) const {
    if (room <= kept_free || longest <= options.n_ctx) return room;
    // The caches grow in proportion to the context and the scratch more slowly, so a guess may be too long.
    const int shortest = std::exchange(options.n_ctx, longest);
    while (options.n_ctx > shortest) {
        const int64_t left = surplus(run(options), options);
        if (left >= kept_free) return left;
        const double share = static_cast<double>(room - kept_free) / (room - left);
        const int length = shortest + (options.n_ctx - shortest) * share;
        options.n_ctx = std::max(shortest, std::min(length, options.n_ctx - 1) / 256 * 256);
    }
    return room;
}

// Unless they were asked for, the contexts of further slots take at most half of what one leaves.
void Fitter::fit_pool(TargetOptions& options, const DryRun& least) const {
    if (!options.fit_context) return;
    const int64_t one = one_request(options, least), room = surplus(least, options);
    const int64_t most_cells = std::min<int64_t>(kMaxCells, host_memory() / kLeastBytesACell);
    const int64_t for_experts = least.host_expert_bytes && options.moe_cache_mib < 0
                                    ? std::min<int64_t>(room * (1 - kContextShare),
                                                        least.host_expert_bytes - least.expert_cache_bytes)
                                    : 0;
    const int64_t left =
        grow_pool(options, room, std::min(one, most_cells), std::max<int64_t>(for_experts, 0));
    if (options.n_ctx < one) return;
    grow_pool(options, left, std::min(one * options.n_parallel, most_cells),
              std::max(for_experts, options.n_ctx_per_slot ? 0 : left / 2));
}

// `least` has experts in host memory, and the smallest cache for them. Nothing if the cache would not pay.
std::optional<TargetOptions> Fitter::with_expert_cache(TargetOptions options, const DryRun& least) const {
    fit_pool(options, least);
    const int64_t room = surplus(run(options), options);
    const int64_t bytes =
        std::min<int64_t>(least.expert_cache_bytes + room, least.host_expert_bytes + kMiB - 1);
    if (room < 0 || bytes < kLeastCachedShare * least.host_expert_bytes) return {};
    options.moe_cache_mib = std::max<int64_t>(1, bytes / kMiB);
    return options;
}

// Moves all experts to host memory, or else the fewest layers. Nothing if our kernels cannot run the model
// so.
std::optional<TargetOptions> Fitter::with_weights_in_host_memory(TargetOptions options,
                                                                 const DryRun& whole) const {
    if (whole.has_experts) {
        options.override_tensor = {{kExpertTensors, "cpu"}};
        const DryRun least = run(options);
        if (!least.host_expert_bytes) return {};
        if (options.moe_cache_mib < 0) return with_expert_cache(options, least);
        return surplus(least, options) < 0 ? std::nullopt : std::optional(options);
    }
    // A layer frees less than this, so each guess stays on the low side.
    const int64_t layer_bytes = whole.weight_bytes / std::max(1, whole.layers);
    for (int64_t room = surplus(whole, options), on_host = 0; room < 0;) {
        if (on_host == whole.layers) return {};
        on_host = std::min<int64_t>(whole.layers, on_host + std::max<int64_t>(1, -room / layer_bytes));
        options.n_gpu_layers = whole.layers + 1 - on_host;
        const DryRun split = run(options);
        if (!split.inexact_reason.empty()) return {};
        room = surplus(split, options);
    }
    return options;
}

TargetOptions Fitter::fit(TargetOptions options) const {
    const bool has_gpu =
        test_hooks().simulated_gpu_bytes || (options.device != "cpu" && devices().size() > 1);
    const bool placed = options.n_gpu_layers >= 0 || !options.override_tensor.empty();
    const bool may_split =
        has_gpu && options.fit_layers && options.override_tensor.empty() && options.tensor_split.empty();
    in_range("moe_cache_mib", options.moe_cache_mib, -1, INT32_MAX);
    if (!options.fit_context && !may_split && !(has_gpu && placed && options.moe_cache_mib < 0))
        return options;

    if (options.fit_context) options.n_ctx = shortest_pool(options);
    DryRun least = run(options);
    if (!least.problems.empty()) return options;  // which loading will report
    const int64_t all_requests = one_request(options, least) * options.n_parallel;
    if (options.fit_context && all_requests < options.n_ctx) {
        options.n_ctx = all_requests;
        least = run(options);
    }

    if (TargetOptions balanced = options; balance_gpus(balanced, least)) {
        if (const DryRun spread = run(balanced);
            spread.inexact_reason.empty() && surplus(spread, balanced) >= 0) {
            fit_pool(balanced, spread);
            return balanced;
        }
    }
    if (least.host_expert_bytes && options.moe_cache_mib < 0) {
        if (const std::optional<TargetOptions> cached = with_expert_cache(options, least)) return *cached;
        options.moe_cache_mib = 0;
        least = run(options);
    }
    if (!may_split || surplus(least, options) >= 0) {
        fit_pool(options, least);
        return options;
    }
    if (least.inexact_reason.empty()) {
        if (const std::optional<TargetOptions> split = with_weights_in_host_memory(options, least))
            return *split;
    }
    options.moe_cache_mib = 0;
    if (least.output_device != "cpu") {
        fit_layers(target_, options, least.max_depth, [&](const Device& gpu) {
            return margin(options, gpu) + (gpu.name == least.output_device ? least.added_bytes : 0);
        });
    }
    return options;
}

// Slots share the pool, but each has recurrent states, windows and rows of its own. They may take what is
// free, and a part of the pool if that is fitted too.
int Fitter::choose_slots(TargetOptions options) const {
    try {
        options.n_parallel = 1;
        const int shortest = shortest_pool(options);
        const bool experts_yield = options.moe_cache_mib < 0;
        options = fit(options);
        const DryRun one = run(options);
        const int64_t room = surplus(one, options), cache = one.target_cache_bytes + one.draft_cache_bytes;
        const bool split = options.n_gpu_layers >= 0 || !options.override_tensor.empty();
        const bool pool_yields =
            options.fit_context ? options.n_ctx * (1 - kSlotsShare) >= shortest || split : split;
        const int64_t allowance = std::max<int64_t>(room, 0) + (pool_yields ? cache * kSlotsShare : 0) +
                                  (experts_yield ? one.expert_cache_bytes * kSlotsShare / 2 : 0);
        options.n_ctx = one.n_ctx_pool;
        for (int slots : {4, 2}) {
            if (slots > options.n_batch) continue;
            options.n_parallel = slots;
            const DryRun more = run(options);
            if (more.problems.empty() && room - surplus(more, options) <= allowance) return slots;
        }
    } catch (const std::exception&) {
        // If one slot cannot be had either, loading reports why.
    }
    return 1;
}

}  // namespace

std::string choose_own_mtp(const std::string& target, DraftOptions& draft, TargetOptions options) {
    if (!draft.mtp || !draft.path.empty() || draft.function) return "";
    try {
        const int layers = mtp_layers(target);
        if (layers == 0) return "";
        // llama.cpp aborts on more than one for most architectures.
        if (layers > 1)
            return concat("the file has ", layers, " of them, and only a single one drafts unasked");
        if (options.fit_context) options.n_ctx = shortest_pool(options);
        if (options.n_parallel == kFitSlots) options.n_parallel = 1;
        check_margins(options);
        DryRun run = dry_run(target, target, options);
        if (run.problems.empty() && balance_gpus(options, run)) run = dry_run(target, target, options);
        if (!run.problems.empty()) return run.problems.front();
        if (!run.verifies_drafts) return "no draft can be verified with this target and these options";
        if (surplus(run, options) < 0) return "it does not fit in memory beside the target and its context";
    } catch (const std::exception& error) {
        return error.what();  // If the target or an option is at fault, loading reports that.
    }
    draft.path = target;
    return "";
}

TargetOptions fitted(const std::string& target, const DraftOptions& draft, TargetOptions options) {
    check_margins(options);
    const Fitter fitter(target, draft);
    if (options.n_parallel == kFitSlots) options.n_parallel = fitter.choose_slots(options);
    return fitter.fit(options);
}

}  // namespace pydflash
