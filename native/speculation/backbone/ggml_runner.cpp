// Runs the backbone as a ggml graph, for devices and files that our kernels do not take.
#include <bit>
#include <numeric>

#include "llama/cuda_event.h"
#include "speculation/backbone/draft_graph.h"
#include "speculation/backbone/runner.h"

namespace pydflash {
namespace {

constexpr int32_t kIdle = -1;  // the anchor of a slot that only pads a graph's shape

class GgmlRunner final : public BackboneRunner {
public:
    GgmlRunner(const Parts& parts, const Device& device, int n_threads)
        : BackboneRunner(parts),
          device_(device),
          backend_(start_backend(device, n_threads)),
          done_(device.cuda >= 0 ? ggml_backend_event_new(device.ggml) : nullptr),
          waiting_(lengths_.size()) {}

    const char* kernels() const override { return "ggml"; }
    int waiting_rows(int slot) const override {
        return waiting_[slot].size() / network_.model.feature_width();
    }
    void discard(int slot) override { waiting_[slot].clear(); }
    bool keeps_block() const override { return false; }
    void wait() override { ggml_backend_synchronize(backend_.get()); }

    void append(int slot, const FeatureRows& features) override;
    void flush(int slot) override;
    Block run(std::span<const Anchor> anchors) override;
    std::vector<float> read_last_block() override;

private:
    DraftGraph& compute(int first_slot, std::span<const int32_t> anchors, int new_rows, bool with_block);
    void set_block(const DraftGraph& graph, const DraftGraph::Shape& shape, std::span<const int32_t> anchors);

    const Device& device_;
    ggml_backend_ptr backend_;
    ggml_backend_event_ptr done_;
    std::vector<std::vector<float>> waiting_;
    std::vector<float> downloaded_;
    const ggml_tensor* last_hidden_ = nullptr;
    GraphCache<DraftGraph, kMaxCachedGraphs> graphs_;
};

void GgmlRunner::append(int slot, const FeatureRows& features) {
    const size_t width = network_.model.feature_width();
    for (int row : features.rows) {
        if (waiting_rows(slot) == most_waiting_) flush(slot);
        const float* values = features.data + row * width;
        if (!features.on_host) values = executor_->fetch(values, width);
        for (float value : std::span(values, width)) waiting_[slot].push_back(value * kHeadroom);
        lengths_[slot]++;
    }
}

void GgmlRunner::flush(int slot) {
    const int32_t any_anchor = 0;
    const unsigned rows = waiting_rows(slot);
    const int padded = device_.is_cpu() ? GGML_PAD(rows, 16) : std::max(16u, std::bit_ceil(rows));
    if (rows) compute(slot, {&any_anchor, 1}, padded, false).wait();
}

// On a GPU, graphs have few shapes, so that each one's CUDA graph replays: a power of two of slots, and as
// many new rows as the longest round brings.
BackboneRunner::Block GgmlRunner::run(std::span<const Anchor> wanted) {
    int first = wanted.front().slot, end = wanted.back().slot + 1;
    if (!device_.is_cpu() && end - first > 1)
        first = 0, end = std::min<int>(std::bit_ceil<unsigned>(end), lengths_.size());
    const BackboneModel& model = network_.model;
    const int usual = model.block + model.sample_from_anchor;
    int new_rows = device_.is_cpu() ? 0 : usual;
    std::vector<int32_t> anchors(end - first, kIdle);
    Block result;
    for (const auto& [slot, token] : wanted) {
        anchors[result.places.emplace_back(slot - first)] = token;
        if (waiting_rows(slot) > usual) flush(slot);
        new_rows = std::max(new_rows, waiting_rows(slot));
    }

    const DraftGraph& graph = compute(first, anchors, new_rows, true);
    result.hidden = {
        graph.hidden->data, GGML_TYPE_F32, {end - first, model.block, model.hidden}, device_.cuda};
    if (done_) {
        ggml_backend_event_record(done_.get(), backend_.get());
        result.stream.after = cuda_event(done_.get());
    } else if (!device_.is_cpu()) {
        downloaded_.resize(result.hidden.size());
        graph.get(graph.hidden, result.hidden.data = downloaded_.data());
        result.hidden.gpu = Array::kHost;
        graph.wait();
    }
    last_hidden_ = graph.hidden;
    return result;
}

std::vector<float> GgmlRunner::read_last_block() {
    std::vector<float> values(ggml_nelements(last_hidden_));
    wait();
    ggml_backend_tensor_get(last_hidden_, values.data(), 0, ggml_nbytes(last_hidden_));
    return values;
}

DraftGraph& GgmlRunner::compute(int first_slot, std::span<const int32_t> anchors, int new_rows,
                                bool with_block) {
    const int slots = anchors.size(), width = network_.model.feature_width();
    const size_t caches = network_.caches.size();
    DraftGraph::Shape shape{first_slot, slots, new_rows};
    for (size_t c = 0; c < caches && with_block; c++) {
        int longest = 0;
        for (int i = 0; i < slots; i++) longest = std::max(longest, lengths_[first_slot + i]);
        shape.entries.push_back(network_.ring(c).entries_for(longest));
    }
    decltype(graphs_)::Key key = {first_slot, slots, new_rows};
    key.insert(key.end(), shape.entries.begin(), shape.entries.end());
    DraftGraph& graph = graphs_.get(key, backend_.get(), network_, shape);

    if (new_rows) {
        std::vector<float> features(static_cast<size_t>(slots) * new_rows * width);
        std::vector<int32_t> positions(slots * new_rows);
        std::vector<std::vector<int32_t>> entries;
        for (const auto& cache : network_.caches)
            entries.emplace_back(positions.size(), cache->spare_entry());
        for (int i = 0; i < slots; i++) {
            if (anchors[i] == kIdle) continue;
            std::vector<float>& waiting = waiting_[first_slot + i];
            const int rows = waiting_rows(first_slot + i);
            for (int row = 0; row < rows; row++) {
                positions[i * new_rows + row] = lengths_[first_slot + i] - rows + row;
                for (size_t c = 0; c < caches; c++)
                    entries[c][i * new_rows + row] = network_.ring(c).append(first_slot + i);
            }
            std::ranges::copy(waiting, &features[static_cast<size_t>(i) * new_rows * width]);
            waiting.clear();
        }
        graph.set(graph.features, features.data());
        graph.set(graph.new_positions, positions.data());
        for (size_t c = 0; c < caches; c++) graph.set(graph.new_entries[c], entries[c].data());
    }
    if (with_block) set_block(graph, shape, anchors);
    graph.run();
    return graph;
}

void GgmlRunner::set_block(const DraftGraph& graph, const DraftGraph::Shape& shape,
                           std::span<const int32_t> anchors) {
    const int block = network_.model.block, rows = block * shape.slots, width = network_.model.hidden;
    std::vector<float> embeddings(static_cast<size_t>(rows) * width);
    std::vector<int32_t> positions(rows), entries(block);
    std::iota(entries.begin(), entries.end(), 0);
    for (int row = 0; row < rows; row++) {
        float* to = &embeddings[static_cast<size_t>(row) * width];
        const int32_t anchor = anchors[row / block];
        if (row % block == 0 && anchor != kIdle) {
            embeddings_.read(anchor, to);
        } else {
            std::ranges::copy(embeddings_.mask_row, to);
        }
        positions[row] = lengths_[shape.first_slot + row / block] + row % block;
    }
    graph.set(graph.embeddings, embeddings.data());
    graph.set(graph.positions, positions.data());
    graph.set(graph.block_entries, entries.data());
    for (const auto& [kind, tensor] : graph.masks) {
        const int used = shape.entries[kind.first];
        std::vector<ggml_fp16_t> mask(static_cast<size_t>(rows) * used);
        for (int i = 0; i < shape.slots; i++) {
            network_.ring(kind.first)
                .write_mask(shape.first_slot + i, kind.second, block, used,
                            &mask[static_cast<size_t>(i) * block * used]);
        }
        graph.set(tensor, mask.data());
    }
}

}  // namespace

std::unique_ptr<BackboneRunner> ggml_runner(const BackboneRunner::Parts& parts, const Device& device,
                                            int n_threads) {
    return std::make_unique<GgmlRunner>(parts, device, n_threads);
}

}  // namespace pydflash
