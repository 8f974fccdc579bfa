// Matmuls of one input, as a program of their own on a device.
#pragma once

#include <ggml.h>

#include <cstring>
#include <numeric>
#include <random>
#include <string>

#include "compile/schedule.h"

namespace pydflash {

inline ggml_type type_named(const std::string& name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        if (strcasecmp(ggml_type_name(static_cast<ggml_type>(type)), name.c_str()) == 0)
            return static_cast<ggml_type>(type);
    }
    throw std::invalid_argument("there is no type " + name);
}

inline std::vector<float> normal_values(size_t count, float deviation, std::mt19937& random) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(count);
    for (float& value : values) value = normal(random);
    return values;
}

// Quantising is slow, so rows are pieced together from a few hundred random blocks.
inline std::vector<uint8_t> random_weights(ggml_type type, size_t rows, int cols, std::mt19937& random) {
    constexpr int kPool = 1 << 14;
    const std::vector<float> values = normal_values(kPool, 0.02f, random), importance(kPool, 1);
    std::vector<uint8_t> pool(ggml_row_size(type, kPool)), weights(rows * ggml_row_size(type, cols));
    ggml_quantize_chunk(type, values.data(), pool.data(), 0, 1, kPool, importance.data());
    const size_t piece = ggml_row_size(type, std::gcd(cols, 256)), pieces = pool.size() / piece;
    for (size_t at = 0; at < weights.size(); at += piece)
        std::memcpy(&weights[at], &pool[random() % pieces * piece], piece);
    return weights;
}

class MatmulRig {
public:
    struct Weights {
        ggml_type type;
        int rows;  // of one expert
        std::vector<uint8_t> bytes;
    };

    struct Shape {
        int cols, max_rows;
        int experts = 0, used = 1;
        bool input_per_expert = false;
        int repeats = 1;  // copies of the weights, which run one after another

        int inputs() const { return input_per_expert ? used : 1; }
    };

    MatmulRig(std::shared_ptr<Executor> executor, const std::vector<Weights>& weights, Shape shape)
        : executor_(executor), shape_(shape) {
        for (const Weights& matrix : weights) width_ += matrix.rows * shape.used;
        inputs_ = floats(shape.inputs() * shape.cols);
        choices_ = floats(shape.used);
        outputs_ = floats(width_);

        RowGraph graph(*executor, 1);
        const Value input = graph.input(inputs_.get(), shape.inputs() * shape.cols).in_vectors_of(shape.cols);
        Value x = graph.source(ops::load(), shape.cols, shape.inputs(), input);
        std::vector<Value> results;
        for (int repeat = 0; repeat < shape.repeats; repeat++) {
            // Each copy waits for the one before it, as layers do: a load names a result that it does not
            // read.
            if (repeat) x = graph.source(ops::load(), x.width, x.count, input, results[0]);
            results.clear();
            for (const Weights& own : weights) {
                const Matrix matrix{graph.on_device(own.bytes.data(), own.bytes.size()), own.type,
                                    own.rows * std::max(1, shape.experts), shape.cols,
                                    ggml_row_size(own.type, shape.cols)};
                results.push_back(shape.experts ? graph.expert_matmul(matrix, shape.experts, x,
                                                                      graph.input(choices_.get(), shape.used))
                                                : graph.matmul(matrix, x));
            }
        }
        for (int offset = 0; const Value& result : results) {
            const Value read = graph.source(ops::load(), result.width, result.count, result);
            graph.output(read, outputs_.get() + offset, width_, /*needed_by_prefill=*/true);
            offset += result.size();
        }
        pass_.emplace(executor,
                      schedule(std::move(graph), std::min(kRoundRows, shape.max_rows), shape.max_rows));
    }

    int width() const { return width_; }  // of a row's results: each matrix's, for each chosen expert
    const Program& program() const { return pass_->scheduled().program; }

    void set(int rows, const float* inputs, const float* choices) {
        executor_->upload(inputs_.get(), inputs, sizeof(float) * rows * shape_.inputs() * shape_.cols);
        executor_->upload(choices_.get(), choices, sizeof(float) * rows * shape_.used);
    }

    void run(int rows) {
        Pass::Sequence sequence{.tokens = std::vector<int32_t>(rows),
                                .depths = std::vector<int32_t>(rows),
                                .prompt = rows > kRoundRows};
        std::iota(sequence.depths.begin(), sequence.depths.end(), 0);
        pass_->run({&sequence, 1});
    }

    std::vector<float> results(int rows) {
        const size_t count = static_cast<size_t>(rows) * width_;
        const float* values = executor_->fetch(outputs_.get(), count);
        return {values, values + count};
    }

private:
    static constexpr int kRoundRows = 64;

    std::shared_ptr<float> floats(size_t width) const {
        return std::static_pointer_cast<float>(executor_->allocate(sizeof(float) * shape_.max_rows * width));
    }

    std::shared_ptr<Executor> executor_;
    Shape shape_;
    int width_ = 0;
    std::shared_ptr<float> inputs_, choices_, outputs_;
    std::optional<Pass> pass_;
};

}  // namespace pydflash
