#include "kernels/cpu/offload.h"

#include <algorithm>
#include <bit>
#include <set>

#include "core/test_hooks.h"
#include "kernels/functions.h"

namespace pydflash {
namespace {

class HostWeightStream final : public WeightStream {
public:
    explicit HostWeightStream(const Sizes& sizes) : buffer_(sizes.buffer_bytes / sizeof(uint32_t)) {}

    void set_inputs(const View& x, int inputs, int cols) override {
        runs_.resize(inputs * (cols / kRunColumns));
        Run* next = runs_.data();
        for (int input = 0; input < inputs; input++) {
            for (int col = 0; col < cols; col += kRunColumns, next++)
                next->sums = round_run(x.data + input * x.row_stride + col, next->words);
        }
    }

    uint32_t* next_buffer() override { return buffer_.data(); }

    void multiply(const DecodedRows& rows, float* out, int64_t out_stride) override {
        with_coding(rows, [&]<int kGroups, bool kMinimums>() {
            for (size_t first = 0; first < runs_.size(); first += rows.runs, out += out_stride) {
                for (int row = 0; row < rows.rows; row++)
                    out[row] = product<kGroups, kMinimums>(rows, row, &runs_[first]);
            }
        });
    }

private:
    struct Run {
        uint32_t words[8];
        RunSums sums;
    };

    template <int kGroups, bool kMinimums>
    static float product(const DecodedRows& rows, int row, const Run* input) {
        float total = 0;
        for (int run = 0; run < rows.runs; run++) {
            const auto item = [&](int i) {
                return rows.row(row)[run * rows.run_words() + i * DecodedRows::kTileRows];
            };
            int sums[kGroups] = {};
            for (int col = 0; col < kRunColumns; col++) {
                const int shift = col % 4 * 8;
                sums[col * kGroups / kRunColumns] += static_cast<int8_t>(item(col / 4) >> shift) *
                                                     static_cast<int8_t>(input[run].words[col / 4] >> shift);
            }
            float scales[kGroups], minimums[kGroups] = {};
            for (int group = 0; group < kGroups; group++) {
                scales[group] = std::bit_cast<float>(item(8 + group));
                if (kMinimums) minimums[group] = std::bit_cast<float>(item(8 + kGroups + group));
            }
            total = add_run<kGroups, kMinimums>(total, sums, scales, minimums, input[run].sums);
        }
        return total;
    }

    std::vector<uint32_t> buffer_;
    std::vector<Run> runs_;
};

std::vector<int32_t> named_experts(const View& ids, int rows, int each, int experts) {
    std::vector<int32_t> named(experts);
    for (int i = 0; i < rows * each; i++) named[as_index(*ids.at(i / each, i % each), experts)] = true;
    return named;
}

void bring(const ExpertFetch& fetch, const std::vector<int32_t>& chosen, ExpertFetch::Demand demand) {
    const ExpertFetch::Misses& misses = fetch.misses(demand);
    int missed = 0, &placed = *misses.count = 0;
    for (int expert = 0; expert < fetch.experts; expert++) {
        if (fetch.is_missed(expert, chosen[expert], demand)) misses.experts[missed++] = expert;
    }
    while (placed < missed) {
        std::set<uint64_t> offers;
        for (int stripe = 0; stripe < ExpertFetch::kStripes; stripe++)
            offers.insert(fetch.offer(stripe, chosen.data(), demand));
        offers.erase(ExpertFetch::kNoOffer);
        if (offers.empty()) break;
        for (uint64_t offer : offers) {
            if (placed < missed) fetch.accept(offer, misses, placed++);
        }
    }
    for (const ExpertFetch::Part& part : std::span(fetch.parts, fetch.part_count)) {
        for (int miss = 0; miss < placed; miss++)
            std::copy_n(part.all + misses.experts[miss] * part.bytes, part.bytes,
                        part.cached + misses.places[miss] * part.bytes);
    }
}

}  // namespace

std::unique_ptr<WeightStream> host_weight_stream(const WeightStream::Sizes& sizes) {
    return std::make_unique<HostWeightStream>(sizes);
}

void fetch_experts(const MatmulLaunch& launch, int rows, bool for_prompt) {
    const ExpertFetch& fetch = *launch.fetch;
    const std::vector<int32_t> chosen = named_experts(launch.ids, rows, launch.used, fetch.experts);
    const int prefetched = std::ranges::count_if(std::span(fetch.of_guesses.experts, *fetch.of_guesses.count),
                                                 [&](int expert) { return chosen[expert]; });
    for (int guess = 0; guess < *fetch.of_guesses.count; guess++) fetch.check_guess(guess, chosen.data());
    bring(fetch, chosen, for_prompt ? ExpertFetch::kPrompt : ExpertFetch::kRound);
    if (const int misses = *fetch.of_choices.count + prefetched; test_hooks().on_expert_fetch && !for_prompt)
        test_hooks().on_expert_fetch(std::ranges::count(chosen, 1) - misses, misses, prefetched);
    if (const std::optional<ExpertPrefetch>& next = launch.prefetch)
        bring(next->fetch, named_experts(next->ids, rows, next->guessed, next->fetch.experts),
              ExpertFetch::kPrefetch);
}

}  // namespace pydflash
