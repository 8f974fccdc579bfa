#include "speculation/costs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

namespace pydflash {
namespace {

constexpr int kMostTiledRows = 128;  // wider passes cost by the row, even where rows come in tiles
constexpr double kLeastSeconds = 1e-9;

// A timing is stale after this many later ones. Each of its first samples makes that four times as many.
constexpr int kShortestLife = 4, kSamplesThatExtendLife = 5;
constexpr int64_t kLongAgo = INT32_MIN;

// The guesses for a size that has no timing are on the cheap side, which earns it a try.
constexpr double kDoubt = 0.85;  // what is believed of the rows' cost, where it is not certain
constexpr double kNarrowerPower = 0.7, kNarrowerTiledPower = 0.4,
                 kWiderTiledPower = 0.1;  // cost = rows^power
constexpr double kWiderRowShare = 0.25;   // the part of a pass's cost that grows with its rows

// The least of a size's first samples counts. A later one has a bounded ratio to the estimate, and moves it
// and the machine's load by these powers of that ratio.
constexpr int kFirstSamples = 3, kMostSamples = 100;
constexpr double kLeastSurprise = 0.5, kMostSurprise = 1.25;
constexpr double kLoadRate = 0.15, kLeastCostRate = 0.04;
constexpr double kBusySlowdown = 2;  // timings that were this much slower came from a busy machine

}  // namespace

int Costs::next_step(int size) const {
    const int power = std::bit_floor<unsigned>(size);
    return (tiled_ && size < kMostTiledRows) || size >= power + power / 2 ? 2 * power : power + power / 2;
}

std::pair<int, int> Costs::steps_around(int size) const {
    int below = std::bit_floor<unsigned>(size);
    if (next_step(below) <= size) below = next_step(below);
    return {below, below == size ? size : next_step(below)};
}

// The fewer timings a size had, the sooner it is tried again.
bool Costs::stale(const Entry& entry) const {
    return time_ - entry.time > kShortestLife << 2 * std::min(entry.samples, kSamplesThatExtendLife);
}

double Costs::cost_of_step(int step) const {
    // A timing that is slower than a wider pass's was noise. On a GPU, the first also captures a graph.
    const std::pair<const int, Entry>*below = nullptr, *above = nullptr;
    double ceiling = INFINITY;
    // Timings from a busy moment must not rule wide passes out for ever, so old ones of the widest sizes
    // lapse.
    const auto lapsed = [&](const auto& other) { return stale(other.second); };
    for (const auto& other : entries_ | std::views::reverse | std::views::drop_while(lapsed)) {
        const Entry& entry = other.second;
        const bool usable = entry.samples > 1 || (!tiled_ && entry.cost < ceiling);
        if (other.first >= step) ceiling = std::min(ceiling, entry.cost);
        if (!usable) continue;
        if (other.first == step) {
            const double least =
                step > entries_.begin()->first ? std::min(ceiling, entries_.begin()->second.cost) : 0;
            return std::lerp(least, ceiling, entry.samples < 2 || stale(entry) ? kDoubt : 1);
        }
        // A pass that took longer than its rows would in narrow passes was interrupted. Like an old timing,
        // it says nothing about narrower sizes.
        const auto& [narrowest_step, narrowest] = *entries_.begin();
        const bool interrupted = entry.cost * narrowest_step > narrowest.cost * other.first;
        if (other.first > step && (interrupted || stale(entry))) continue;
        (other.first > step ? above : below) = &other;
        if (below) break;
    }
    if (below && above && !tiled_) {
        const double part = 1.0 * (step - below->first) / (above->first - below->first);
        return std::min(ceiling, std::lerp(below->second.cost, above->second.cost, kDoubt * part));
    }
    const auto& from = below ? *below : above ? *above : *entries_.begin();
    const double ratio = 1.0 * step / from.first;
    const double factor = ratio < 1 ? std::pow(ratio, tiled_ ? kNarrowerTiledPower : kNarrowerPower)
                          : tiled_  ? std::pow(ratio, kWiderTiledPower)
                                    : 1 - kWiderRowShare + kWiderRowShare * ratio;
    return std::min(ceiling, from.second.cost * factor);
}

double Costs::seconds(int size) const {
    if (entries_.empty()) return 0;
    const auto [below, above] = steps_around(size);
    if (tiled_ || below == above) return scale_ * cost_of_step(above);
    return scale_ *
           std::lerp(cost_of_step(below), cost_of_step(above), 1.0 * (size - below) / (above - below));
}

bool Costs::record(int size, double measured) {
    const auto [below, above] = steps_around(size);
    const int step = tiled_ || size - below >= above - size ? above : below;
    double sample =
        std::max(measured, kLeastSeconds) / scale_ * (entries_.empty() ? 1 : seconds(step) / seconds(size));
    Entry& entry = entries_[step];
    const bool was_busy = entry.samples > 1 && !stale(entry) && kBusySlowdown * sample < entry.cost;
    if (was_busy) {
        scale_ *= sample / entry.cost;
        sample = entry.cost;
        for (auto& [other_step, other] : entries_) other.time = kLongAgo;
    }
    if (stale(entry)) {
        // One timing that is far slower may be noise, so it counts as a first one and is soon taken again.
        if (sample > kBusySlowdown * entry.cost) entry.samples = 0;
        entry.cost = sample;
    }
    // Noise only ever adds time. So the first timings give their least, and a slow one then moves little.
    if (entry.samples < kFirstSamples) {
        entry.cost = entry.samples ? std::min(entry.cost, sample) : sample;
    } else {
        const double surprise = std::clamp(sample / entry.cost, kLeastSurprise, kMostSurprise);
        scale_ *= std::pow(surprise, kLoadRate);
        entry.cost *= std::pow(surprise, std::max(kLeastCostRate, 1.0 / entry.samples));
    }
    entry.samples = std::min(entry.samples + 1, kMostSamples);
    entry.time = ++time_;
    return was_busy;
}

}  // namespace pydflash
