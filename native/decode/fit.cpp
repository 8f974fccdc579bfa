// Fits a generator's context, and then its layers, to the memory that there is.
#include "target/fit.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "core/checks.h"
#include "pydflash/models.h"

namespace pydflash {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int kMaxCells = 1 << 24;  // of all lanes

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

}  // namespace

size_t host_memory() {
    size_t total = find_device("cpu").free_and_total_memory().second;
    if (size_t limit; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) total = std::min(total, limit);
    return total;
}

TargetOptions fitted(const std::string& target, const DraftOptions& draft, TargetOptions options) {
    require(!options.fit_target.empty(), "fit_target is empty");
    for (int mib : options.fit_target) in_range("fit_target", mib, 0, INT32_MAX);
    const bool may_split = options.fit_layers && options.override_tensor.empty() &&
                           options.tensor_split.empty() && options.device != "cpu" && devices().size() > 1;
    if (!options.fit_context && !may_split) return options;

    if (options.fit_context) options.n_ctx = in_range("fit_ctx", options.fit_ctx, 2, kMaxCells);
    DryRun least = dry_run(target, draft.path, options, draft.screen);
    if (!least.problems.empty()) return options;  // which loading will report
    const int longest = std::min(least.trained_context, kMaxCells / options.n_parallel);
    if (options.fit_context && longest < options.n_ctx) {
        options.n_ctx = longest;
        if (may_split) least = dry_run(target, draft.path, options, draft.screen);
    }

    const int64_t room = surplus(least, options);
    if (options.fit_context && room > 0 && longest > options.n_ctx) {
        // The need grows in proportion to the context.
        const int shortest = std::exchange(options.n_ctx, longest);
        const int64_t left = surplus(dry_run(target, draft.path, options, draft.screen), options);
        if (left >= 0) return options;
        const int length = shortest + (longest - shortest) * (static_cast<double>(room) / (room - left));
        options.n_ctx = std::max(shortest, length / 256 * 256);
    }
    if (room < 0 && may_split && least.output_device != "cpu") {
        fit_layers(target, options, least.max_depth, [&](const Device& gpu) {
            return margin(options, gpu) + (gpu.name == least.output_device ? least.added_bytes : 0);
        });
    }
    return options;
}

}  // namespace pydflash
