// The arithmetic that the heads are made of, on raw pointers. Callers have checked every size.
#pragma once

#include <memory>
#include <string>

#include "kernels/activation.h"
#include "kernels/executor.h"
#include "kernels/scoring.h"
#include "kernels/views.h"

namespace pydflash {

constexpr int kMaxTopK = 64;
constexpr int kMaxBlock = 64;    // rows in a block, the anchor's included
constexpr int kMaxRows = 448;    // rows in one call; callers split larger batches, which bounds the scratch
constexpr int kShortlist = 256;  // tokens that a screened head scores exactly
constexpr int kMaxScreenedRows = 64;  // with more, arithmetic is the limit, and a screen saves none
constexpr int kMaxTreeNodes = 4096;

// The rows ids[0..out.count) of a table, as float32. An id outside it gives zeros.
struct Gather {
    Matrix table;
    Ints ids;
    Rows out;
    Ints anchors;  // if set, each group of rows starts with its anchor's, and its ids come one row later

    PYDFLASH_INLINE int64_t id(int row) const {
        return !anchors ? ids[row] : row % out.group ? ids[row - 1] : anchors[row / out.group];
    }
};

// out[i] = from[indices[i]], or -1 where that index is outside 0..size. Without indices it is a copy.
struct Take {
    Ints from;
    int size = 0;
    Ints indices;
    Ints out;
    int count = 0;

    PYDFLASH_INLINE void apply(int i) const {
        const int64_t index = indices ? indices[i] : i;
        out.set(i, index >= 0 && index < size ? from[index] : -1);
    }
};

// The best k of each row of transform(x * head^T + base). Either term may be missing.
struct TopK {
    Matrix head;
    Rows x;
    Rows base;
    int vocab = 0;
    int k = 1;
    Transform transform;
    IdMap id_map;
    bool backwards = false;  // reads the head from its end, where the last pass over it left the cache warm
    bool nan_ranks_first = false;  // without a head: a NaN counts as +infinity, so that the caller sees it

    Gather lookup;                // if set, it runs first, and its output is x
    Matrix screen;                // if set, only its shortlist is scored with the head
    const float* mean = nullptr;  // the head's mean row, which the screen leaves out
    Sampling sampling;            // with temperatures, rows are ranked by their draws, and values are ranks
    Rows cache;                   // if set, row r's logits go to row sampling.slot(r) of it
    Matrix projection;            // if set, a small second matrix for the same x ...
    float* projected = nullptr;   // ... and its product, [rows, projection.rows]

    Ints previous;  // [rows], if set: a row whose token here is outside 0..previous_limit gets ids of -1
    int previous_limit = 0;

    Ints ids;                   // [rows, k], best first
    float* values = nullptr;    // [rows, k]
    float* log_sums = nullptr;  // [rows], if wanted: the log-sum-exp of logits / temperature
    float temperature = 1;

    PYDFLASH_INLINE int rows() const { return head.data ? x.count : base.count; }

    PYDFLASH_INLINE int final_id(int row, Key key) const {
        return previous && (previous[row] < 0 || previous[row] >= previous_limit) ? -1 : id_map(key_id(key));
    }

    // The cap keeps order, so without noise it is applied to the winners alone.
    PYDFLASH_INLINE float final_value(Key key) const {
        return sampling.temperatures ? key_value(key) : transform.capped(key_value(key));
    }
};

// Scores every candidate after every candidate of the position before, and walks the best chain:
//   pair(i, p, c) = sum over r of predecessor[token(i - 1, p), r] * query[i, r] * successor[ids[i, c], r]
// A predecessor table without data, or a missing query, counts as ones. At position 0, every p is the anchor.
struct Lattice {
    int sequences = 0;
    int positions = 0;
    int k = 0;
    Matrix predecessor;
    Matrix successor;
    const float* query = nullptr;  // [sequences, positions, rank]
    Ints anchors;  // [sequences]; a sequence whose anchor is outside the table gets tokens of -1
    const int32_t* ids = nullptr;   // [sequences, positions, k]
    const float* values = nullptr;  // [sequences, positions, k]
    Transform transform;
    IdMap id_map;
    Sampling sampling;  // a row is a sequence's position

    float* pairs =
        nullptr;  // [sequences, positions, k, k]; with tokens, only the rows walked are sure to be set
    Ints tokens;  // [sequences, with_anchor + positions], if wanted
    bool with_anchor = false;
    float* probabilities = nullptr;  // [sequences, positions, k], if wanted: what each pick was drawn from

    PYDFLASH_INLINE float score(float value, float pair) const {
        return transform.capped(value + transform.multiplier * pair);
    }
    PYDFLASH_INLINE float score(int row, int c, float pair) const { return score(values[row * k + c], pair); }

    PYDFLASH_INLINE int anchor_of(int sequence) const {
        const int64_t anchor = anchors[sequence];
        return anchor >= 0 && anchor < predecessor.rows ? static_cast<int>(anchor) : -1;
    }

    // The token before `row` if candidate p was picked there, or -1.
    PYDFLASH_INLINE int previous_token(int row, int p) const {
        return row % positions ? id_map(ids[(row - 1) * k + p]) : anchor_of(row / positions);
    }

    // Writes all that is wanted of the pick at `row`, which followed candidate p and was candidate `picked`.
    PYDFLASH_INLINE void write_pick(int row, int p, int picked) const {
        const int sequence = row / positions, id = ids[row * k + picked], anchor = anchor_of(sequence);
        const int place = row + (with_anchor ? sequence + 1 : 0);
        tokens.set(place, anchor < 0 ? -1 : id_map(id));
        if (with_anchor && row % positions == 0) tokens.set(place - 1, anchor);
        if (!probabilities) return;

        const volatile float* pair =
            pairs + (static_cast<size_t>(row) * k + p) * k;  // another block wrote it
        const float temperature = sampling.draw(row).temperature;
        ExpSum total;
        for (int c = 0; c < k && temperature > 0; c++) total.add(score(row, c, pair[c]) / temperature);
        for (int c = 0; c < k; c++) {
            probabilities[row * k + c] =
                temperature > 0 ? expf(bounded(score(row, c, pair[c]) / temperature) - total.max) / total.sum
                                : static_cast<float>(c == picked);
        }
    }
};

// SGLang's reconstruct_indices_from_tree_mask.
struct TreeIndices {
    const uint8_t* mask = nullptr;  // [trees, nodes, nodes]
    Ints lengths;                   // [trees]
    int trees = 0;
    int nodes = 0;
    int64_t* positions = nullptr;  // all four [trees, nodes]
    int64_t* index = nullptr;
    int64_t* next_token = nullptr;
    int64_t* next_sibling = nullptr;
};

// What the CUDA kernels' library offers. Its functions throw, with CUDA's reason.
struct CudaLibrary {
    int (*device_count)();
    std::string (*describe)(int device);
    bool (*has_code_for)(int device);
    void (*memory)(int device, size_t* free, size_t* total);
    std::unique_ptr<Executor> (*executor)(int device);
    void (*tree_indices)(int device, const TreeIndices& args, void* stream);  // without a stream, it waits
};

}  // namespace pydflash

extern "C" __attribute__((visibility("default"))) const pydflash::CudaLibrary* pydflash_cuda_library();
