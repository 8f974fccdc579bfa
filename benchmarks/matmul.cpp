// Times one matmul on a GPU, with the rounding of its input. docs/benchmarks.md says how to build it.
//
// Usage: matmul TYPES OUTPUTS INPUTS ROWS [EXPERTS USED], where TYPES and ROWS are lists with commas.
// For each type and number of rows it prints microseconds, TFLOP/s, and GB/s of weights.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <sstream>

#include "../tests/kernels/matmul_rig.h"

using namespace pydflash;

namespace {

constexpr size_t kWeightBytes = 200 << 20;  // copies add up to this much, so that the cache cannot hold them
constexpr int kTimings = 5, kPassesEach = 3;

std::vector<std::string> items_of(const std::string& list) {
    std::vector<std::string> items;
    std::istringstream stream(list);
    for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
    return items;
}

double median_seconds(Executor& executor, MatmulRig& rig, int rows) {
    std::vector<double> seconds;
    rig.run(rows);
    for (int timing = 0; timing < kTimings; timing++) {
        executor.wait();
        const auto start = std::chrono::steady_clock::now();
        for (int pass = 0; pass < kPassesEach; pass++) rig.run(rows);
        executor.wait();
        seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
                          kPassesEach);
    }
    std::ranges::sort(seconds);
    return seconds[kTimings / 2];
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 5 && argc != 7)
        return std::fputs("usage: matmul TYPES OUTPUTS INPUTS ROWS [EXPERTS USED]\n", stderr), 2;
    const int outputs = std::stoi(argv[2]);
    std::vector<int> widths;
    for (const std::string& rows : items_of(argv[4])) widths.push_back(std::stoi(rows));
    MatmulRig::Shape shape{std::stoi(argv[3]), std::ranges::max(widths)};
    if (argc == 7) {
        shape.experts = std::stoi(argv[5]);
        shape.used = std::stoi(argv[6]);
    }
    const int experts = std::max(1, shape.experts);

    std::mt19937 random(1);
    const std::vector<float> inputs =
        normal_values(static_cast<size_t>(shape.max_rows) * shape.cols, 1, random);
    std::vector<float> choices(shape.max_rows * shape.used);
    for (float& choice : choices) choice = random() % experts;

    const std::shared_ptr<Executor> executor = make_executor(find_device("cuda"), 1);
    for (const std::string& name : items_of(argv[1])) {
        const ggml_type type = type_named(name);
        const MatmulRig::Weights weights{type, outputs,
                                         random_weights(type, outputs * experts, shape.cols, random)};
        shape.repeats = std::clamp<int>(kWeightBytes / weights.bytes.size(), 8, 32);
        MatmulRig rig(executor, {weights}, shape);
        rig.set(shape.max_rows, inputs.data(), choices.data());
        std::printf("%-8s %d x %d", ggml_type_name(type), outputs, shape.cols);
        for (int rows : widths) {
            const double seconds = median_seconds(*executor, rig, rows) / shape.repeats;
            const double share = std::min(1.0, 1.0 * rows * shape.used / experts);
            std::printf(" | %d: %.1f us %.0f TF %.0f GB/s", rows, 1e6 * seconds,
                        2e-12 * rows * shape.used * outputs * shape.cols / seconds,
                        1e-9 * share * weights.bytes.size() / seconds);
        }
        std::puts("");
        std::fflush(stdout);
    }
}
