#include "llama/load_check.h"

#include <dlfcn.h>
#include <llama-model.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "core/checks.h"
#include "llama/fallback_verifier.h"
#include "llama/fused_verifier.h"

namespace pydflash {
namespace {

// So few take ggml's kernels for decoding, which need next to no scratch on a GPU.
constexpr int kCheckedTokens = 8;

// A distance below this is rounding. Unrelated logits have a distance of 1.4. For quantised weights, ggml
// rounds the activations to bytes, which alone moves the logits of a small random hybrid by 0.12.
constexpr double kCloseDistance = 0.1, kCloseQuantisedDistance = 0.35;

// Deep models with random weights magnify any rounding. So ours may also differ from llama.cpp's logits by
// this many times as much as those differ from each other, with and without flash attention.
constexpr double kNoiseFactor = 8;

// A near tie in a router can part the engines on one text. A fault parts them on all.
constexpr int kCheckedTexts = 3;

using LogitRows = std::vector<std::vector<float>>;

// Any tokens will do. Those at the start of a vocabulary are the common ones.
Tree checked_text(const TargetModel& model, int number) {
    const auto token = [&](int i) { return (271 + 97 * (number * kCheckedTokens + i)) % model.vocab_size(); };
    Tree text(model.adds_bos() && model.bos() >= 0 ? model.bos() : token(0));
    for (int i = 1; i < std::min(kCheckedTokens, model.longest_context()); i++) text.add(i - 1, token(i));
    return text;
}

LogitRows logits_of(const TargetModel& model, const Tree& text, LlamaContext::Layout layout,
                    std::optional<bool> flash_attn = {}) {
    const TargetOptions options{.n_ctx = 64,
                                .max_tree_budget = kCheckedTokens - 1,
                                .n_batch = kCheckedTokens,
                                .flash_attn = flash_attn,
                                .ctx_checkpoints = 0};
    LlamaContext context(model, options, {}, layout);
    std::unique_ptr<Verifier> verifier;
    if (layout == LlamaContext::kFused) {
        verifier = std::make_unique<FusedVerifier>(model, context, options);
    } else {
        verifier = std::make_unique<FallbackVerifier>(model, context, /*fixed_shapes=*/false);
    }
    const SlotDraft draft{.slot = 0, .length = 0, .tree = text, .width = text.size()};
    verifier->verify({&draft, 1}, /*best=*/1);
    LogitRows rows;
    for (int node = 0; node < text.size(); node++) {
        const float* row = verifier->logits(0, node).all();
        rows.emplace_back(row, row + model.vocab_size());
    }
    return rows;
}

double deviation(const std::vector<float>& values) {
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / values.size();
    double squares = 0;
    for (float value : values) squares += (value - mean) * (value - mean);
    return std::sqrt(squares / values.size());
}

// The standard deviation of a row's differences over that of its logits; the median of the rows. A row in
// which llama.cpp's own logits are constant or not finite shows nothing, and counts as 0.
double logit_distance(LogitRows rows, const LogitRows& expected) {
    std::vector<double> distances;
    for (size_t i = 0; i < rows.size(); i++) {
        std::ranges::transform(rows[i], expected[i], rows[i].begin(), std::minus<>());
        const double spread = deviation(expected[i]), distance = deviation(rows[i]) / spread;
        distances.push_back(!(spread > 0) ? 0 : std::isnan(distance) ? INFINITY : distance);
    }
    std::ranges::sort(distances);
    return distances[distances.size() / 2];
}

bool agrees_with_llama(const TargetModel& model) {
    const bool quantised = std::ranges::any_of(model.get()->tensors_by_name, [](const auto& named) {
        return ggml_is_quantized(named.second->type);
    });
    for (int number = 0; number < kCheckedTexts; number++) {
        const Tree text = checked_text(model, number);
        const LogitRows ours = logits_of(model, text, LlamaContext::kFused);
        const LogitRows theirs = logits_of(model, text, LlamaContext::kFallback, /*flash_attn=*/true);
        const double distance = logit_distance(ours, theirs);
        if (distance <= (quantised ? kCloseQuantisedDistance : kCloseDistance)) return true;
        const LogitRows unfused = logits_of(model, text, LlamaContext::kFallback, /*flash_attn=*/false);
        if (distance <= kNoiseFactor * logit_distance(unfused, theirs)) return true;
    }
    return false;
}

std::string file_state(const char* path) {
    struct stat state{};
    stat(path, &state);
    return concat(state.st_dev, " ", state.st_ino, " ", state.st_size, " ", state.st_ctim.tv_sec, " ",
                  state.st_ctim.tv_nsec, "\n");
}

std::string verdict_name(const TargetModel& model) {
    Dl_info library;
    dladdr(reinterpret_cast<const void*>(&check_against_llama), &library);
    std::string key = file_state(model.path().c_str()) + file_state(library.dli_fname) +
                      model.describe_placement() + model.executor()->name();
    for (const TargetModel::Adapter& adapter : model.adapters())
        key += concat(file_state(adapter.path.c_str()), adapter.scale);
    return concat("logits-", std::hash<std::string>()(key));
}

}  // namespace

void check_against_llama(const TargetModel& model, const std::string& folder) {
    const std::filesystem::path file = std::filesystem::path(folder) / verdict_name(model);
    std::string verdict;
    if (!folder.empty()) std::ifstream(file) >> verdict;
    if (verdict != "agrees" && verdict != "differs") {
        verdict = agrees_with_llama(model) ? "agrees" : "differs";
        // If the folder cannot be written, the next load checks again.
        if (std::error_code ignored; !folder.empty()) {
            std::filesystem::create_directories(folder, ignored);
            std::ofstream(file) << verdict << '\n';
        }
    }
    require<Unsupported>(
        verdict == "agrees",
        "pydflash's kernels gave other logits than llama.cpp's in the check at load, which is "
        "a bug in pydflash");
}

}  // namespace pydflash
