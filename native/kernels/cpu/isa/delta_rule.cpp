// The gated delta rule of one head, over a slot's tree.
#include "kernels/cpu/isa/vectors.h"
#include "kernels/functions.h"

namespace pydflash::PYDFLASH_ISA {
namespace {

// silu(conv(mixed)) of a head's channels from `first` on.
void convolve(const DeltaLaunch& layer, const Walk& walk, const Visit* visit, int first, float* out) {
    for (int i = 0; i < layer.width; i++) {
        float sum = 0;
        for (int tap = 0; tap < layer.taps; tap++) {
            const float weight = layer.conv_weights[(first + i) * layer.taps + tap];
            sum += weight * conv_input(layer, walk, visit, layer.taps - 1 - tap, first + i);
        }
        out[i] = sum;
    }
    activate(Function::kSilu, out, layer.width);
}

void normalize(float* x, int width, float epsilon, float gain) {
    const float scale = gain / sqrtf(dot(x, x, width) + epsilon);
    for (int i = 0; i < width; i++) x[i] *= scale;
}

}  // namespace

// A value's row of the state depends on no other. So each goes through the tree alone, with a copy for each
// depth. With `advance`, the walk is one path, which moves the state on.
void delta_rule(const Worker& worker, const DeltaLaunch& layer, const Walk& walk, int head, bool advance) {
    struct Node {
        int row, depth;
        bool writes;
        float decay, beta;
    } nodes[kMaxPassRows];

    const int width = layer.width;
    int count = 0;
    for (int i = 0; i < walk.visits; i++) {
        const Visit* visit = worker.batch[worker.batch.visits] + walk.first_visit + i;
        if (!visit->first && !advance) continue;
        float *q = worker.scratch + 3 * width * count, *k = q + width, *v = k + width;
        convolve(layer, walk, visit, (layer.key_heads + layer.key_head(head)) * width, k);
        convolve(layer, walk, visit, (2 * layer.key_heads + head) * width, v);
        normalize(k, width, layer.epsilon, 1);
        nodes[count++] = {visit->row, visit->depth, visit->first,
                          power_of_two(kLog2E * *layer.log_decay.at(visit->row, head)),
                          *layer.beta.at(visit->row, head)};
        if (!visit->first) continue;
        convolve(layer, walk, visit, layer.key_head(head) * width, q);
        normalize(q, width, layer.epsilon, 1 / sqrtf(width));
    }

    float* by_depth = worker.scratch + 3 * width * count;
    for (int value = 0; value < width; value++) {
        float* state = layer.state(walk.state, head) + value * width;
        if (walk.empty) __builtin_memset(state, 0, width * sizeof(float));
        for (int i = 0; i < count; i++) {
            const Node& node = nodes[i];
            const float *q = worker.scratch + 3 * width * i, *k = q + width, *v = k + width;
            float* after = advance ? state : by_depth + node.depth * width;
            const float* before = advance || node.depth == 0 ? state : after - width;
            const float change = (v[value] - node.decay * dot(before, k, width)) * node.beta;
            for (int at = 0; at < width; at += kLanes)
                store(after + at, fma(load(k + at), splat(change), load(before + at) * node.decay));
            if (node.writes) *layer.out.at(node.row, head * width + value) = dot(after, q, width);
        }
    }
}

}  // namespace pydflash::PYDFLASH_ISA
