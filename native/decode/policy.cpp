#include "decode/policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace pydflash {
namespace {

constexpr int kSamples = 2;              // timings that make a size known
constexpr int64_t kCostLifetime = 4000;  // rounds
constexpr double kEvidence = 3;          // drafts that it takes to start drafting again
constexpr double kLeastGain = 1.1;  // tokens a round; below it, only noise in the timings could favour drafts
constexpr int kFirstDrafts = 8;     // that are made even if the very first look useless
constexpr double kProbeShare = 0.015;  // of the time, while not drafting

}  // namespace

void Costs::record(int size, double seconds, int64_t round) {
    std::erase_if(entries_, [&](const auto& entry) { return round - entry.second.round > kCostLifetime; });
    Entry& entry = entries_[size];
    // Noise only ever adds time, so a slow sample moves the estimate little.
    const double sample = entry.samples ? std::min(seconds, 1.25 * entry.seconds) : seconds;
    entry.seconds +=
        (sample - entry.seconds) * (entry.samples == 0 || sample < 0.75 * entry.seconds ? 1 : 0.15);
    entry.samples = std::min(entry.samples + 1, kSamples);
    entry.round = round;
}

std::optional<double> Costs::known(int size) const {
    const std::pair<const int, Entry>* below = nullptr;
    for (const auto& above : entries_) {
        if (above.second.samples < kSamples) continue;
        if (above.first == size) return above.second.seconds;
        if (above.first < size) {
            below = &above;
        } else if (below && above.first <= 3 * below->first) {
            return std::lerp(below->second.seconds, above.second.seconds,
                             1.0 * (size - below->first) / (above.first - below->first));
        } else {
            break;
        }
    }
    return {};
}

double Costs::hopeful(int size) const {
    if (const auto seconds = known(size)) return *seconds;
    double guess = 0;
    for (const auto& [measured, entry] : entries_) {
        if (measured < size && entry.samples >= kSamples)
            guess = entry.seconds * std::pow(1.0 * size / measured, 0.1);
    }
    return guess;
}

double Policy::tokens_a_round(int width) const {
    const auto end = followed_.begin() + std::min<size_t>(width, followed_.size());
    return 1 + std::accumulate(followed_.begin(), end, 0.0) / std::max(drafts_, 1e-9);
}

Policy::Choice Policy::choose(int lanes, int max_width) {
    const float no_cut = -INFINITY;
    if (max_width < 2) return {1, false, no_cut};
    // A power of two suits a GPU's kernels, so one node more than that is not worth a width of its own.
    if (max_width > 16 && std::has_single_bit<unsigned>(max_width - 1)) max_width--;
    const auto plain = verifying_.known(lanes);

    // The first rounds draft, which tells what drafts bring, and the next ones measure plain decoding.
    const int opening = std::min(max_width, on_gpu_ ? 16 : 4);
    if (width_ == 0 && round_ < 16 && !verifying_.known(lanes * opening)) return {opening, true, no_cut};
    if (!plain && (width_ <= 1 || lanes == 1)) return {width_ = 1, drafts_ < kEvidence, no_cut};

    // Where plain decoding has not run with this many lanes, fewer lanes give a floor for its cost.
    const double plain_seconds = verifying_.hopeful(lanes), draft_seconds = drafting_.hopeful(lanes);
    const double margin = fixed_shapes_ ? 1.08 : 1.02;
    int best = 1;
    double best_rate = plain_seconds > 0 ? (width_ == 1 ? 1.06 : 1.02) / plain_seconds : 0;
    for (int width = 2, before = 1; before < max_width;
         before = width, width = std::min(2 * width, max_width)) {
        const double seconds = draft_seconds + verifying_.hopeful(lanes * width);
        const double rate = tokens_a_round(width) * (width == width_ ? margin : 1) / std::max(seconds, 1e-9);
        if (rate <= best_rate || tokens_a_round(width) < kLeastGain) continue;
        // An unmeasured width is tried before any wider one.
        if (best > 1 && !verifying_.known(lanes * best) && !on_gpu_) break;
        best = width, best_rate = rate;
    }

    if (best > 1 && width_ == 1 && drafts_ < kEvidence) return {1, true, no_cut};
    width_ = best;
    if (best == 1)
        return {
            1,
            outcomes_ < kFirstDrafts || (round_ - last_draft_) * plain_seconds * kProbeShare >= draft_seconds,
            no_cut};
    const auto wide = verifying_.known(lanes * best);
    if (on_gpu_ || !wide) return {best, true, no_cut};
    const double row_seconds = std::max(0.0, *wide - plain_seconds) / (best - 1);
    return {best, true, static_cast<float>(std::log(0.5 * row_seconds * best_rate))};
}

// ggml captures a CUDA graph on a shape's second run, so only the third is at full speed.
bool Policy::settled(int& last_size, int& repeats, int size) const {
    repeats = size == last_size ? std::min(repeats + 1, 2) : 0;
    last_size = size;
    return !fixed_shapes_ || repeats == 2;
}

void Policy::record_draft(int lanes, double seconds) {
    last_draft_ = round_;
    if (settled(last_lanes_, lane_repeats_, lanes)) drafting_.record(lanes, seconds, round_);
}

void Policy::record_round(int rows, double seconds) {
    if (settled(last_rows_, row_repeats_, rows)) verifying_.record(rows, seconds, round_);
    round_++;
    // Evidence fades faster while little of it comes, so that a few good probes can outweigh it.
    const double fade = width_ == 1 ? 0.95 : on_gpu_ ? 0.99 : 0.96;
    drafts_ *= fade;
    for (double& count : followed_) count *= fade;
}

void Policy::record_outcome(const std::vector<int>& followed) {
    drafts_++;
    outcomes_++;
    for (size_t node : followed) {
        followed_.resize(std::max(followed_.size(), node + 1));
        followed_[node]++;
    }
}

}  // namespace pydflash
