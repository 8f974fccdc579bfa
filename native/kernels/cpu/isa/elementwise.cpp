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
        if (step.op < Op::kAdd) return source(step);
        if (step.op < Op::kRmsNorm) return elementwise(step);
        if (step.op >= Op::kStore) return store(step);
        for (int at = 0; at < count_; at += step.width) on_vector(step, v_ + at);
    }

private:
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

    void source(const Step& step) {
        float* __restrict v = v_;
        const int count = count_;
        switch (step.op) {
            case Op::kLoad: return read(step.x, v);
            case Op::kEmbedding:
                widen(worker_.batch.embedding(step, row_), step.table.type, step.table.cols, x_);
                return void(__builtin_memcpy(v, x_ + first_, count * sizeof(float)));
            case Op::kAngles:
                for (int i = 0; i < count; i++) v[i] = rope_angle(step, own_, first_ + i);
                return;
            case Op::kGather:
                read(step.y, v);
                if (step.x.width == step.count || step.x.stride == step.x.width) {
                    const float* values = step.x.at(row_, 0);
                    for (int i = 0; i < count; i++) v[i] = values[as_index(v[i], step.count)];
                } else {
                    for (int i = 0; i < count; i++) v[i] = *step.x.at(row_, as_index(v[i], step.count));
                }
                return;
            case Op::kSumVectors:
                for (int i = 0; i < count; i++) v[i] = 0;
                for (int j = 0; j < step.count; j++) {
                    const float *term = step.x.at(row_, j * step.width + first_),
                                weight = step.y.data ? *step.y.at(row_, j) : 1;
                    for (int i = 0; i < count; i++) v[i] += term[i] * weight;
                }
                return;
            case Op::kBlockConv: return block_conv(step);
            default:
                return each_stretch(step.width, [&](int head, int column, int at, int length) {
                    merge_partitions(step, head, column, v + at, length);
                });
        }
    }

    void block_conv(const Step& step) {
        for (int i = 0; i < count_; i++) v_[i] = 0;
        for (int tap = 0; tap < step.count && tap <= own_.depth; tap++) {
            const float *x = step.x.at(row_ - tap, first_), *by_group = step.y.at(row_, tap * step.y.width);
            const float* base = reinterpret_cast<const float*>(step.table.row(tap)) + first_;
            each_stretch(step.kind, [&](int group, int, int at, int length) {
                for (int i = at; i < at + length; i++) v_[i] += (base[i] + by_group[group]) * x[i];
            });
        }
    }

    void merge_partitions(const Step& step, int head, int column, float* __restrict v, int length) const {
        const BatchRow::Visible& visible = own_.visible[step.kind];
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

    void elementwise(const Step& step) {
        float* __restrict v = v_, * __restrict x = x_;
        const int count = count_;
        const float a = step.a, b = step.b;
        if (step.op == Op::kAddExpertBias) {
            each_stretch(step.width, [&](int vector, int column, int at, int length) {
                const int expert = as_index(*step.y.at(row_, vector), step.count);
                __builtin_memcpy(x + at, step.x.at(0, expert * step.width + column), length * sizeof(float));
            });
        } else if (step.x.data) {
            read(step.x, x);
        }
        switch (step.op) {
            case Op::kGate:
                clamp_gate(step, v, x, count);
                activate(static_cast<Function>(step.kind), v, count);
                [[fallthrough]];
            case Op::kMultiply:
                for (int i = 0; i < count; i++) v[i] *= x[i];
                return;
            case Op::kDivide:
                for (int i = 0; i < count; i++) v[i] /= x[i];
                return;
            case Op::kAffine:
                for (int i = 0; i < count; i++) v[i] = a * v[i] + b;
                return;
            case Op::kClamp:
                for (int i = 0; i < count; i++) v[i] = clamped(v[i], a, b);
                return;
            case Op::kActivate: return activate(static_cast<Function>(step.kind), v, count);
            default:
                for (int i = 0; i < count; i++) v[i] += x[i];
        }
    }

    void on_vector(const Step& step, float* v) const {
        const int width = step.width;
        switch (step.op) {
            case Op::kLayerNorm: {
                const float mean = sum_of(v, width) / width;
                for (int i = 0; i < width; i++) v[i] -= mean;
                [[fallthrough]];
            }
            case Op::kRmsNorm: return scale(v, width, 1 / sqrtf(dot(v, v, width) / width + step.a));
            case Op::kSoftmax: return softmax(v, width);
            case Op::kNormalize: return scale(v, width, 1 / max(sum_of(v, width) + step.a, step.b));
            case Op::kArgsort: return argsort(v, width, reinterpret_cast<Key*>(x_));
            case Op::kRope:
                return step.kind ? rotate<2>(v, v + 1, step.x.at(row_, 0), step.count)
                                 : rotate<1>(v, v + step.count, step.x.at(row_, 0), step.count);
            default: return hadamard(v, width);
        }
    }

    void store(const Step& step) const {
        if (step.op == Op::kStore)
            return void(__builtin_memcpy(step.x.at(row_, first_), v_, count_ * sizeof(float)));
        uint8_t* data = static_cast<uint8_t*>(const_cast<void*>(step.table.data));
        const auto narrow = [&](ggml_type type, int at, int length, uint8_t* row, int column) {
            worker_.traits(type)->from_float(v_ + at, row + ggml_row_size(type, column), length);
        };
        if (step.op == Op::kStoreCache)
            return narrow(step.table.type, 0, count_, data + own_.cells[step.kind] * step.table.stride,
                          first_);
        each_stretch(step.width, [&](int vector, int column, int at, int length) {
            const size_t index = static_cast<size_t>(row_) * step.count + vector;
            if (step.kind == kByteActivations)
                return round_to_bytes(v_ + at, length,
                                      reinterpret_cast<ByteRun*>(data) + (index * step.width + column) / 32);
            const auto type = static_cast<ggml_type>(step.kind - kGgmlActivations);
            narrow(type, at, length, data + index * ggml_row_size(type, step.width), column);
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
