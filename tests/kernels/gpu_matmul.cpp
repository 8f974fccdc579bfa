// Usage: gpu_matmul TYPE...
//
// For each type and some awkward shapes, prints: the type, the shape, the number of results whose bits depend
// on the width of the pass, our relative error against float64, and that of ggml's way of rounding
// activations.
#include <cmath>
#include <cstdio>

#include "matmul_rig.h"

using namespace pydflash;

namespace {

constexpr int kRows = 333;
constexpr int kCheckedRows = 12;  // against float64
constexpr int kWidths[] = {1, 7, 16, 31, 33, 64, 65, 200, 257};

// ggml's CUDA backend rounds activations to bytes with a scale for 32, or to the type of 16-bit weights. It
// overflows where a scale or a float16 does, which this leaves out.
std::vector<float> rounded_as_in_ggml(ggml_type weights, std::span<const float> x) {
    std::vector<float> rounded(x.begin(), x.end());
    if (!ggml_is_quantized(weights)) {
        const int bits = weights == GGML_TYPE_F32 ? 24 : weights == GGML_TYPE_BF16 ? 8 : 11;
        for (float& value : rounded) {
            int exponent;
            const float fraction = std::frexp(value, &exponent);
            value = std::ldexp(std::rint(std::ldexp(fraction, bits)), exponent - bits);
        }
        return rounded;
    }
    for (size_t first = 0; first < x.size(); first += 32) {
        float step = 0;
        for (float value : x.subspan(first, 32)) step = std::max(step, std::abs(value) / 127);
        for (size_t i = first; i < first + 32; i++) rounded[i] = std::rint(x[i] / step) * step;
    }
    return rounded;
}

void check(std::shared_ptr<Executor> executor, const char* name, std::vector<MatmulRig::Weights> weights,
           MatmulRig::Shape shape) {
    std::mt19937 random(1);
    const int cols = shape.cols, input_width = shape.inputs() * cols, experts = std::max(1, shape.experts);
    for (MatmulRig::Weights& own : weights)
        own.bytes = random_weights(own.type, own.rows * experts, cols, random);
    std::vector<float> inputs = normal_values(kRows * input_width, 1, random), choices(kRows * shape.used);
    for (size_t i = 0; i < inputs.size(); i++) {
        const int row = i / input_width;
        inputs[i] *= row % 4 == 1 ? 1e7f : row % 4 == 2 ? 1e-9f : row % 4 == 3 && i % cols < 32 ? 1e5f : 1;
    }
    for (float& choice : choices) choice = std::min(random() % experts, random() % experts);

    MatmulRig rig(executor, weights, shape);
    rig.set(kRows, inputs.data(), choices.data());
    rig.run(kRows);
    const std::vector<float> wide = rig.results(kRows);
    int different = 0;
    for (int rows : kWidths) {
        const int first = kRows - rows;
        rig.set(rows, &inputs[first * input_width], &choices[first * shape.used]);
        rig.run(rows);
        const std::vector<float> narrow = rig.results(rows);
        for (size_t i = 0; i < narrow.size(); i++) different += narrow[i] != wide[first * rig.width() + i];
    }

    double worst = 0, worst_of_ggml = 0;
    std::vector<float> decoded(cols);
    for (int row = 0; row < kCheckedRows; row++) {
        const float* found = &wide[row * rig.width()];
        double norm = 0, error = 0, error_of_ggml = 0;
        for (const MatmulRig::Weights& own : weights) {
            for (int choice = 0; choice < shape.used; choice++) {
                const std::span<const float> x(&inputs[row * input_width + choice % shape.inputs() * cols],
                                               cols);
                const std::vector<float> rounded = rounded_as_in_ggml(own.type, x);
                const size_t first = choices[row * shape.used + choice] * own.rows;
                for (int i = 0; i < own.rows; i++, found++) {
                    const uint8_t* bytes = &own.bytes[(first + i) * ggml_row_size(own.type, cols)];
                    if (own.type == GGML_TYPE_F32) {
                        std::memcpy(decoded.data(), bytes, sizeof(float) * cols);
                    } else {
                        ggml_get_type_traits(own.type)->to_float(bytes, decoded.data(), cols);
                    }
                    double exact = 0, of_ggml = 0;
                    for (int col = 0; col < cols; col++) {
                        exact += static_cast<double>(decoded[col]) * x[col];
                        of_ggml += static_cast<double>(decoded[col]) * rounded[col];
                    }
                    norm += exact * exact;
                    error += std::pow(*found - exact, 2);
                    error_of_ggml += std::pow(of_ggml - exact, 2);
                }
            }
        }
        worst = std::isnan(error) ? INFINITY : std::max(worst, std::sqrt(error / norm));
        worst_of_ggml = std::max(worst_of_ggml, std::sqrt(error_of_ggml / norm));
    }
    std::printf("%s %s %d %.3g %.3g\n", ggml_type_name(weights[0].type), name, different, worst,
                worst_of_ggml);
    std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) {
    const std::shared_ptr<Executor> executor = make_executor(find_device("cuda"), 1);
    for (int i = 1; i < argc; i++) {
        const ggml_type type = type_named(argv[i]);
        const int odd_cols = 768 + std::max<int>(8, ggml_blck_size(type));
        check(executor, "odd", {{type, 301}}, {odd_cols, kRows});
        check(executor, "long", {{type, 144}}, {5120, kRows});
        check(executor, "mixed", {{type, 400}, {GGML_TYPE_IQ3_S, 48}, {GGML_TYPE_Q6_K, 130}}, {1024, kRows});
        check(executor, "experts", {{type, 80}, {type, 144}}, {1024, kRows, 6, 3});
        check(executor, "own-inputs", {{type, 160}}, {768, kRows, 40, 2, true});
    }
}
