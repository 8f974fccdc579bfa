// The matmul for float32 and odd shapes, without tensor cores. A warp takes one row of a matrix and up to 8
// vectors. In a part of split-K, each lane sums its runs of 8 columns in order, and then the warp adds its
// lanes.
#include "kernels/cuda/pass/any_row.cuh"
#include "kernels/cuda/pass/matmul.cuh"

namespace pydflash::cuda {
namespace {

// Every eighth vector that chose an expert leads a group. A whole warp finds that of `leader`, whose size
// is 0 if it leads none.
__device__ __forceinline__ ExpertGroup find_group(const Choices& choices, int vectors, int leader) {
    ExpertGroup group{choices.expert(leader), 0, leader};
    int before = 0;
    for (int first = 0; first < vectors && group.size < 8; first += 32) {
        const int vector = first + lane_id();
        const bool same = vector < vectors && choices.expert(vector) == group.expert;
        before += __popc(__ballot_sync(kAllLanes, same && vector < leader));
        for (uint32_t left = __ballot_sync(kAllLanes, same && vector >= leader); left && group.size < 8;
             left &= left - 1) {
            if (lane_id() % 8 == group.size++) group.member = first + __ffs(left) - 1;
        }
    }
    if (before % 8) group.size = 0;
    return group;
}

constexpr int kWarps = 8, kVectors = 8, kMaxSplit = 8;

struct Args {
    Segment segments[kMaxSegments];
    const Batch* batch;
    Choices choices;
    int most_rows, count, split, sweeps;
    int parts_each;  // that a warp adds up: one or all
};

__global__ void __launch_bounds__(32 * kWarps) float_matmul(const __grid_constant__ Args args) {
    const Choices& choices = args.choices;
    const int sweep = blockIdx.x % args.sweeps, first_part = blockIdx.y;
    const int vectors = min(args.batch->rows.size, args.most_rows) * choices.used;
    const int first_vector = sweep * (choices.experts ? 1 : kVectors);
    int row = blockIdx.x / args.sweeps * kWarps + warp_id(), index = 0;
    while (index < args.count && row >= args.segments[index].out.width)
        row -= args.segments[index++].out.width;
    if (index == args.count || first_vector >= vectors) return;

    const Segment& segment = args.segments[index];
    const Matrix& matrix = segment.resident();
    const auto start = [&](int part) {
        return min(matrix.cols, first_chunk(ceil_div(matrix.cols, kChunk), part, args.split) * kChunk);
    };
    if (const int col = start(first_part) + 8 * lane_id();
        !choices.experts && matrix.type == GGML_TYPE_F32 && col < matrix.cols)
        prefetch_l2(matrix.row(row) + sizeof(float) * col);
    pdl_wait_and_trigger();

    const int size = min(kVectors, vectors - first_vector);
    const ExpertGroup group = choices.experts
                                  ? find_group(choices, vectors, first_vector)
                                  : ExpertGroup{0, size, first_vector + min(lane_id() % 8, size - 1)};
    if (!group.size) return;
    const float* own_input =
        segment.x.at(group.member / choices.used,
                     choices.input_per_expert ? group.member % choices.used * matrix.cols : 0);
    const uint8_t* inputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; i++)
        inputs[i] = reinterpret_cast<const uint8_t*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_input), i));

    const uint8_t* weights =
        matrix.row(static_cast<int64_t>(choices.place(group.expert)) * segment.out.width + row);
    const bool whole_runs = matrix.cols % 8 == 0;  // then inputs start on 16 bytes, too
    float total = 0;                               // in lane i, of vector i
    for (int part = first_part; part < first_part + args.parts_each; part++) {
        float sums[kVectors] = {};
        for (int col = start(part) + 8 * lane_id(), end = start(part + 1); col < end; col += kChunk) {
            Eight w;
            if (matrix.type == GGML_TYPE_F32) {
                load_run(weights, GGML_TYPE_F32, col, matrix.cols, w.v);
            } else {
                w = read_eight(matrix.type, weights, col, matrix.cols);
            }
            const auto add = [&](int i, auto read) {
                float x[8];
                read(inputs[i], x);
#pragma unroll
                for (int j = 0; j < 8; j++) sums[i] = fmaf(w.v[j], x[j], sums[i]);
            };
            const auto whole = [&](const uint8_t* input, float* x) {
                load_whole_run<8>(input, GGML_TYPE_F32, col, x);
            };
            const auto checked = [&](const uint8_t* input, float* x) {
                load_run(input, GGML_TYPE_F32, col, matrix.cols, x);
            };
            if (whole_runs && group.size == 1) {
                add(0, whole);
            } else if (whole_runs) {
#pragma unroll
                for (int i = 0; i < kVectors; i++) add(i, whole);
            } else {
#pragma unroll
                for (int i = 0; i < kVectors; i++) add(i, checked);
            }
        }
#pragma unroll
        for (int i = 0; i < kVectors; i++) {
            const float sum = warp_sum(sums[i]);
            if (lane_id() == i) total += sum;
        }
    }
    if (lane_id() < group.size)
        segment.out.data[first_part * segment.out.part_stride +
                         static_cast<size_t>(group.member) * segment.out.width + row] = total;
}

int all_rows(const MatmulLaunch& product) {
    int rows = 0;
    for (const Segment& segment : product.segments)
        rows += segment.matrix.rows / std::max(1, product.experts);
    return rows;
}

}  // namespace

int float_split_k(const Queue& queue, const MatmulLaunch& product) {
    const int chunks = ceil_div(product.segments[0].matrix.cols, kChunk);
    return std::clamp(16 * queue.sms / (all_rows(product) * product.used), 1, std::min(kMaxSplit, chunks));
}

void launch_float_matmul(const Target& target, const MatmulLaunch& launch) {
    Args args{.batch = target.batch,
              .choices = Choices::of(launch),
              .most_rows = target.rows,
              .split = launch.split,
              .sweeps = launch.experts ? target.rows * launch.used : ceil_div(target.rows, kVectors),
              .parts_each = adds_parts(launch) ? launch.split : 1};
    for (const Segment& segment : launch.segments) args.segments[args.count++] = segment;
    target.queue.launch(
        float_matmul, dim3(ceil_div(all_rows(launch), kWarps) * args.sweeps, launch.split / args.parts_each),
        32 * kWarps, 0, args);
}

}  // namespace pydflash::cuda
