// A program on its device, which runs trees of tokens and prompts.
#pragma once

#include <array>

#include "pydflash/device.h"
#include "runtime/attention_tasks.h"
#include "runtime/host_matmuls.h"

namespace pydflash {

// Throws Unsupported if we have no kernels for the device, or they are switched off.
std::shared_ptr<Executor> make_executor(const Device& device, int n_threads);

constexpr int kMaxAncestors = 64;  // of a draft's row in its tree

// What the compiler makes of a graph.
struct Scheduled {
    Program program;
    std::vector<Memory> memory;  // that it points into
    int max_positions = 0;       // that attention reads
    size_t scratch_bytes = 0;
    size_t replay_bytes = 0;  // the part that keeps the recurrent layers' inputs
    int host_threads = 1;     // for matmuls whose weights lie in host memory
};

class Pass {
public:
    // For a row that is not simply a token which sees the positions up to its own.
    struct RowInput {
        std::array<int32_t, 4> rope;  // these two are BatchRow's
        int image_row = 0;
        std::array<int, kMaxCaches> visible_end{};  // the position after the last that it sees; 0: as usual
    };

    // One sequence's rows. They come in depth-first order, so the rows of a branch follow each other.
    struct Sequence {
        int slot = 0;
        int length = 0;  // of its committed text
        int state = 0;   // its index in the recurrent states
        std::vector<int32_t> tokens, depths;
        std::array<std::vector<int32_t>, kMaxCaches> cells;  // where each row's keys and values go
        std::array<int, kMaxCaches> oldest{};                // the first position that each cache holds

        // The cells of the tokens between the text and the first row: a tree's earlier nodes, or a chunk that
        // this pass reads. Not for recurrent layers.
        std::vector<std::array<int, kMaxCaches>> ancestors;

        // The rows are a chain of a prompt's tokens. They get no logits, and the pass itself takes them into
        // the recurrent states.
        bool prompt = false;

        std::vector<RowInput> inputs;  // of each row, or empty
    };

    Pass(std::shared_ptr<Executor> executor, Scheduled scheduled);

    const Scheduled& scheduled() const { return scheduled_; }
    int max_rows() const { return scheduled_.program.max_rows; }

    // The sequences' rows follow each other, and prompts come last.
    void run(std::span<const Sequence> sequences);

    // The same in parts, for prompts alone. resume() asks `pause` between launches, and says whether the pass
    // has ended. A GPU does not stop. Another run in between drops the rest.
    void begin(std::span<const Sequence> sequences);
    bool resume(const std::function<bool()>& pause);

    // Takes a path of each of the last run's first sequences into its recurrent state. Paths name rows of
    // their sequence.
    void replay(std::span<const Sequence> sequences, const std::vector<std::vector<int>>& paths);

private:
    const Batch& batch() const { return *static_cast<const Batch*>(packed_.get()); }
    void run_launches(int begin, int end);
    void clear();
    void add_sequence(const Sequence& sequence);
    const Batch& pack();
    size_t max_ancestors() const {
        return size_t(scheduled_.program.round_rows) * kMaxAncestors + max_rows();
    }
    size_t max_batch_bytes() const;

    std::shared_ptr<Executor> executor_;
    Scheduled scheduled_;
    std::unique_ptr<Executable> executable_;
    std::optional<HostMatmuls> host_matmuls_;

    // The batch's lists, and the memory that they are packed into.
    std::vector<BatchRow> rows_;
    std::vector<BatchRow> ancestors_;  // rows -1, -2 and so on, of which attention reads only the cells
    std::vector<RowText> texts_;
    std::vector<int> paths_;
    int round_rows_ = 0, split_rows_ = 0;
    std::vector<AttentionTasks> tasks_;  // of each mask
    std::vector<Walk> walks_, prompt_walks_;
    std::vector<Visit> visits_;
    Memory packed_;
    int next_launch_ = 0;
};

}  // namespace pydflash
