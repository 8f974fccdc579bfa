// A model's forward pass, as the kernels see it: a list of launches on raw pointers.
//
// A program describes the work of one row. A pass runs it for any number of rows, and every kernel keeps one
// rule: a row's arithmetic does not depend on the other rows. So a token's logits are the same bits alone, in
// a chain, in a tree, in a prompt and beside other slots.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kernels/expert_cache.h"
#include "kernels/ops.h"

namespace pydflash {

constexpr int kMaxPassRows = 256;  // of a round. Only prompts make a pass wider
constexpr int kChunk = 256;  // columns that share a scale in a matmul's activations, and the unit of split-K
constexpr int kMaxVectorWidth = 8192;  // of a norm, which one thread block holds in its registers
constexpr int kMaxSegments = 4;        // matrices in one matmul
constexpr int kMaxSteps = 24;          // in one fused kernel
constexpr int kMaxCaches = 2;          // full attention, and a sliding window
constexpr int kMaxMasks = 4;
constexpr int kMaxEmbeddings = 4;
constexpr int kMaxConvTaps = 4;
constexpr int kMaxGpuHeadWidth = 576, kMaxHostHeadWidth = 640;      // latent attention has keys of 576
constexpr int kMaxRecurrenceWidth = 256, kMaxConvolutionWidth = 8;  // of a row of a RecurrenceLaunch's state

// Steps that run on a row's `size` values without leaving registers. The values are cut into independent
// tiles: of `tile` values each, or where that is 0, of any multiple of kChunk.
struct FusedKernel {
    int size = 0, tile = 0;
    std::vector<Step> steps;
};

// Fused kernels that do not depend on each other.
struct ElementwiseLaunch {
    std::vector<FusedKernel> kernels;
};

// The format of a matmul's input that needs no kStoreActivations. All others are a device's own.
constexpr int kFloatActivations = 0;

struct Segment {
    Matrix matrix;  // the experts' matrices follow each other
    int format = kFloatActivations;
    const void* activations = nullptr;
    View x;    // in place of the activations, for kFloatActivations
    View out;  // its vectors follow each other, from row to row too

    Matrix cached;  // for experts in host memory: the places of their cache, which follow each other

    // The weights that kernels read.
    PYDFLASH_INLINE const Matrix& resident() const { return cached.data ? cached : matrix; }
};

// Matrices that multiply the same input.
struct MatmulLaunch {
    std::vector<Segment> segments;

    // K is cut into this many parts, whose sums are added in order. A pass of up to kMaxPassRows rows leaves
    // that to the readers of `out`. A wider one does it in the matmul.
    int split = 1;

    // With experts, a row gives a vector for each of the `used` ones that `ids` names.
    int experts = 0, used = 1;
    View ids;
    bool input_per_expert = false;

    bool in_host_memory = false;             // of a GPU's program
    const int32_t* places = nullptr;         // of each expert in its cache, if it has one
    std::optional<ExpertFetch> fetch;        // comes before the first matmul of such a layer
    std::optional<ExpertPrefetch> prefetch;  // starts after that fetch, and ends before the next

    // Such a launch is HostMatmuls' and not an Executable's.
    bool runs_from_host() const { return in_host_memory && !experts; }
};

// Where a cache keeps a slot's committed positions: in the cells that a table names, or else in a ring.
struct CellMap {
    const int32_t* table = nullptr;
    int slot_stride = 0;  // in the table, or without one in cells
    int ring_start = 0, ring_size = 1;

    PYDFLASH_INLINE int operator()(int slot, int position) const {
        return table ? table[static_cast<int64_t>(slot) * slot_stride + position]
                     : slot * slot_stride + ring_start + position % ring_size;
    }
};

// Which keys a row sees, and how many query heads share a key head.
struct Mask {
    int cache = 0;
    int window = INT32_MAX;
    bool chunked = false;  // windows are fixed blocks of positions
    bool causal = true;
    int group = 1;

    bool operator==(const Mask&) const = default;
};

// Attention over each partition of positions by itself; kMergePartitions makes one result of them. For each
// row, partition and head, `out` holds the weighted sum of values, then the largest score (in log2 units) and
// the sum of weights. CUDA stores the weighted mean in place of the sum, as float16, which halves what the
// merge reads.
struct AttentionLaunch {
    static constexpr int kExtra = 4;  // floats after each sum, two of which only keep the alignment

    View q, out;
    View merged, sinks;   // for Batch::prompt_tasks, which give final results
    Matrix keys, values;  // a row for each cell; `cols` is a head's width
    int key_heads = 0;
    int mask = 0, cache = 0, group = 1;
    CellMap cells;
    float scale = 1, soft_cap = 0;
    const float* slopes = nullptr;  // ALiBi takes a head's slope times the distance off each score
};

// An indexer chooses the keys that a row's sparse attention reads: its newest ones, and of the whole blocks
// of positions before those, the `top` with the best scores. A tie goes to the earlier block.
struct IndexerLaunch {
    enum Kind {
        // The lightning indexer. A block's key is in its last cell, and all heads make one choice:
        // score = the sum over the heads of weight * relu(q . key)
        kLightning,
        // Each head makes a choice of its own: score = the largest q . key in the block
        kBlockMaximum,
    };

    static constexpr int kRowsAtOnce = 64;  // whose scores are kept
    static constexpr int kMaxWidth = 256, kMaxHeads = 256;

    Kind kind;
    Matrix keys;  // a row for each cell, which all heads share
    int cache = 0;
    CellMap cells;
    int block = 1, top = 0;
    int newest = 0;  // so many positions are never left out
    int heads = 0;
    int max_blocks = 0;  // that a row has to choose from
    View q, weights;
    float* scores = nullptr;  // scratch: [kRowsAtOnce, choices(), max_blocks]

    // A vector of 32-bit integers for each choice: how many cells it has, and those in the order of their
    // positions.
    View out;

    PYDFLASH_INLINE int choices() const { return kind == kLightning ? 1 : heads; }

    // How many the row at a position chooses from. They need scores only if they are more than `top`.
    PYDFLASH_INLINE int blocks(int position) const {
        return position < newest ? 0 : (position + 1 - newest) / block;
    }

    PYDFLASH_INLINE float* scores_of(int row, int choice) const {
        return scores + static_cast<int64_t>(row % kRowsAtOnce * choices() + choice) * max_blocks;
    }

    PYDFLASH_INLINE int32_t* chosen(int row, int choice) const {
        return reinterpret_cast<int32_t*>(out.at(row, choice * out.width));
    }
};

// Attention over the cells that an indexer has chosen. No two rows share their keys, so there are no
// partitions, and `out` is the final result.
struct SparseAttentionLaunch {
    Matrix keys, values;  // as in AttentionLaunch
    int key_heads = 0, group = 1;
    float scale = 1;
    View q, sinks, out;
    View choices;  // IndexerLaunch::out: one for each key head, or one that repeats

    PYDFLASH_INLINE const int32_t* chosen(int row, int key_head) const {
        return reinterpret_cast<const int32_t*>(choices.at(row, key_head * choices.width));
    }
};

// A gated delta rule layer: a causal convolution with SiLU, L2 norms of queries and keys, and the recurrence.
// A prompt's rows advance their slot's state. A round's rows leave it alone, and their inputs are kept so
// that the accepted path can be replayed into it.
struct DeltaLaunch {
    View mixed;  // the convolution's input: queries, keys and values
    View log_decay, beta, out;
    float* kept = nullptr;                // [a round's rows, input_width()]
    float* prepared = nullptr;            // [rows, input_width()]: scratch for a prompt's convolution
    const float* conv_weights = nullptr;  // [channels, taps]
    float* conv_states = nullptr;         // [slots' states, channels, taps - 1]
    float* states = nullptr;              // [slots' states, heads, width, width], values by keys
    int taps = 0, width = 0, key_heads = 0, heads = 0;
    bool neighbours_share =
        false;  // a key head serves heads that follow each other, and not every key_heads-th
    float epsilon = 0;

    PYDFLASH_INLINE int key_head(int head) const {
        return neighbours_share ? head / (heads / key_heads) : head % key_heads;
    }
    PYDFLASH_INLINE int channels() const { return (2 * key_heads + heads) * width; }

    PYDFLASH_INLINE int input_width() const { return GGML_PAD(channels() + 2 * heads, 4); }

    // The same layer, with its inputs in rows that hold the channels, then the decays, then the betas.
    PYDFLASH_INLINE DeltaLaunch reading(float* rows) const {
        DeltaLaunch layer = *this;
        layer.mixed = {rows, input_width(), channels()};
        layer.log_decay = {rows + channels(), input_width(), heads};
        layer.beta = {rows + channels() + heads, input_width(), heads};
        return layer;
    }

    PYDFLASH_INLINE float* state(int index, int head) const {
        return states + (static_cast<size_t>(index) * heads + head) * width * width;
    }
    PYDFLASH_INLINE float* conv_state(int index, int channel) const {
        return conv_states + (static_cast<size_t>(index) * channels() + channel) * (taps - 1);
    }
};

// Any other recurrent layer. Its state is `head_rows` rows of `width` floats for each head.
// No row depends on another, and each gives one value of `out`. Rounds and prompts treat it as they do
// DeltaLaunch's.
struct RecurrenceLaunch {
    enum Kind {
        // Inputs: x. A head is a channel, and its row holds its last inputs, oldest first.
        // out = weights . (row, x)
        kConvolution,
        // Mamba's. Inputs: x, the step, B and C. Neighbouring heads share B and C, in `groups`.
        // row = row * exp(step * weights) + B * step * x; out = row . C
        kSelectiveScan,
        // Inputs: q, k, v, the decay of each column, and beta.
        // row = row * decay; row += k * beta * (v - row . k); out = row . q / sqrt(width)
        kDeltaRule,
    };

    Kind kind;
    float* states = nullptr;
    int64_t slot_stride = 0;
    int width = 0, heads = 0, head_rows = 1, groups = 1;
    const float* weights = nullptr;  // of each head
    bool decay_per_column = false;   // a scan has `width` weights for a head, and not one
    std::vector<View> inputs;        // each is one vector
    View out;
    float* kept = nullptr;  // the inputs of a round's rows

    int rows() const { return heads * head_rows; }
};

struct BatchRow;

// An op that a function computes on the host, with each row's result from that row alone. A GPU hands it
// copies of the rows, on a thread of the driver's, where it must not call CUDA.
struct HostLaunch {
    std::string name;
    std::function<void(std::span<const BatchRow> rows, std::span<const View> inputs, const View& out)>
        compute;
    std::vector<View> inputs;  // each is one vector, and so is the result
    View out;
};

using Launch = std::variant<ElementwiseLaunch, MatmulLaunch, AttentionLaunch, IndexerLaunch,
                            SparseAttentionLaunch, DeltaLaunch, RecurrenceLaunch, HostLaunch>;

// A table that a GPU cannot read. The rows that a pass needs of it travel with the batch.
struct HostEmbedding {
    Matrix table;
    bool by_position = false;
};

struct Program {
    std::vector<Launch> launches;
    int prefill_launches = 0;  // the rest lead only to the logits, and run only for a round's rows
    int max_rows = 0;
    int round_rows = 0;  // the most that a round has
    int split_rows = 0;  // the most whose attention is split into partitions
    std::vector<Mask> masks;
    std::vector<HostEmbedding> embeddings;
    bool recurrent = false;
    bool has_host_matmuls = false;  // then it is run in the parts between those
};

}  // namespace pydflash
