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

}  // namespace

std::unique_ptr<WeightStream> host_weight_stream(const WeightStream::Sizes& sizes) {
    return std::make_unique<HostWeightStream>(sizes);
}

void fetch_experts(const MatmulLaunch& launch, int rows, bool for_prompt) {
    const ExpertFetch& fetch = *launch.fetch;
    std::vector<uint8_t> chosen(fetch.experts);
    for (int i = 0; i < rows * launch.used; i++)
        chosen[as_index(*launch.ids.at(i / launch.used, i % launch.used), launch.experts)] = true;
    std::vector<int> missing;
    for (int expert = 0; expert < fetch.experts; expert++) {
        if (fetch.is_missed(expert, chosen[expert], for_prompt)) missing.push_back(expert);
    }
    for (size_t placed = 0; placed < missing.size();) {
        std::set<uint64_t> offers;
        for (int stripe = 0; stripe < ExpertFetch::kStripes; stripe++)
            offers.insert(fetch.offer(stripe, chosen.data()));
        offers.erase(ExpertFetch::kNoOffer);
        for (uint64_t offer : offers) {
            if (placed < missing.size()) fetch.accept(offer, missing[placed++]);
        }
    }
    for (const ExpertFetch::Part& part : std::span(fetch.parts, fetch.part_count)) {
        for (int expert : missing)
            std::copy_n(part.all + expert * part.bytes, part.bytes,
                        part.cached + fetch.places()[expert] * part.bytes);
    }
    if (test_hooks().on_expert_fetch && !for_prompt)
        test_hooks().on_expert_fetch(std::ranges::count(chosen, 1) - missing.size(), missing.size());
}

}  // namespace pydflash
