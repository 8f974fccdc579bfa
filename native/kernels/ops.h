// The ops of a fused elementwise kernel. docs/architecture.md says how to add one.
#pragma once

#include "kernels/views.h"

namespace pydflash {

// Float32 values of each row, as vectors of `width`: a hidden state is one vector, and queries are one a
// head.
struct View {
    float* data = nullptr;
    int64_t row_stride = 0;  // 0 for weights, which all rows share
    int width = 1;
    int stride = 0;  // between vectors; 0 repeats one
    int step = 1;    // inside a vector; 0 repeats one value
    int parts = 1;   // a matmul with split-K leaves partial sums, which its readers add up in order
    int64_t part_stride = 0;

    PYDFLASH_INLINE float* at(int row, int element) const {
        const int vector = element / width;
        return data + row * row_stride + vector * stride + (element - vector * width) * step;
    }
};

// What a step does to the values `v` that pass through a fused kernel. `x` and `y` are its other inputs.
enum class Op : uint8_t {
    kLoad,             // v = x
    kEmbedding,        // v = a table's row
    kAngles,           // v = RoPE's cosines and then its sines of position * x
    kGather,           // v = x[y]
    kSumVectors,       // v = the sum of the vectors of x, each times its y if there is one
    kBlockConv,        // v = DFlash2's convolution of x along a block's rows, with taps of y + base
    kMergePartitions,  // v = attention's partial results x as one, with the heads' sinks y if there are any

    kAdd,            // v + x
    kMultiply,       // v * x
    kDivide,         // v / x
    kAddExpertBias,  // v + x[y], where y holds each vector's expert
    kAffine,         // factor * v + addend
    kClamp,
    kActivate,  // function(v)
    kGate,      // function(v) * x

    kRmsNorm,
    kLayerNorm,
    kSoftmax,
    kNormalize,  // v / max(sum(v) + epsilon, floor)
    kArgsort,    // the indices, largest value first
    kRope,       // turns pairs of values by the angles x
    kHadamard,

    kStore,             // x = v
    kStoreCache,        // to the row's cell in a KV cache
    kStoreActivations,  // rounded, as the input of a matmul
};

struct OpTraits {
    enum Class : uint8_t {
        kSource,       // starts a fused kernel
        kElementwise,  // works on each value by itself
        kVector,       // works on each vector of Step::width, so one thread block must hold that
        kStore,        // leaves v as it is
    };

    const char* name;
    Class op_class;
    bool binary = false;    // x has a value for each of v, or is broadcast to that
    bool commutes = false;  // v and x may change places
};

PYDFLASH_INLINE constexpr OpTraits op_traits(Op op) {
    switch (op) {
        case Op::kLoad: return {"load", OpTraits::kSource};
        case Op::kEmbedding: return {"embedding", OpTraits::kSource};
        case Op::kAngles: return {"angles", OpTraits::kSource};
        case Op::kGather: return {"gather", OpTraits::kSource};
        case Op::kSumVectors: return {"sum_vectors", OpTraits::kSource};
        case Op::kBlockConv: return {"block_conv", OpTraits::kSource};
        case Op::kMergePartitions: return {"merge_partitions", OpTraits::kSource};
        case Op::kAdd: return {"add", OpTraits::kElementwise, /*binary=*/true, /*commutes=*/true};
        case Op::kMultiply: return {"multiply", OpTraits::kElementwise, /*binary=*/true, /*commutes=*/true};
        case Op::kDivide: return {"divide", OpTraits::kElementwise, /*binary=*/true};
        case Op::kAddExpertBias: return {"add_expert_bias", OpTraits::kElementwise};
        case Op::kAffine: return {"affine", OpTraits::kElementwise};
        case Op::kClamp: return {"clamp", OpTraits::kElementwise};
        case Op::kActivate: return {"activate", OpTraits::kElementwise};
        case Op::kGate: return {"gate", OpTraits::kElementwise, /*binary=*/true};
        case Op::kRmsNorm: return {"rms_norm", OpTraits::kVector};
        case Op::kLayerNorm: return {"layer_norm", OpTraits::kVector};
        case Op::kSoftmax: return {"softmax", OpTraits::kVector};
        case Op::kNormalize: return {"normalize", OpTraits::kVector};
        case Op::kArgsort: return {"argsort", OpTraits::kVector};
        case Op::kRope: return {"rope", OpTraits::kVector};
        case Op::kHadamard: return {"hadamard", OpTraits::kVector};
        case Op::kStore: return {"store", OpTraits::kStore};
        case Op::kStoreCache: return {"store_cache", OpTraits::kStore};
        case Op::kStoreActivations: return {"store_activations", OpTraits::kStore};
    }
    return {};
}

enum class Function {
    kSilu,
    kSigmoid,
    kTanh,
    kRelu,
    kGelu,
    kGeluErf,
    kGeluQuick,
    kSoftplus,
    kExp,
    kSquare,
    kSqrt
};

enum class EmbeddingIndex { kToken, kPosition, kImageRow };

// The parameters of the ops that have any.
namespace params {

struct Embedding {
    Matrix table;
    EmbeddingIndex index;
    int on_host;  // its place in Program::embeddings, or -1 if the device reads the table itself
};

struct Angles {
    int pairs;
    float gain;     // of the cosines and sines
    bool has_axes;  // x goes on with the axis of BatchRow::rope that each frequency reads
};

struct Indexed {
    int count;  // of the values or the experts that an index can name
};

struct SumVectors {
    int count;
};

struct BlockConv {
    const float* base;  // [taps, width]
    int taps;
    int group;  // channels that share a value of y
};

struct MergePartitions {
    int mask;

    // Rows from Batch::split_rows on are merged already, and lie here.
    float* merged;
    int64_t merged_stride;
};

struct Affine {
    float factor, addend;
};

struct Clamp {
    float low, high;
};

struct Gate {
    enum Clamping : uint8_t {
        kNone,
        kClamped,         // v to at most `limit`, and x to -limit..limit, before the function
        kClampedPlusOne,  // the same, and then 1 is added to x
    };

    Function function;
    Clamping clamping;
    float limit;
};

struct Norm {
    float epsilon;
};

struct Normalize {
    float epsilon, floor;
};

struct Rope {
    int pairs;        // the values after those stay as they are
    bool neighbours;  // a pair is two neighbours, and not a value from each half
};

struct StoreCache {
    Matrix cells;
    int cache;
    int value_columns;  // the first so many are read as values, for which a GPU keeps only finite numbers
};

struct StoreActivations {
    uint8_t* data;
    int format;   // the device's own
    int vectors;  // of Step::width, in a row
};

}  // namespace params

// An op with its inputs and parameters. It is plain data, which a GPU reads too. graph/ops.h makes them.
struct Step {
    Op op = Op::kLoad;
    int width = 0;  // of its vectors
    View x, y;

    union {
        params::Embedding embedding{};
        params::Angles angles;
        params::Indexed indexed;  // kGather and kAddExpertBias
        params::SumVectors sum;
        params::BlockConv conv;
        params::MergePartitions merge;
        params::Affine affine;
        params::Clamp clamp;
        Function function;  // kActivate
        params::Gate gate;
        params::Norm norm;  // kRmsNorm and kLayerNorm
        params::Normalize normalize;
        params::Rope rope;
        params::StoreCache store_cache;
        params::StoreActivations activations;
    };

    PYDFLASH_INLINE bool is(OpTraits::Class op_class) const { return op_traits(op).op_class == op_class; }
};

}  // namespace pydflash
