// The DFlash backbone: a target's features in, a block of hidden states out.
#pragma once

#include "speculation/backbone/runner.h"

namespace pydflash {

class Backbone {
public:
    using Options = BackboneOptions;
    using Block = BackboneRunner::Block;

    // `embedding` is the target's table, on the host or on `device`.
    Backbone(const BackboneModel& model, const Array& embedding, const Device& device,
             const Options& options);
    Backbone(const Backbone&) = delete;

    // What a Backbone would take on its device.
    struct Bytes {
        size_t weights = 0, cache = 0, scratch = 0;
    };
    static Bytes measure(const BackboneModel& model, const Device& device, Options options);

    const BackboneModel& model() const { return network_.model; }
    const char* kernels() const { return runner_->kernels(); }
    size_t weight_bytes() const { return network_.weight_bytes(); }
    size_t cache_bytes() const;

    // The committed tokens.
    int length(int slot) const;
    void append(int slot, const FeatureRows& features);

    // The block after each anchor. Anchors come in the order of their slots.
    Block run(std::span<const Anchor> anchors);
    std::optional<Block> run_long(const Anchor& anchor) { return runner_->run_long(anchor); }
    bool keeps_block() const { return runner_->keeps_block(); }
    std::vector<float> read_last_block() const { return runner_->read_last_block(); }
    void wait() const { runner_->wait(); }

    int reusable(int slot, int wanted, int length);
    void rewind(int slot, int kept, int length);
    void checkpoint(int slot);

    // See Drafter. A saved slot has a part for each cache.
    std::vector<DraftCache::Saved> save(int slot);
    void restore(int slot, const std::vector<DraftCache::Saved>& saved, const RestoredPart& part);
    void store(const std::vector<DraftCache::Saved>& saved, StoredState& state);
    std::vector<DraftCache::Saved> load(StateReader& reader, int length);
    void clone(int slot, int source);
    bool has_room(Demand demand) const;

private:
    const int n_ctx_;
    Embeddings embeddings_;
    Network network_;
    std::vector<int> lengths_;
    std::unique_ptr<BackboneRunner> runner_;
};

}  // namespace pydflash
