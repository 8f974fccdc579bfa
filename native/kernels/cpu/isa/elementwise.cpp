// Runs a fused kernel's steps on a tile of a row, which stays in the L1 cache.
#include "kernels/cpu/isa/vectors.h"
#include "kernels/functions.h"
#include "kernels/scoring.h"

namespace pydflash::PYDFLASH_ISA {
namespace {

float sum_of(const float* v, int count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++) sum += v[i];
    return sum;
}

void scale(float* v, int count, float factor) {
    for (int i = 0; i < count; i++) v[i] *= factor;
}

void softmax(float* v, int width) {
    float top = -INFINITY;
    for (int i = 0; i < width; i++) top = max(top, v[i]);
    for (int i = 0; i < width; i++) v[i] = power_of_two(kLog2E * (v[i] - top));
    scale(v, width, 1 / sum_of(v, width));
}

void rms_norm(float* v, int width, float epsilon) {
    scale(v, width, 1 / sqrtf(dot(v, v, width) / width + epsilon));
}

void layer_norm(float* v, int width, float epsilon) {
    const float mean = sum_of(v, width) / width;
    for (int i = 0; i < width; i++) v[i] -= mean;
    rms_norm(v, width, epsilon);
}

void divide_by_sum(float* v, int width, params::Normalize bounds) {
    scale(v, width, 1 / max(sum_of(v, width) + bounds.epsilon, bounds.floor));
}

void argsort(float* v, int width, Key* keys) {
    for (int i = 0; i < width; i++) keys[i] = make_key(v[i], i);
    for (int i = 0; i < width; i++) {
        int rank = 0;
        for (int j = 0; j < width; j++) rank += keys[j] > keys[i];
        v[rank] = i;
    }
}

template <int kStep>
void rotate(float* __restrict a, float* __restrict b, const float* angles, int pairs) {
    for (int i = 0; i < pairs; i++) {
        const float x = a[kStep * i], y = b[kStep * i], cos = angles[i], sin = angles[pairs + i];
        a[kStep * i] = x * cos - y * sin, b[kStep * i] = x * sin + y * cos;
    }
}

void rope(float* v, int, params::Rope how, const float* angles) {
    how.neighbours ? rotate<2>(v, v + 1, angles, how.pairs) : rotate<1>(v, v + how.pairs, angles, how.pairs);
}

void hadamard(float* v, int width) {
    for (int half = 1; half < width; half *= 2) {
        for (int first = 0; first < width; first += 2 * half) {
            for (int i = first; i < first + half; i++) {
                const float a = v[i], b = v[i + half];
                v[i] = a + b, v[i + half] = a - b;
            }
        }
    }
    scale(v, width, 1 / sqrtf(width));
}

class RowTile {
public:
    RowTile(const Worker& worker, int row, int first, int count)
        : worker_(worker),
          own_(worker.batch.row(row)),
          row_(row),
          first_(first),
          count_(count),
          v_(worker.scratch),
          x_(v_ + kMaxVectorWidth) {}

    void run(const Step& step) {
        float* __restrict v = v_, * __restrict x = x_;
        const int count = count_, width = step.width;
        if (op_traits(step.op).binary) read(step.x, x);
        switch (step.op) {
            case Op::kLoad: return read(step.x, v);
            case Op::kEmbedding:
                widen(worker_.batch.embedding(step, row_), step.embedding.table.type,
                      step.embedding.table.cols, x);
                return void(__builtin_memcpy(v, x + first_, count * sizeof(float)));
            case Op::kAngles:
                for (int i = 0; i < count; i++) v[i] = rope_angle(step, own_, first_ + i);
                return;
            case Op::kGather: return gather(step, v);
            case Op::kSumVectors: return sum_vectors(step, v);
            case Op::kBlockConv: return block_conv(step, v);
            case Op::kMergePartitions:
                return each_stretch(width, [&](int head, int column, int at, int length) {
                    merge_partitions(step, head, column, v + at, length);
                });

            case Op::kAddExpertBias: read_expert_biases(step, x); [[fallthrough]];
            case Op::kAdd:
                for (int i = 0; i < count; i++) v[i] += x[i];
                return;
            case Op::kGate:
                clamp_gate(step.gate, v, x, count);
                activate(step.gate.function, v, count);
                [[fallthrough]];
            case Op::kMultiply:
                for (int i = 0; i < count; i++) v[i] *= x[i];
                return;
            case Op::kDivide:
                for (int i = 0; i < count; i++) v[i] /= x[i];
                return;
            case Op::kAffine:
                for (int i = 0; i < count; i++) v[i] = step.affine.factor * v[i] + step.affine.addend;
                return;
            case Op::kClamp:
                for (int i = 0; i < count; i++) v[i] = clamped(v[i], step.clamp.low, step.clamp.high);
                return;
            case Op::kActivate: return activate(step.function, v, count);

            case Op::kRmsNorm: return each_vector(v, width, rms_norm, step.norm.epsilon);
            case Op::kLayerNorm: return each_vector(v, width, layer_norm, step.norm.epsilon);
            case Op::kSoftmax: return each_vector(v, width, softmax);
            case Op::kNormalize: return each_vector(v, width, divide_by_sum, step.normalize);
            case Op::kArgsort: return each_vector(v, width, argsort, reinterpret_cast<Key*>(x));
            case Op::kRope: return each_vector(v, width, rope, step.rope, step.x.at(row_, 0));
            case Op::kHadamard: return each_vector(v, width, hadamard);

            case Op::kStore: return void(__builtin_memcpy(step.x.at(row_, first_), v, count * sizeof(float)));
            case Op::kStoreCache: {
                const Matrix& cells = step.store_cache.cells;
                uint8_t* cell = const_cast<uint8_t*>(cells.row(own_.cells[step.store_cache.cache]));
                narrow(v, count, cells.type, cell, first_);
                return keep_nans(v, count, cells.type, cell, first_);
            }
            case Op::kStoreActivations: return store_activations(step, v);
        }
    }

private:
    template <class F, class... Args>
    PYDFLASH_INLINE void each_vector(float* v, int width, F f, Args... args) const {
        for (int at = 0; at < count_; at += width) f(v + at, width, args...);
    }

    // Calls f(vector, column, place in the tile, length) for each stretch that lies in one vector of
    // `width`.
    template <class F>
    PYDFLASH_INLINE void each_stretch(int width, F f) const {
        for (int at = 0, vector = first_ / width, column = first_ % width; at < count_;
             vector++, column = 0) {
            const int length = min(count_ - at, width - column);
            f(vector, column, at, length);
            at += length;
        }
    }

    void read(const View& view, float* out) const {
        each_stretch(view.width, [&](int, int, int at, int length) {
            const float* from = view.at(row_, first_ + at);
            if (view.step) return void(__builtin_memcpy(out + at, from, length * sizeof(float)));
            for (int i = 0; i < length; i++) out[at + i] = *from;
        });
    }

    void gather(const Step& step, float* __restrict v) const {
        const int count = count_, size = step.indexed.count;
        read(step.y, v);
        if (step.x.width == size || step.x.stride == step.x.width) {
            const float* values = step.x.at(row_, 0);
            for (int i = 0; i < count; i++) v[i] = values[as_index(v[i], size)];
        } else {
            for (int i = 0; i < count; i++) v[i] = *step.x.at(row_, as_index(v[i], size));
        }
    }

    void sum_vectors(const Step& step, float* __restrict v) const {
        const int count = count_;
        for (int i = 0; i < count; i++) v[i] = 0;
        for (int j = 0; j < step.sum.count; j++) {
            const float* term = step.x.at(row_, j * step.width + first_);
            const float weight = step.y.data ? *step.y.at(row_, j) : 1;
            for (int i = 0; i < count; i++) v[i] += term[i] * weight;
        }
    }

    void block_conv(const Step& step, float* v) const {
        for (int i = 0; i < count_; i++) v[i] = 0;
        for (int tap = 0; tap < step.conv.taps && tap <= own_.depth; tap++) {
            const float *x = step.x.at(row_ - tap, first_), *by_group = step.y.at(row_, tap * step.y.width);
            const float* base = step.conv.base + tap * step.width + first_;
            each_stretch(step.conv.group, [&](int group, int, int at, int length) {
                for (int i = at; i < at + length; i++) v[i] += (base[i] + by_group[group]) * x[i];
            });
        }
    }

    void merge_partitions(const Step& step, int head, int column, float* __restrict v, int length) const {
        const BatchRow::Visible& visible = own_.visible[step.merge.mask];
        const auto entry = [&](int partition) {
            return step.x.at(row_, head * step.width) + partition * step.x.part_stride;
        };
        const float sink = step.y.data ? kLog2E * *step.y.at(0, head) : -INFINITY;
        float top = sink;
        for (int partition = visible.first_partition; partition < visible.end_partition; partition++)
            top = max(top, entry(partition)[step.width]);
        float weights = power_of_two(sink - top);
        for (int i = 0; i < length; i++) v[i] = 0;
        for (int partition = visible.first_partition; partition < visible.end_partition; partition++) {
            const float *partial = entry(partition), fade = power_of_two(partial[step.width] - top);
            weights += fade * partial[step.width + 1];
            for (int i = 0; i < length; i++) v[i] += fade * partial[column + i];
        }
        scale(v, length, 1 / weights);
    }

    void read_expert_biases(const Step& step, float* out) const {
        each_stretch(step.width, [&](int vector, int column, int at, int length) {
            const int expert = as_index(*step.y.at(row_, vector), step.indexed.count);
            __builtin_memcpy(out + at, step.x.at(0, expert * step.width + column), length * sizeof(float));
        });
    }

    // Writes values into a row of another type, from `column` on.
    void narrow(const float* values, int count, ggml_type type, uint8_t* row, int column) const {
        worker_.traits(type)->from_float(values, row + ggml_row_size(type, column), count);
    }

    // ggml's quantisers turn a NaN into a number. A cache's blocks all start with a float16 scale, which can
    // hold it.
    static void keep_nans(const float* values, int count, ggml_type type, uint8_t* row, int column) {
        constexpr uint16_t kHalfNan = 0x7e00;
        const int block = ggml_blck_size(type);
        for (int i = 0; block > 1 && i < count; i++) {
            if (values[i] != values[i])
                __builtin_memcpy(row + ggml_row_size(type, column + i / block * block), &kHalfNan,
                                 sizeof(kHalfNan));
        }
    }

    void store_activations(const Step& step, const float* v) const {
        const params::StoreActivations& to = step.activations;
        each_stretch(step.width, [&](int vector, int column, int at, int length) {
            const size_t index = static_cast<size_t>(row_) * to.vectors + vector;
            if (to.format == kByteActivations)
                return round_to_bytes(
                    v + at, length, reinterpret_cast<ByteRun*>(to.data) + (index * step.width + column) / 32);
            const auto type = static_cast<ggml_type>(to.format - kGgmlActivations);
            narrow(v + at, length, type, to.data + index * ggml_row_size(type, step.width), column);
        });
    }

    const Worker& worker_;
    const BatchRow& own_;
    const int row_, first_, count_;
    float *v_, *x_;
};

}  // namespace

void elementwise(const Worker& worker, const Step* steps, int size, int row, int first, int count) {
    RowTile tile(worker, row, first, count);
    for (int i = 0; i < size; i++) tile.run(steps[i]);
}

}  // namespace pydflash::PYDFLASH_ISA
