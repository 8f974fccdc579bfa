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

// A dry run allocates llama.cpp's records of the cells. They must fit too, and no model's cache is this
// small.
constexpr size_t kLeastBytesACell = 1024;

void check_margins(const TargetOptions& options) {
    require(!options.fit_target.empty(), "fit_target is empty");
    for (int mib : options.fit_target) in_range("fit_target", mib, 0, INT32_MAX);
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

// Adds slots to options that are fitted for one. Each slot has a whole context of its own, so they never
// shorten it, and they take at most half of the memory that is still free.
TargetOptions with_more_slots(const std::string& target, const DraftOptions& draft, TargetOptions options) {
    const auto run = [&] { return dry_run(target, draft.path, options, draft.screen); };
    try {
        const DryRun one = run();
        const int64_t room = surplus(one, options), slot = one.target_cache_bytes + one.draft_cache_bytes;
        for (int slots : {4, 2}) {
            if ((slots - 1) * slot > room / 2 || slots > options.n_batch) continue;
            options.n_parallel = slots;
            const DryRun more = run();
            if (more.problems.empty() && surplus(more, options) >= room / 2) return options;
        }
    } catch (const std::exception&) {
        // If one slot cannot be had either, loading reports why.
    }
    options.n_parallel = 1;
    return options;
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
        if (options.fit_context) options.n_ctx = options.fit_ctx;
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
    if (options.n_parallel == kFitSlots) {
        options.n_parallel = 1;
        return with_more_slots(target, draft, fitted(target, draft, options));
    }
    check_margins(options);
    const bool may_split = options.fit_layers && options.override_tensor.empty() &&
                           options.tensor_split.empty() && options.device != "cpu" && devices().size() > 1;
    if (!options.fit_context && !may_split) return options;

    if (options.fit_context) options.n_ctx = in_range("fit_ctx", options.fit_ctx, 2, kMaxCells);
    DryRun least = dry_run(target, draft.path, options, draft.screen);
    if (!least.problems.empty()) return options;  // which loading will report
    const int cells = std::min<size_t>(kMaxCells, host_memory() / kLeastBytesACell);
    const int longest = std::min({least.trained_context, kMaxCells / options.n_parallel,
                                  std::max(options.n_ctx, cells / options.n_parallel)});
    if (options.fit_context && longest < options.n_ctx) {
        options.n_ctx = longest;
        if (may_split) least = dry_run(target, draft.path, options, draft.screen);
    }

    const int64_t room = surplus(least, options);
    if (options.fit_context && room > 0 && longest > options.n_ctx) {
        // The caches grow in proportion to the context and the scratch more slowly, so a guess may be too
        // long.
        const int shortest = std::exchange(options.n_ctx, longest);
        while (options.n_ctx > shortest) {
            const int64_t left = surplus(dry_run(target, draft.path, options, draft.screen), options);
            if (left >= 0) return options;
            const int length =
                shortest + (options.n_ctx - shortest) * (static_cast<double>(room) / (room - left));
            options.n_ctx = std::max(shortest, std::min(length, options.n_ctx - 1) / 256 * 256);
        }
    }
    if (room < 0 && may_split && least.output_device != "cpu") {
        fit_layers(target, options, least.max_depth, [&](const Device& gpu) {
            return margin(options, gpu) + (gpu.name == least.output_device ? least.added_bytes : 0);
        });
    }
    return options;
}

}  // namespace pydflash
