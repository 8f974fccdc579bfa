// The DFlash backbone: a target's features in, a block of hidden states out.
#pragma once

#include "backbone/network.h"

namespace pydflash {

class Backbone {
public:
    struct Options {
        int n_ctx = 4096;
        int lanes = 1;
        int n_threads = 1;
        bool checkpoints = false;
    };

    // Hidden states [lanes, block, H] that last until the next call, and on a GPU the event that they are
    // ready at.
    struct Block {
        Array hidden;
        void* ready = nullptr;
    };

    static constexpr int32_t kIdle = -1;

    // `embedding` is the target's table, on the host.
    Backbone(const BackboneModel& model, const Array& embedding, const Device& device,
             const Options& options);

    const BackboneModel& model() const { return network_.model; }
    size_t weight_bytes() const { return network_.weight_bytes(); }
    size_t cache_bytes() const;

    // Adds committed tokens. Their features wait on the host until a block needs them, or enough have
    // gathered.
    void append(int lane, std::span<const float> features);

    // The blocks of the lanes from `first_lane` on. An anchor of kIdle leaves its lane as it is.
    Block run(int first_lane, std::span<const int32_t> anchors);
    std::vector<float> read_last_block() const;

    int reusable(int lane, int wanted, int length);
    void rewind(int lane, int kept, int length);
    void checkpoint(int lane);

private:
    struct Lane {
        int length = 0;
        std::vector<float> waiting;
    };

    int waiting_rows(int lane) const { return lanes_[lane].waiting.size() / model().feature_width(); }
    void flush(int lane);
    DraftGraph& compute(int first_lane, std::span<const int32_t> anchors, int new_rows, bool with_block);
    void set_block(const DraftGraph& graph, const DraftGraph::Shape& shape, std::span<const int32_t> anchors);

    const Device& device_;
    const int n_ctx_;
    Array embedding_;
    std::vector<float> mask_row_, downloaded_;
    ggml_backend_ptr backend_;
    ggml_backend_event_ptr done_;
    Network network_;
    int most_waiting_;
    const ggml_tensor* last_hidden_ = nullptr;
    std::vector<Lane> lanes_;
    GraphCache<DraftGraph, kMaxCachedGraphs> graphs_;
};

}  // namespace pydflash
