#include "backbone/backbone.h"

#include <ggml-backend-impl.h>

#include <bit>
#include <numeric>

#include "core/checks.h"
#include "kernels/cpu/rows.h"

namespace pydflash {
namespace {

void embed(const Array& table, int token, float scale, float* out) {
    read_floats(table.as<uint8_t>() + token * table.strides[0], table.type, table.shape[1], out);
    for (int i = 0; i < table.shape[1]; i++) out[i] *= scale;
}

}  // namespace

Backbone::Backbone(const BackboneModel& model, const Array& embedding, const Device& device,
                   const Options& options)
    : device_(device),
      n_ctx_(in_range("n_ctx", options.n_ctx, 1, 1 << 24)),
      embedding_(model.embedding ? model.embedding : embedding),
      mask_row_(model.hidden),
      backend_(start_backend(device, options.n_threads)),
      done_(device.cuda >= 0 ? ggml_backend_event_new(device.ggml) : nullptr),
      network_(model, device, n_ctx_, in_range("the number of lanes", options.lanes, 1, 256),
               options.checkpoints),
      most_waiting_(128),
      lanes_(options.lanes) {
    expect(embedding_, "embedding", Elements::kWeights, {kAny, model.hidden});
    require(embedding_.gpu == Array::kHost, "embedding must be on the host");
    if (const Array& own = model.mask_embedding) {
        embed({own.data, own.type, {1, model.hidden}}, 0, model.embedding_scale, mask_row_.data());
    } else {
        in_range<ModelError>("the drafter's mask token", model.mask_token, 0, embedding_.shape[0] - 1);
        embed(embedding_, model.mask_token, model.embedding_scale, mask_row_.data());
    }
    // The rows of one graph must not meet in a ring.
    for (const DraftCache& cache : network_.caches) most_waiting_ = std::min(most_waiting_, cache.ring());
}

size_t Backbone::cache_bytes() const {
    size_t total = 0;
    for (const DraftCache& cache : network_.caches) total += cache.bytes();
    return total;
}

void Backbone::append(int lane, std::span<const float> features) {
    in_range("lane", lane, 0, std::ssize(lanes_) - 1);
    const size_t width = model().feature_width();
    require(features.size() % width == 0, "features must be ", width, " wide");
    require(lanes_[lane].length + std::ssize(features) / width <= static_cast<size_t>(n_ctx_),
            "the drafter's context (n_ctx) of ", n_ctx_, " tokens is full");
    std::vector<float>& waiting = lanes_[lane].waiting;
    for (; !features.empty(); features = features.subspan(width), lanes_[lane].length++) {
        if (waiting_rows(lane) == most_waiting_) flush(lane);
        waiting.insert(waiting.end(), features.begin(), features.begin() + width);
        for (float& value : std::span(waiting).last(width)) value *= kHeadroom;
    }
}

void Backbone::flush(int lane) {
    const int32_t any_anchor = 0;
    const unsigned rows = waiting_rows(lane);
    if (rows)
        compute(lane, {&any_anchor, 1},
                device_.is_cpu() ? GGML_PAD(rows, 16) : std::max(16u, std::bit_ceil(rows)), false)
            .wait();
}

Backbone::Block Backbone::run(int first_lane, std::span<const int32_t> anchors) {
    const int lanes = anchors.size(), block = model().block;
    in_range("lane", first_lane, 0, std::ssize(lanes_) - lanes);
    // On a GPU every round has the shape of the longest one, so that its CUDA graph replays.
    const int usual = block + model().sample_from_anchor;
    int new_rows = device_.is_cpu() ? 0 : usual;
    for (int i = 0; i < lanes; i++) {
        if (anchors[i] == kIdle) continue;
        in_range("the anchor", anchors[i], 0, embedding_.shape[0] - 1);
        if (waiting_rows(first_lane + i) > usual) flush(first_lane + i);
        new_rows = std::max(new_rows, waiting_rows(first_lane + i));
    }

    const DraftGraph& graph = compute(first_lane, anchors, new_rows, true);
    Block result{{graph.hidden->data, GGML_TYPE_F32, {lanes, block, model().hidden}, device_.cuda}};
    if (done_) {
        ggml_backend_event_record(done_.get(), backend_.get());
        result.ready = done_->context;
    } else if (!device_.is_cpu()) {
        downloaded_.resize(result.hidden.size());
        graph.get(graph.hidden, result.hidden.data = downloaded_.data());
        result.hidden.gpu = Array::kHost;
        graph.wait();
    }
    last_hidden_ = graph.hidden;
    return result;
}

std::vector<float> Backbone::read_last_block() const {
    std::vector<float> values(ggml_nelements(last_hidden_));
    ggml_backend_synchronize(backend_.get());
    ggml_backend_tensor_get(last_hidden_, values.data(), 0, ggml_nbytes(last_hidden_));
    return values;
}

DraftGraph& Backbone::compute(int first_lane, std::span<const int32_t> anchors, int new_rows,
                              bool with_block) {
    const int lanes = anchors.size(), width = model().feature_width();
    std::vector<DraftCache>& caches = network_.caches;
    DraftGraph::Shape shape{first_lane, lanes, new_rows};
    for (size_t c = 0; c < caches.size() && with_block; c++) {
        int longest = 0;
        for (int i = 0; i < lanes; i++) longest = std::max(longest, lanes_[first_lane + i].length);
        shape.slots.push_back(caches[c].slots_for(longest));
    }
    decltype(graphs_)::Key key = {first_lane, lanes, new_rows};
    key.insert(key.end(), shape.slots.begin(), shape.slots.end());
    DraftGraph& graph = graphs_.get(key, backend_.get(), network_, shape);

    if (new_rows) {
        std::vector<float> features(static_cast<size_t>(lanes) * new_rows * width);
        std::vector<int32_t> positions(lanes * new_rows);
        std::vector<std::vector<int32_t>> slots;
        for (const DraftCache& cache : caches) slots.emplace_back(positions.size(), cache.spare_slot());
        for (int i = 0; i < lanes; i++) {
            if (anchors[i] == kIdle) continue;
            Lane& lane = lanes_[first_lane + i];
            const int rows = waiting_rows(first_lane + i);
            for (int row = 0; row < rows; row++) {
                positions[i * new_rows + row] = lane.length - rows + row;
                for (size_t c = 0; c < caches.size(); c++)
                    slots[c][i * new_rows + row] = caches[c].append(first_lane + i);
            }
            std::ranges::copy(lane.waiting, &features[static_cast<size_t>(i) * new_rows * width]);
            lane.waiting.clear();
        }
        graph.set(graph.features, features.data());
        graph.set(graph.new_positions, positions.data());
        for (size_t c = 0; c < caches.size(); c++) graph.set(graph.new_slots[c], slots[c].data());
    }
    if (with_block) set_block(graph, shape, anchors);
    graph.run();
    return graph;
}

void Backbone::set_block(const DraftGraph& graph, const DraftGraph::Shape& shape,
                         std::span<const int32_t> anchors) {
    const int block = model().block, rows = block * shape.lanes, width = model().hidden;
    std::vector<float> embeddings(static_cast<size_t>(rows) * width);
    std::vector<int32_t> positions(rows), slots(block);
    std::iota(slots.begin(), slots.end(), 0);
    for (int row = 0; row < rows; row++) {
        float* to = &embeddings[static_cast<size_t>(row) * width];
        const int32_t anchor = anchors[row / block];
        if (row % block == 0 && anchor != kIdle) {
            embed(embedding_, anchor, model().embedding_scale, to);
        } else {
            std::ranges::copy(mask_row_, to);
        }
        positions[row] = lanes_[shape.first_lane + row / block].length + row % block;
    }
    graph.set(graph.embeddings, embeddings.data());
    graph.set(graph.positions, positions.data());
    graph.set(graph.block_slots, slots.data());
    for (const auto& [kind, tensor] : graph.masks) {
        const int used = shape.slots[kind.first];
        std::vector<ggml_fp16_t> mask(static_cast<size_t>(rows) * used);
        for (int i = 0; i < shape.lanes; i++) {
            network_.caches[kind.first].write_mask(shape.first_lane + i, kind.second, used,
                                                   &mask[static_cast<size_t>(i) * block * used]);
        }
        graph.set(tensor, mask.data());
    }
}

int Backbone::reusable(int lane, int wanted, int length) {
    if (wanted > lanes_[lane].length - waiting_rows(lane)) flush(lane);
    for (const DraftCache& cache : network_.caches) wanted = cache.reusable(lane, wanted, length);
    return wanted;
}

void Backbone::rewind(int lane, int kept, int length) {
    in_range("lane", lane, 0, std::ssize(lanes_) - 1);
    ggml_backend_synchronize(backend_.get());
    for (DraftCache& cache : network_.caches) cache.rewind(lane, kept, length);
    lanes_[lane].length = kept;
    lanes_[lane].waiting.clear();
}

void Backbone::checkpoint(int lane) {
    flush(lane);
    for (DraftCache& cache : network_.caches) cache.checkpoint(lane);
}

}  // namespace pydflash
