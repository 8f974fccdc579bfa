// What each .cu file offers the others.
//
// A top-k is three steps. `prepare` lays the rows out. A `scan` reads the head once; each of its parts keeps
// a sorted list of its best k for every row. `merge` makes one list of them. The scan of a screen keeps no
// lists: it writes rough logits, from which `rescore` makes them.
#pragma once

#include "kernels/cuda/common.cuh"

namespace pydflash::cuda {

constexpr int kMaxParts = 512;    // lists for one row
constexpr int kMaxWidth = 224;    // rows in one scan
constexpr int kMaxLists = 32768;  // rows times parts
constexpr int kColumnPad = 512;   // prepared rows are padded with zeros to a multiple of this
constexpr int kScreenParts = 16;

// What a scan knows of a row.
struct RowInfo {
    float scale;  // logit = product * scale + bias, before the multiplier
    float bias;   // 0 but for a screen
    Draw draw;
    int slot;
};

// The rows first..first + count of a TopK on their way through the three steps.
struct Pass {
    TopK args;
    int first;
    int count;
    int width;  // count, padded to what the scan takes
    int k;      // the length of the parts' lists
    int parts;
    int padded_cols;
    float* x;  // [count, padded_cols]
    // x in 16 bits, as [slab][row / 8][pair][row % 8][thread], which tensor cores load whole.
    uint32_t* operand;
    RowInfo* info;    // [count]
    uint32_t* marks;  // [count, kMaxTopK]; none for k = 1
    Key* lists;       // [count, parts, k]
    ExpSum* sums;     // [count, parts]
    Rows rough;       // [count, vocab]: the screen's products

    Rows prepared() const { return Rows::floats(x, count, padded_cols); }
};

// `operand_type` is the matrix type to lay the operand out for; float32 for none.
void prepare(const Queue& queue, const Pass& pass, ggml_type operand_type);

// The most rows, up to `rows` rounded up, that each tensor-core scan can take at once. 0: it cannot run.
int mma_width(const Queue& queue, const Matrix& matrix, int rows, int k);
int wgmma_width(const Queue& queue, const Matrix& matrix, int rows, int k);

// Scans return how many parts they used.
int scan_mma(const Queue& queue, const Matrix& matrix, Pass pass);
int scan_wgmma(const Queue& queue, const Matrix& matrix, Pass pass);
int scan_float(const Queue& queue, const Matrix& matrix, Pass pass);
int scan_logits(const Queue& queue, Pass pass);
int rescore(const Queue& queue, Pass pass);

void merge(const Queue& queue, const Pass& pass);

// out[count, matrix.rows] from float32 rows. With `beside`, it runs while the kernel before it does.
void project(const Queue& queue, const Matrix& matrix, const Rows& x, float* out, bool beside);

struct WalkScratch {
    uint8_t* notes;      // [rows, k]
    unsigned* finished;  // [lanes], zero between calls
};

void lattice(const Queue& queue, const Lattice& args, WalkScratch scratch);
void gather(const Queue& queue, const Gather& args);
void take(const Queue& queue, const Take& args);
void activate(const Queue& queue, const Activation& args);
void tree_indices(const Queue& queue, const TreeIndices& args);

}  // namespace pydflash::cuda
