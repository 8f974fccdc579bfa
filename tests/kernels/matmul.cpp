// Multiplies by a matrix with the CPU's kernels, and with ggml's.
//
//   matmul            prints the instruction set
//   matmul TYPE COLS  reads kInputs rows of activations. It writes a random matrix as floats, and then their
//                     products by ggml, and by us in batches of each of kBatchSizes.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "kernels/cpu/isa_kernels.h"
#include "runtime/backends.h"

using namespace pydflash;

constexpr int kRows = 101, kInputs = 135, kBatchSizes[] = {1, 2, 3, 8, 21, kInputs};

void write_floats(const std::vector<float>& values) {
    fwrite(values.data(), sizeof(float), values.size(), stdout);
    fflush(stdout);
}

// Any bytes make a block, so all codes and all entries of a codebook occur. Only blocks of a like size are
// kept, lest a few hide the others. The matrix ends at a page that cannot be read.
Matrix random_matrix(ggml_type type, int cols, std::vector<float>& floats) {
    const ggml_type_traits& traits = *ggml_get_type_traits(type);
    const size_t stride = ggml_row_size(type, cols), page = getpagesize(),
                 size = GGML_PAD(kRows * stride, page);
    const auto mapped =
        mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *end = static_cast<uint8_t*>(mapped) + size, *data = end - kRows * stride;
    mprotect(end, page, PROT_NONE);

    std::minstd_rand random(type + 1);
    float* weights = floats.data();
    for (uint8_t* block = data; block < end;) {
        for (size_t i = 0; i < traits.type_size; i++) block[i] = random() >> 8;
        if (type == GGML_TYPE_F32) {
            std::copy_n(block, 4, reinterpret_cast<uint8_t*>(weights));
        } else {
            traits.to_float(block, weights, traits.blck_size);
        }
        float squares = 0;
        for (int i = 0; i < traits.blck_size; i++) squares += weights[i] * weights[i] / traits.blck_size;
        if (!(squares > 1 && squares < 1000)) continue;
        block += traits.type_size;
        weights += traits.blck_size;
    }
    return {data, type, kRows, cols, stride};
}

int main(int argc, char** argv) {
    if (argc == 1) return puts(instruction_set_name()) < 0;
    auto type = GGML_TYPE_F32;
    while (!ggml_blck_size(type) || ggml_type_name(type) != std::string(argv[1])) type = ggml_type(type + 1);
    const int cols = std::stoi(argv[2]);
    const auto traits = reinterpret_cast<CpuTraits>(cpu_symbol("ggml_get_type_traits_cpu"));

    std::vector<float> weights(kRows * cols), x(kInputs * cols), out(kInputs * kRows);
    const Matrix matrix = random_matrix(type, cols, weights);
    if (fread(x.data(), sizeof(float), x.size(), stdin) != x.size()) return 1;
    write_floats(weights);

    std::vector<float> rounded(x.size());
    for (int i = 0; i < kInputs; i++) {
        traits(traits(type)->vec_dot_type)->from_float(&x[i * cols], &rounded[i * cols], cols);
        for (int row = 0; row < kRows; row++)
            traits(type)->vec_dot(cols, &out[i * kRows + row], 0, matrix.row(row), 0, &rounded[i * cols], 0,
                                  1);
    }
    write_floats(out);

    const int format = cpu_activation_format(type, traits);
    std::vector<ByteRun> runs(x.size() / 32);
    if (format == kByteActivations) best_kernels().round_to_bytes(x.data(), x.size(), runs.data());
    std::vector<const void*> inputs(kInputs);
    std::vector<float*> outputs(kInputs);
    for (int i = 0; i < kInputs; i++) {
        inputs[i] = format == kFloatActivations ? &x[i * cols] : &rounded[i * cols];
        if (format == kByteActivations) inputs[i] = &runs[i * cols / 32];
        outputs[i] = &out[i * kRows];
    }
    std::vector<float> scratch(kRowTile * cols);
    for (const int size : kBatchSizes) {
        std::ranges::fill(out, NAN);
        const int cut = size % 4 * kRowTile;  // The rows are two tasks.
        for (int first = 0; first < kInputs; first += size) {
            for (const auto& [begin, end] : {std::pair{0, cut}, {cut, kRows}}) {
                const int count = std::min(size, kInputs - first);
                best_kernels().matmul({matrix, begin, end, format, count, &inputs[first], &outputs[first]},
                                      traits, scratch.data());
            }
        }
        write_floats(out);
    }
}
