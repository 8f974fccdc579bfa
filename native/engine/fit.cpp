// Fits a generator's context, and then its layers, to the memory that there is.
#include "llama/fit.h"

#include <algorithm>
#include <utility>

#include "core/checks.h"
#include "pydflash/models.h"
#include "speculation/drafters/drafter.h"

namespace pydflash {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int kMaxCells = 1 << 24;  // of all slots
constexpr int kFitSlots = -1;       // as n_parallel

// The most of a fitted pool that is given up for more slots.
constexpr double kSlotsShare = 0.25;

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

int64_t margin(const TargetOptions& options, const Device& gpu) {
    const std::vector<int>& mib = options.fit_target;
    return kMiB * mib[std::min<size_t>(&gpu - &devices()[1], mib.size() - 1)];
}

// The bytes that the run leaves of what it may take: negative if it does not fit. Other programs share the
// host, so there it takes half of what the weights leave.
int64_t surplus(const DryRun& run, const TargetOptions& options, const Device& device) {
    const int64_t needed = run.device_bytes.at(device.name);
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

TargetOptions Fitter::fit(TargetOptions options) const {
    const bool may_split = options.fit_layers && options.override_tensor.empty() &&
                           options.tensor_split.empty() && options.device != "cpu" && devices().size() > 1;
    if (!options.fit_context && !may_split) return options;

    if (options.fit_context) options.n_ctx = shortest_pool(options);
    DryRun least = run(options);
    if (!least.problems.empty()) return options;  // which loading will report
    const int one_request = options.n_ctx_per_slot ? least.n_ctx : least.trained_context;
    const int64_t all_requests = int64_t{one_request} * options.n_parallel;
    if (options.fit_context && all_requests < options.n_ctx) {
        options.n_ctx = all_requests;
        least = run(options);
    }

    const int64_t room = surplus(least, options);
    if (options.fit_context) {
        // Unless they were asked for, the contexts of further slots take at most half of what one leaves.
        const int64_t most_cells = std::min<int64_t>(kMaxCells, host_memory() / kLeastBytesACell);
        const int64_t left = grow_pool(options, room, std::min<int64_t>(one_request, most_cells), 0);
        if (options.n_ctx >= one_request)
            grow_pool(options, left, std::min(all_requests, most_cells),
                      options.n_ctx_per_slot ? 0 : left / 2);
    }
    if (room < 0 && may_split && least.output_device != "cpu") {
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
        options = fit(options);
        const DryRun one = run(options);
        const int64_t room = surplus(one, options), cache = one.target_cache_bytes + one.draft_cache_bytes;
        const bool split = options.n_gpu_layers >= 0 || !options.override_tensor.empty();
        const bool pool_yields =
            options.fit_context ? options.n_ctx * (1 - kSlotsShare) >= shortest || split : split;
        const int64_t allowance = std::max<int64_t>(room, 0) + (pool_yields ? cache * kSlotsShare : 0);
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
        const DryRun run = dry_run(target, target, options);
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
