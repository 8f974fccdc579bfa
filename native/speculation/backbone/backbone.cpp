#include "speculation/backbone/backbone.h"

#include "core/checks.h"
#include "runtime/backends.h"
#include "runtime/pass.h"

namespace pydflash {
namespace {

Embeddings embeddings_for(const BackboneModel& model, const Array& of_target, const Device& device) {
    Embeddings result{model.embedding ? model.embedding : of_target, model.embedding_scale,
                      std::vector<float>(model.hidden)};
    expect(result.table, "embedding", Elements::kWeights, {kAny, model.hidden});
    if (const int gpu = result.table.gpu; gpu != Array::kHost) {
        require(gpu == device.cuda, "embedding is on cuda:", gpu, ", but the backbone is on ", device.name);
        result.copier = cuda_library().executor(gpu);
    }
    if (const Array& own = model.mask_embedding) {
        Embeddings{{own.data, own.type, {1, model.hidden}}, result.scale}.read(0, result.mask_row.data());
    } else {
        in_range<ModelError>("the drafter's mask token", model.mask_token, 0, result.table.shape[0] - 1);
        result.read(model.mask_token, result.mask_row.data());
    }
    return result;
}

size_t bytes_of_caches(const Network& network) {
    size_t total = 0;
    for (const auto& cache : network.caches) total += cache->bytes();
    return total;
}

}  // namespace

Backbone::Backbone(const BackboneModel& model, const Array& embedding, const Device& device,
                   const Options& options)
    : n_ctx_(in_range("n_ctx", options.n_ctx, 1, 1 << 24)),
      embeddings_(embeddings_for(model, embedding, device)),
      network_(model, device, /*dry_run=*/false),
      lengths_(in_range("the number of lanes", options.slots, 1, 256)) {
    BackboneRunner::Parts parts{network_, embeddings_, lengths_, options.executor};
    try {
        if (!parts.executor) parts.executor = make_executor(device, options.n_threads);
        network_.make_caches(device, options, parts.executor.get());
        runner_ = fused_runner(parts, device, n_ctx_);
    } catch (const Unsupported&) {
        network_.make_caches(device, options, nullptr);
        runner_ = ggml_runner(parts, device, options.n_threads);  // which kernels() reports
    }
}

// ggml sizes its buffers only when a graph first runs, so there the scratch is not known.
Backbone::Bytes Backbone::measure(const BackboneModel& model, const Device& device, Options options) {
    options.dry_run = true;
    Network network(model, device, /*dry_run=*/true);
    size_t scratch = 0;
    try {
        if (!options.executor) options.executor = make_executor(device, options.n_threads);
        network.make_caches(device, options, options.executor.get());
        scratch = fused_scratch_bytes(network, *options.executor, options.slots, options.n_ctx);
    } catch (const Unsupported&) {
        network.make_caches(device, options, nullptr);
    }
    return {network.weight_bytes(), bytes_of_caches(network), scratch};
}

size_t Backbone::cache_bytes() const {
    return bytes_of_caches(network_);
}

int Backbone::length(int slot) const {
    return lengths_[in_range("lane", slot, 0, std::ssize(lengths_) - 1)];
}

void Backbone::append(int slot, const FeatureRows& features) {
    require(length(slot) + std::ssize(features.rows) <= n_ctx_, "the drafter's context (n_ctx) of ", n_ctx_,
            " tokens is full");
    runner_->append(slot, features);
}

Backbone::Block Backbone::run(std::span<const Anchor> anchors) {
    for (const auto& [slot, token] : anchors) {
        in_range("lane", slot, 0, std::ssize(lengths_) - 1);
        in_range("the anchor", token, 0, embeddings_.table.shape[0] - 1);
    }
    return runner_->run(anchors);
}

int Backbone::reusable(int slot, int wanted, int length) {
    if (wanted > lengths_[slot] - runner_->waiting_rows(slot)) runner_->flush(slot);
    for (const auto& cache : network_.caches) wanted = cache->reusable(slot, wanted, length);
    return wanted;
}

void Backbone::rewind(int slot, int kept, int length) {
    in_range("lane", slot, 0, std::ssize(lengths_) - 1);
    runner_->discard(slot);
    runner_->wait();
    for (const auto& cache : network_.caches) cache->rewind(slot, kept, length);
    lengths_[slot] = kept;
}

void Backbone::checkpoint(int slot) {
    runner_->flush(slot);
    runner_->wait();
    for (const auto& cache : network_.caches) cache->checkpoint(slot);
}

std::vector<DraftCache::Saved> Backbone::save(int slot) {
    runner_->flush(slot);
    runner_->wait();
    std::vector<DraftCache::Saved> saved;
    for (const auto& cache : network_.caches) saved.push_back(cache->save(slot));
    return saved;
}

void Backbone::restore(int slot, const std::vector<DraftCache::Saved>& saved, const RestoredPart& part) {
    runner_->discard(slot);
    runner_->wait();
    for (size_t i = 0; i < saved.size(); i++) network_.caches[i]->restore(slot, saved[i], part);
    lengths_[slot] = saved[0].held.end;
}

void Backbone::store(const std::vector<DraftCache::Saved>& saved, StoredState& state) {
    for (size_t i = 0; i < saved.size(); i++) network_.caches[i]->store(saved[i], state);
}

std::vector<DraftCache::Saved> Backbone::load(StateReader& reader, int length) {
    std::vector<DraftCache::Saved> saved;
    for (const auto& cache : network_.caches) saved.push_back(cache->load(reader, length));
    return saved;
}

void Backbone::clone(int slot, int source) {
    runner_->discard(slot);
    runner_->flush(source);
    runner_->wait();
    for (const auto& cache : network_.caches) cache->clone(slot, source);
    lengths_[slot] = lengths_[source];
}

// Features that wait have no cells yet.
bool Backbone::has_room(Demand demand) const {
    for (int slot = 0; slot < std::ssize(lengths_); slot++) {
        const int wanted = slot == demand.sharing ? 0 : demand.lengths[slot];
        demand.lengths[slot] = std::max(wanted, lengths_[slot]);
    }
    demand.sharing = -1;
    return std::ranges::all_of(network_.caches, [&](const auto& cache) { return cache->has_room(demand); });
}

}  // namespace pydflash
