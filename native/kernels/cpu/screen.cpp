#include "kernels/cpu/screen.h"

#include <algorithm>

#include "core/threads.h"
#include "kernels/cpu/products.h"
#include "kernels/cpu/rows.h"

namespace pydflash {
namespace {

// The mean only has to be near the true one: what it misses stays in the screen.
std::vector<float> mean_row(const Matrix& head) {
    std::vector<float> mean(head.cols), row(head.cols);
    const int step = std::max(1, head.rows / 4096), count = (head.rows + step - 1) / step;
    for (int i = 0; i < head.rows; i += step) {
        best_kernels().widen(head.row(i), head.type, head.cols, row.data());
        for (int j = 0; j < head.cols; j++) mean[j] += std::isfinite(row[j]) ? row[j] / count : 0;
    }
    return mean;
}

// Four levels one deviation apart are nearly the best for normal weights. The scale is the one that leaves a
// product without bias, so that rows which fit badly are not ranked too low.
ggml_fp16_t encode(const float* weights, uint32_t* codes) {
    float squares = 0, agreement = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < 32; i++) squares += weights[i] * weights[i];
    const float step = std::sqrt(squares / 32);
    for (int word = 0; word < 2; word++) {
        uint32_t bits = 0;
#pragma omp simd reduction(+ : agreement) reduction(| : bits)
        for (int i = 0; i < 16; i++) {
            const float weight = weights[16 * word + i];
            const int code = (weight > -step) + (weight > 0) + (weight > step);
            agreement += weight * (code - 1.5f);
            bits |= static_cast<uint32_t>(code) << ScreenBlock::shift(i);
        }
        codes[word] = bits;
    }
    const float scale = squares / agreement;
    return ggml_fp32_to_fp16(scale > 0 ? std::min(scale, 4e4f) : 0);
}

}  // namespace

Screen make_screen(const Matrix& head, int n_threads) {
    const int blocks = (head.cols + ScreenBlock::kWeights - 1) / ScreenBlock::kWeights;
    const size_t stride = blocks * sizeof(ScreenBlock);
    const Memory memory = allocate_host(head.rows * stride);
    const std::vector<float> mean = mean_row(head);
    parallel_ranges(head.rows, n_threads, [&](int first, int end, int) {
        std::vector<float> row(blocks * ScreenBlock::kWeights);
        for (int i = first; i < end; i++) {
            best_kernels().widen(head.row(i), head.type, head.cols, row.data());
            for (int j = 0; j < head.cols; j++) row[j] -= mean[j];
            ScreenBlock* out = static_cast<ScreenBlock*>(memory.get()) + static_cast<size_t>(i) * blocks;
            for (int b = 0; b < 2 * blocks; b++)
                out[b / 2].scales[b % 2] = encode(&row[32 * b], out[b / 2].codes + b % 2 * 2);
        }
    });
    return {{memory.get(), kScreenType, head.rows, head.cols, stride}, memory, mean};
}

void read_screen(const uint8_t* row, int cols, float* out) {
    for (int first = 0; first < cols; first += 16) {
        const ScreenBlock& block = reinterpret_cast<const ScreenBlock*>(row)[first / ScreenBlock::kWeights];
        const float scale = ggml_fp16_to_fp32(block.scales[first / 32 % 2]);
        for (int i = 0; i < std::min(16, cols - first); i++) {
            out[first + i] = ((block.codes[first / 16 % 4] >> ScreenBlock::shift(i) & 3) - 1.5f) * scale;
        }
    }
}

}  // namespace pydflash
