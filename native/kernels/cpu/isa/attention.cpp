// Attention over one partition: an online softmax over tiles of keys, each of which is read once for all
// queries.
#include "kernels/cpu/isa/key_tiles.h"

namespace pydflash::PYDFLASH_ISA {

void attention(const Worker& worker, const AttentionLaunch& launch, const AttentionTask& task, int key_head) {
    const Batch& batch = worker.batch;
    const Side keys(launch.keys, key_head, worker.scratch);
    const Side values(launch.values, key_head, keys.floats + kKeyTile * keys.padded);
    float* queries = values.floats + kKeyTile * values.padded;
    float* sums = queries + task.queries * keys.padded;
    __builtin_memset(queries, 0, task.queries * (keys.padded + values.padded) * sizeof(float));

    const float scale = launch.scale * (launch.soft_cap ? 1 / launch.soft_cap : kLog2E);
    int rows[kQueriesPerTask], heads[kQueriesPerTask];
    for (int i = 0; i < task.queries; i++) {
        rows[i] = (task.first_query + i) / launch.group;
        heads[i] = key_head * launch.group + (task.first_query + i) % launch.group;
        const float* query = launch.q.at(rows[i], heads[i] * launch.keys.cols);
        for (int j = 0; j < launch.keys.cols; j++) queries[i * keys.padded + j] = query[j] * scale;
    }

    Softmax softmaxes[kQueriesPerTask];
    const size_t key_bytes = ggml_row_size(launch.keys.type, launch.keys.cols);
    const size_t value_bytes = ggml_row_size(launch.values.type, launch.values.cols);
    for (int tile = task.begin / kKeyTile * kKeyTile; tile < task.end; tile += kKeyTile) {
        for (int position = max(tile, task.begin); position < min(tile + kKeyTile, task.end); position++) {
            if (position + kKeyTile < task.length) {
                const int ahead = batch.cell(launch, task, position + kKeyTile);
                keys.prefetch(ahead, key_bytes), values.prefetch(ahead, value_bytes);
            }
            const int cell = batch.cell(launch, task, position);
            keys.read(position - tile, cell), values.read(position - tile, cell);
        }
        for (int i = 0; i < task.queries; i++) {
            const BatchRow::Visible& visible = batch.row(rows[i]).visible[launch.mask];
            const int begin = max(0, visible.begin - tile), end = min(kKeyTile, visible.end - tile);
            if (begin >= end) continue;
            softmaxes[i].add_tile(queries + i * keys.padded, keys, values, begin, end, launch.soft_cap,
                                  launch.slopes ? launch.slopes[heads[i]] : 0,
                                  batch.row(rows[i]).position - tile, sums + i * values.padded);
        }
    }

    for (int i = 0; i < task.queries; i++) {
        float* out =
            launch.out.at(rows[i], heads[i] * launch.out.width) + task.partition * launch.out.part_stride;
        __builtin_memcpy(out, sums + i * values.padded, launch.values.cols * sizeof(float));
        out[launch.values.cols] = softmaxes[i].top,
        out[launch.values.cols + 1] = total(softmaxes[i].weight_sums);
    }
}

}  // namespace pydflash::PYDFLASH_ISA
