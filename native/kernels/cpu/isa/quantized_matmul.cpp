// Quantised weights times activations that are rounded to bytes. Each block is decoded once for all inputs.
//
// With one input, a decoded run is multiplied while it is in registers. With more, a panel of several tiles
// is decoded into the L1 cache, and loops that all types share multiply it.
#include "kernels/cpu/isa/run_product.h"
#include "kernels/cpu/quants/codebooks.h"
#include "kernels/cpu/quants/k_quants.h"
#include "kernels/cpu/quants/levels.h"
#include "kernels/cpu/quants/linear.h"

namespace pydflash::PYDFLASH_ISA {

namespace {

// A panel is 256 columns of one or two pairs of tiles. It is decoded again for each 128 inputs.
constexpr int kPanelRuns = 8, kPanelPairs = 2, kInputsPerPanel = 128;
constexpr int kInputsInRegisters = 4;

// The hardware does not foresee reads that hop from row to row. So the next rows are prefetched, in the order
// in which they lie, and spread evenly over the work on the present ones.
struct Prefetcher {
    const uint8_t* next;
    int lines, spacing;

    // Covers `bytes` in as many steps.
    PYDFLASH_INLINE Prefetcher(const uint8_t* first, int bytes, int steps)
        : next(first),
          lines((bytes + 64 * steps - 1) / (64 * steps)),
          spacing((bytes + lines * steps - 1) / (lines * steps)) {}

    PYDFLASH_INLINE void step() {
        for (int i = 0; i < lines; i++, next += spacing) __builtin_prefetch(next);
    }
};

template <class Decoder>
Floats multiply_one(Tile tile, int blocks, const uint8_t* ahead, const ByteRun* x) {
    Floats total[1][1] = {};
    for (; blocks; blocks--, tile.data += Decoder::kBytes, ahead += kLanes * Decoder::kBytes) {
        Prefetcher prefetcher(ahead, kLanes * Decoder::kBytes, Decoder::kColumns / 32);
        Decoder::decode(tile, [&](const Run& run) __attribute__((always_inline)) {
            prefetcher.step();
            add_runs<Decoder::kCoding, 1, 1>(&run, &x, total);
            x++;
        });
    }
    return total[0][0];
}

// Writes every second Run, since the runs of a pair of tiles alternate.
template <class Decoder>
void decode_to_panel(Tile tile, int blocks, Run* out, Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    for (; blocks; blocks--, tile.data += Decoder::kBytes) {
        Decoder::decode(tile, [&](const Run& run) __attribute__((always_inline)) {
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) out->codes[j] = run.codes[j];
#pragma GCC unroll 2
            for (int group = 0; group < 32 / Decoder::kCoding.group; group++) {
                out->scales[group] = run.scales[group];
                if (Decoder::kCoding.zero == Coding::kHasMinimum) out->minimums[group] = run.minimums[group];
            }
            out += 2;
            prefetcher.step();
        });
    }
    shared.next = prefetcher.next;
}

// Adds the products of a pair of tiles, over the runs first_run..first_run + runs, to each input's totals.
template <Coding kCoding, int kInputs>
void multiply_pair(const Run* pair, int first_run, int runs, const void* const* inputs, Floats (*totals)[2],
                   Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    Floats kept[kInputs][2];
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kInputs; i++) kept[i / 2][i % 2] = totals[i / 2][i % 2];
    for (size_t at = first_run, end = first_run + runs; at < end; at++, pair += 2) {
        prefetcher.step();
        const ByteRun* x[kInputs];
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; i++) x[i] = static_cast<const ByteRun*>(inputs[i]) + at;
        add_runs<kCoding, 2, kInputs>(pair, x, kept);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kInputs; i++) totals[i / 2][i % 2] = kept[i / 2][i % 2];
    shared.next = prefetcher.next;
}

// All that depends on the weights' type.
struct TypeKernels {
    int block_bytes, block_runs;
    Coding coding;
    decltype(&multiply_one<Q8_0>) one;
    decltype(&decode_to_panel<Q8_0>) decode;
    decltype(&multiply_pair<Q8_0::kCoding, 1>) pair[kInputsInRegisters];  // by the number of inputs, less one
};

// With VNNI the size of the codes does not matter, so more types share a loop.
constexpr Coding simplified(Coding coding) {
    return {coding.group, coding.zero, kVnni ? 255 : coding.largest};
}

template <class Decoder, Coding kCoding = simplified(Decoder::kCoding)>
constexpr TypeKernels kKernelsOf = {Decoder::kBytes,
                                    Decoder::kColumns / 32,
                                    Decoder::kCoding,
                                    multiply_one<Decoder>,
                                    decode_to_panel<Decoder>,
                                    {multiply_pair<kCoding, 1>, multiply_pair<kCoding, 2>,
                                     multiply_pair<kCoding, 3>, multiply_pair<kCoding, 4>}};

const TypeKernels* kernels_for(ggml_type type) {
    switch (type) {
        case GGML_TYPE_Q1_0: return &kKernelsOf<Q1_0>;
        case GGML_TYPE_Q2_0: return &kKernelsOf<Q2_0>;
        case GGML_TYPE_Q4_0: return &kKernelsOf<Q4_0>;
        case GGML_TYPE_Q4_1: return &kKernelsOf<Q4_1>;
        case GGML_TYPE_Q5_0: return &kKernelsOf<Q5_0>;
        case GGML_TYPE_Q5_1: return &kKernelsOf<Q5_1>;
        case GGML_TYPE_Q8_0: return &kKernelsOf<Q8_0>;
        case GGML_TYPE_TQ1_0: return &kKernelsOf<TQ1_0>;
        case GGML_TYPE_TQ2_0: return &kKernelsOf<TQ2_0>;
        case GGML_TYPE_Q2_K: return &kKernelsOf<Q2_K>;
        case GGML_TYPE_Q3_K: return &kKernelsOf<Q3_K>;
        case GGML_TYPE_Q4_K: return &kKernelsOf<Q4_K>;
        case GGML_TYPE_Q5_K: return &kKernelsOf<Q5_K>;
        case GGML_TYPE_Q6_K: return &kKernelsOf<Q6_K>;
        case GGML_TYPE_IQ4_NL: return &kKernelsOf<IQ4_NL>;
        case GGML_TYPE_IQ4_XS: return &kKernelsOf<IQ4_XS>;
        case GGML_TYPE_MXFP4: return &kKernelsOf<MXFP4>;
        case GGML_TYPE_NVFP4: return &kKernelsOf<NVFP4>;
        case GGML_TYPE_IQ1_S: return &kKernelsOf<IQ1_S>;
        case GGML_TYPE_IQ1_M: return &kKernelsOf<IQ1_M>;
        case GGML_TYPE_IQ2_XXS: return &kKernelsOf<IQ2_XXS>;
        case GGML_TYPE_IQ2_XS: return &kKernelsOf<IQ2_XS>;
        case GGML_TYPE_IQ2_S: return &kKernelsOf<IQ2_S>;
        case GGML_TYPE_IQ3_XXS: return &kKernelsOf<IQ3_XXS>;
        case GGML_TYPE_IQ3_S: return &kKernelsOf<IQ3_S>;
        case kScreenType: return &kKernelsOf<ScreenDecoder>;
        default: return nullptr;
    }
}

class QuantizedMatmul {
public:
    QuantizedMatmul(const MatmulTask& task, void* scratch)
        : task_(task), kernels_(*kernels_for(task.matrix.type)), padded_(static_cast<uint8_t*>(scratch)) {
        const int rest = (task.end_row - task.first_row) % kLanes;
        const size_t stride = task.matrix.stride, bytes = runs_ / kernels_.block_runs * kernels_.block_bytes;
        if (rest) __builtin_memset(padded_, 0, kLanes * stride);
        for (int i = 0; i < rest; i++)
            __builtin_memcpy(padded_ + i * stride, task.matrix.row(task.end_row - rest + i), bytes);
    }

    void run() const {
        if (task_.vectors == 1) {
            for (int row = task_.first_row; row < task_.end_row; row += kLanes) {
                write(
                    0, row,
                    kernels_.one(tile_at(row, 0), runs_ / kernels_.block_runs, task_.matrix.row(row + kLanes),
                                 static_cast<const ByteRun*>(task_.inputs[0])));
            }
            return;
        }
        const int most = (task_.vectors >= kManyInputs ? kPanelPairs : 1) * 2 * kLanes;
        for (int row = task_.first_row; row < task_.end_row; row += most) {
            const int tiles = (min(most, task_.end_row - row) + kLanes - 1) / kLanes;
            for (int first = 0; first < task_.vectors; first += kInputsPerPanel)
                multiply_panels(row, tiles, first, min(kInputsPerPanel, task_.vectors - first));
        }
    }

private:
    Tile tile_at(int row, int block) const {
        const uint8_t* data = row + kLanes <= task_.end_row ? task_.matrix.row(row) : padded_;
        return {data + block * kernels_.block_bytes, task_.matrix.stride};
    }

    void write(int input, int row, const Floats& totals) const {
        float* out = task_.outputs[input] + row;
        if (row + kLanes <= task_.end_row) return store(out, totals);
        __builtin_memcpy(out, &totals, (task_.end_row - row) * sizeof(float));
    }

    // Multiplies some tiles, from `row` on, by the inputs first..first + count.
    void multiply_panels(int row, int tiles, int first, int count) const {
        const int pairs = (tiles + 1) / 2, groups = (count + kInputsInRegisters - 1) / kInputsInRegisters;
        Run panel[kPanelPairs][kPanelRuns][2];
        Floats totals[kPanelPairs][kInputsPerPanel][2];
        for (int pair = 0; pair < pairs; pair++)
            __builtin_memset(totals[pair], 0, count * sizeof(totals[0][0]));
        const int panel_blocks = kPanelRuns / kernels_.block_runs;
        const int panel_bytes = tiles * kLanes * panel_blocks * kernels_.block_bytes;
        Prefetcher prefetcher(task_.matrix.row(row + tiles * kLanes), panel_bytes,
                              (groups + 2) * pairs * kPanelRuns);
        const uint8_t* const ahead = prefetcher.next;
        for (int index = 0; index * kPanelRuns < runs_; index++) {
            prefetcher.next = ahead + index * panel_bytes;
            const int first_run = index * kPanelRuns, block = index * panel_blocks;
            const int runs = min(kPanelRuns, runs_ - first_run);
            const int blocks = runs == kPanelRuns ? panel_blocks : runs / kernels_.block_runs;
            // An odd last tile is paired with itself.
            for (int t = 0; t < 2 * pairs; t++) {
                kernels_.decode(tile_at(row + min(t, tiles - 1) * kLanes, block), blocks,
                                &panel[t / 2][0][t % 2], prefetcher);
            }
            for (int i = 0; i < count; i += kInputsInRegisters) {
                const auto multiply = kernels_.pair[min(kInputsInRegisters, count - i) - 1];
                for (int pair = 0; pair < pairs; pair++)
                    multiply(panel[pair][0], first_run, runs, task_.inputs + first + i, totals[pair] + i,
                             prefetcher);
            }
        }
        for (int i = 0; i < count; i++) {
            for (int t = 0; t < tiles; t++) write(first + i, row + t * kLanes, totals[t / 2][i][t % 2]);
        }
    }

    const MatmulTask& task_;
    const TypeKernels& kernels_;
    uint8_t* const padded_;  // a last tile that is not full, with rows of zeros after it
    const int runs_ = task_.matrix.cols / 32;
};

// A run of kLanes rows, as DecodedRows has it.
void store_run(const Run& run, Coding coding, uint32_t* out) {
    const bool minimums = coding.zero == Coding::kHasMinimum;
    const uint8_t zero = minimums || coding.is_signed() ? 0 : coding.zero;
    const auto put = [&](const auto& items) {
        __builtin_memcpy(out, &items, sizeof(items));
        out += DecodedRows::kTileRows;
    };
    for (const Bits& codes : run.codes) put(Bytes(codes) - zero);
    for (int group = 0; group < 32 / coding.group; group++) put(run.scales[group]);
    for (int group = 0; group < 32 / coding.group && minimums; group++) put(run.minimums[group]);
}

}  // namespace

// The last rows are decoded from a copy, so that nothing past the matrix is read.
DecodedRows decode_rows(const Matrix& matrix, int first, int end, uint32_t* out) {
    const TypeKernels& kernels = *kernels_for(matrix.type);
    const DecodedRows decoded{out, end - first, matrix.cols / 32, 32 / kernels.coding.group,
                              kernels.coding.zero == Coding::kHasMinimum};
    for (int row = first; out && row < end; row += kLanes) {
        for (int first_run = 0; first_run < decoded.runs; first_run += kPanelRuns) {
            const int runs = min(kPanelRuns, decoded.runs - first_run), blocks = runs / kernels.block_runs;
            Tile tile{matrix.row(row) + first_run / kernels.block_runs * kernels.block_bytes, matrix.stride};
            uint8_t padded[kLanes][kPanelRuns * 34];  // Q8_0 has the longest runs
            if (row + kLanes > end) {
                for (int i = 0; i < kLanes; i++)
                    __builtin_memcpy(padded[i], tile.data + min(i, end - 1 - row) * tile.stride,
                                     blocks * kernels.block_bytes);
                tile = {padded[0], sizeof(padded[0])};
            }
            Run panel[kPanelRuns][2];
            Prefetcher prefetcher(
                matrix.row(row + kLanes) + kLanes * (first_run / kernels.block_runs) * kernels.block_bytes,
                kLanes * blocks * kernels.block_bytes, runs);
            kernels.decode(tile, blocks, panel[0], prefetcher);
            uint32_t* to = const_cast<uint32_t*>(decoded.row(row - first)) + first_run * decoded.run_words();
            for (int run = 0; run < runs; run++)
                store_run(panel[run][0], kernels.coding, to + run * decoded.run_words());
        }
    }
    return decoded;
}

bool multiplies_bytes(ggml_type type) {
    return kernels_for(type);
}

void multiply_bytes(const MatmulTask& task, void* scratch) {
    QuantizedMatmul(task, scratch).run();
}

void round_to_bytes(const float* values, int count, ByteRun* out) {
    using Narrow = int8_t __attribute__((vector_size(kLanes)));
    constexpr float kRounder = 12582912;  // adding it leaves the nearest integer in a float's low bits
    for (; count > 0; count -= 32, values += 32, out++) {
        Floats top{};
        for (int i = 0; i < 32; i += kLanes) top = max(top, Floats(load<Bits>(values + i) & 0x7fffffff));
        out->scale = largest(top) / 127;
        const float inverse = out->scale > 1e-37f ? 1 / out->scale : 0;
        Floats halves[2] = {};
        for (int i = 0; i < 32; i += kLanes) {
            const Floats rounded = load(values + i) * inverse + kRounder;
            const Narrow bytes = __builtin_convertvector(Words(rounded), Narrow);
            __builtin_memcpy(out->values + i, &bytes, kLanes);
            halves[i / 16] += rounded - kRounder;
        }
        float sums[2] = {total(halves[0]), total(halves[1])};
        if (const float both = sums[0] + sums[1]; both != both) {  // NaN must not get lost.
            out->scale = both;
            sums[0] = sums[1] = 0;
        }
        for (int i = 0; i < 2; i++) {
            out->half_sums[i] = out->scale * sums[i];
            out->negated_half_sums[i] = -sums[i];
        }
        out->sum = out->scale * (sums[0] + sums[1]);
        out->negated_sum = -(sums[0] + sums[1]);
    }
}

}  // namespace pydflash::PYDFLASH_ISA
