// A program on its device, which runs trees of tokens.
#pragma once

#include <array>

#include "pass/schedule.h"
#include "pydflash/device.h"

namespace pydflash {

// Throws Unsupported if we have no kernels for the device, or they are switched off.
std::shared_ptr<Executor> make_executor(const Device& device, int n_threads);

constexpr int kMaxAncestors = 64;

class Pass {
public:
    // One lane's rows. They come in depth-first order, so the rows of a branch follow each other.
    struct Lane {
        int lane = 0;
        int length = 0;  // of its committed text
        int state = 0;   // its index in the recurrent states
        std::vector<int32_t> tokens, depths;
        std::array<std::vector<int32_t>, kMaxCaches> cells;  // where each row's keys and values go
        std::array<int, kMaxCaches> oldest{};                // the first position that each cache holds

        // The cells of uncommitted tokens between the text and the first row. Not for recurrent layers.
        std::vector<std::array<int, kMaxCaches>> ancestors;
    };

    Pass(std::shared_ptr<Executor> executor, RowGraph graph, int max_rows);

    const Scheduled& scheduled() const { return scheduled_; }
    int max_rows() const { return scheduled_.program.max_rows; }

    // The lanes' rows follow each other. A prefill stops once the caches and the features are written.
    void run(std::span<const Lane> lanes, bool prefill);

    // Takes a path of each lane of the last run into its recurrent state. Paths name rows of their lane.
    void replay(std::span<const Lane> lanes, const std::vector<std::vector<int>>& paths);

private:
    void clear();
    void add_lane(const Lane& lane);
    void add_tasks(int mask, const Lane& lane, int first_row, int end_row, int path, int first_span,
                   int end_span);
    const Batch& pack();
    size_t max_batch_bytes(int max_positions) const;

    std::shared_ptr<Executor> executor_;
    Scheduled scheduled_;
    std::unique_ptr<Executable> executable_;

    // The batch's lists, and the memory that they are packed into.
    std::vector<BatchRow> rows_;
    std::vector<BatchRow> ancestors_;  // rows -1, -2 and so on, of which attention reads only the cells
    std::vector<int> paths_;
    std::array<std::vector<AttentionTask>, kMaxMasks> tasks_;
    std::vector<Walk> walks_;
    std::vector<Visit> visits_;
    Memory packed_;
};

}  // namespace pydflash
