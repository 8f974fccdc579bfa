#include "runtime/host_matmuls.h"

#include <set>

#include "core/checks.h"
#include "core/threads.h"
#include "runtime/backends.h"

namespace pydflash {
namespace {

// For more rows, copying the weights to the GPU takes less time than the CPU's arithmetic.
constexpr int kMostCpuRows = 32;

// Enough decoded rows to fill a large GPU.
constexpr size_t kMostBufferBytes = 64 << 20;

DecodedRows decoded_shape(const Matrix& matrix, int rows) {
    return best_kernels().decode_rows(matrix, 0, rows, nullptr);
}

}  // namespace

bool HostMatmuls::takes(const Matrix& matrix) {
    return ggml_is_quantized(matrix.type) &&
           cpu_activation_format(matrix.type, cpu_traits()) == kByteActivations;
}

WeightStream::Sizes HostMatmuls::stream_sizes(std::span<const Matrix> matrices, int max_rows) {
    WeightStream::Sizes sizes{.buffer_bytes = 0, .inputs = max_rows, .cols = 0};
    for (const Matrix& matrix : matrices) {
        const size_t bytes = std::min(kMostBufferBytes, decoded_shape(matrix, matrix.rows).bytes());
        sizes.buffer_bytes = std::max({sizes.buffer_bytes, bytes, decoded_shape(matrix, 1).bytes()});
        sizes.cols = std::max(sizes.cols, matrix.cols);
    }
    return sizes;
}

HostMatmuls::HostMatmuls(Executor& executor, const Program& program, int n_threads)
    : executor_(executor), program_(program), n_threads_(n_threads) {
    std::vector<Matrix> matrices;
    size_t most_outputs = 0;
    for (int place = 0; place < std::ssize(program.launches); place++) {
        const auto* matmul = std::get_if<MatmulLaunch>(&program.launches[place]);
        if (!matmul || !matmul->runs_from_host()) continue;
        places_.push_back(place);
        size_t outputs = 0;
        for (const Segment& segment : matmul->segments) outputs += matrices.emplace_back(segment.matrix).rows;
        most_outputs = std::max(most_outputs, outputs);
    }
    sizes_ = stream_sizes(matrices, program.max_rows);
    stream_ = executor.weight_stream(sizes_);
    inputs_.resize(kMostCpuRows * sizes_.cols);
    rounded_.resize(inputs_.size() / kRunColumns);
    outputs_.resize(kMostCpuRows * most_outputs);

    on_cpu_.max_rows = on_cpu_.round_rows = kMostCpuRows;
    for (int index = 0; index < std::ssize(places_); index++) {
        MatmulLaunch own;
        float* out = outputs_.data();
        for (const Segment& segment : launch(index).segments) {
            const int rows = segment.matrix.rows;
            own.segments.push_back({.matrix = segment.matrix,
                                    .format = kByteActivations,
                                    .activations = rounded_.data(),
                                    .out = {out, rows, rows}});
            out += kMostCpuRows * rows;
        }
        on_cpu_.launches.push_back(own);
    }
    cpu_ = CpuExecutor(n_threads, cpu_traits()).load(on_cpu_, 0);
    compare_both_ways();
}

const MatmulLaunch& HostMatmuls::launch(int index) const {
    return std::get<MatmulLaunch>(program_.launches[places_[index]]);
}

void HostMatmuls::run(int index, int rows) {
    if (rows <= kMostCpuRows) return run_on_cpu(index, rows);
    const std::vector<Segment>& segments = launch(index).segments;
    stream_->set_inputs(segments[0].x, rows, segments[0].matrix.cols);
    for (const Segment& segment : segments) stream(segment);
}

// The rows of an input and of a result follow each other without a gap.
void HostMatmuls::run_on_cpu(int index, int rows) {
    const std::vector<Segment>& segments = launch(index).segments;
    const int values = rows * segments[0].matrix.cols;
    executor_.download(inputs_.data(), segments[0].x.data, sizeof(float) * values);
    executor_.wait();
    best_kernels().round_to_bytes(inputs_.data(), values, rounded_.data());
    cpu_->run({.rows = {0, rows}, .round_rows = rows}, index, index + 1);
    const std::vector<Segment>& results = std::get<MatmulLaunch>(on_cpu_.launches[index]).segments;
    for (size_t i = 0; i < segments.size(); i++)
        executor_.upload(segments[i].out.data, results[i].out.data,
                         sizeof(float) * rows * segments[i].matrix.rows);
}

void HostMatmuls::stream(const Segment& segment) {
    constexpr int kTile = DecodedRows::kTileRows;
    const Matrix& matrix = segment.matrix;
    const size_t tile_bytes = decoded_shape(matrix, kTile).bytes();
    const int tiles = (matrix.rows - 1) / kTile + 1,
              parts = (tiles - 1) / (sizes_.buffer_bytes / tile_bytes) + 1;
    for (int part = 0; part < parts; part++) {
        const int first = int64_t{tiles} * part / parts * kTile;
        const int end = std::min<int>(matrix.rows, int64_t{tiles} * (part + 1) / parts * kTile);
        uint32_t* buffer = stream_->next_buffer();
        DecodedRows decoded = decoded_shape(matrix, end - first);
        decoded.data = buffer;
        parallel_ranges(decoded.tiles(), n_threads_, [&](int first_tile, int end_tile, int) {
            best_kernels().decode_rows(matrix, first + first_tile * kTile,
                                       std::min(end, first + end_tile * kTile),
                                       buffer + first_tile * tile_bytes / sizeof(uint32_t));
        });
        stream_->multiply(decoded, segment.out.data + first, segment.out.row_stride);
    }
}

// The text would else depend on a pass's width. It differs on a CPU that has no fused multiply-add.
void HostMatmuls::compare_both_ways() {
    const int rows = std::min(program_.round_rows, 3);
    std::set<ggml_type> compared;
    for (int index = 0; index < std::ssize(places_); index++) {
        const std::vector<Segment>& segments = launch(index).segments;
        const size_t known = compared.size();
        for (const Segment& segment : segments) compared.insert(segment.matrix.type);
        if (compared.size() == known) continue;

        std::vector<float> values(rows * segments[0].matrix.cols);
        for (size_t i = 0; i < values.size(); i++) values[i] = std::sin(0.37f * i * i);
        executor_.upload(segments[0].x.data, values.data(), sizeof(float) * values.size());
        run_on_cpu(index, rows);
        stream_->set_inputs(segments[0].x, rows, segments[0].matrix.cols);
        const std::vector<Segment>& expected = std::get<MatmulLaunch>(on_cpu_.launches[index]).segments;
        for (size_t i = 0; i < segments.size(); i++) {
            const size_t count = rows * segments[i].matrix.rows;
            const std::vector<float> zeros(count);
            executor_.upload(segments[i].out.data, zeros.data(), sizeof(float) * count);
            stream(segments[i]);
            const float *found = executor_.fetch(segments[i].out.data, count), *wanted = expected[i].out.data;
            const auto same = [](float a, float b) { return a == b || (a != a && b != b); };
            require<Unsupported>(std::equal(found, found + count, wanted, same),
                                 "this CPU and the GPU round its ", type_name(segments[i].matrix.type),
                                 " weights in host memory differently");
        }
    }
}

}  // namespace pydflash
