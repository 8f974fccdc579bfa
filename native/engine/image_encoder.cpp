#include "engine/image_encoder.h"

#include <algorithm>

#include "core/stopwatch.h"

namespace pydflash {
namespace {

// The prompt cache misses an image if the text before it changes. Its embeddings still hold then.
constexpr size_t kKeptEmbeddingBytes = 256 << 20;

}  // namespace

size_t ImageEncoder::Entry::bytes() const {
    size_t total = salt.size();
    for (const std::vector<float>& tile : encoding.tiles()) total += tile.size() * sizeof(float);
    return total;
}

ImageEncoder::ImageEncoder(const TargetModel& model, const TargetContext& target,
                           const std::vector<std::unique_ptr<Job>>& jobs)
    : projector_(model.projector()), target_(target), jobs_(jobs), slots_(jobs.size()) {}

const std::vector<float>* ImageEncoder::embeddings(int index, const ImageTile& tile) const {
    const Slot& slot = slots_[index];
    const auto found = slot.images.find(tile.image);
    if (slot.job != jobs_[index]->id || found == slot.images.end()) return nullptr;
    const auto& tiles = found->second->encoding.tiles();
    return tile.number < std::ssize(tiles) ? &tiles[tile.number] : nullptr;
}

const ImageTile* ImageEncoder::next_tile(int slot) const {
    if (!jobs_[slot] || !jobs_[slot]->runs()) return nullptr;
    const int length = target_.tokens(slot).size(), reach = length + target_.verifier().prompt_rows();
    for (const ImageTile& tile : jobs_[slot]->images.tiles) {
        if (tile.end > length && tile.begin < reach && !embeddings(slot, tile)) return &tile;
    }
    return nullptr;
}

// The oldest request goes first.
std::optional<int> ImageEncoder::next_slot() const {
    std::optional<int> oldest;
    for (int slot = 0; slot < std::ssize(jobs_); slot++) {
        if (holds_up(slot) && (!oldest || jobs_[slot]->id < jobs_[*oldest]->id)) oldest = slot;
    }
    return oldest;
}

// Another slot may be in the middle of the same image.
std::shared_ptr<ImageEncoder::Entry> ImageEncoder::find(const Request& request, const Image& image) const {
    const auto serves = [&](const std::shared_ptr<Entry>& entry) {
        return request.cache_prompt && entry->shared && entry->hash == image.hash &&
               entry->salt == request.cache_salt;
    };
    if (const auto kept = std::ranges::find_if(kept_, serves); kept != kept_.end()) return *kept;
    for (const Slot& slot : slots_) {
        for (const auto& [place, entry] : slot.images) {
            if (serves(entry)) return entry;
        }
    }
    return nullptr;
}

void ImageEncoder::keep(const std::shared_ptr<Entry>& entry) {
    if (!entry->shared || !entry->encoding.finished() || entry->bytes() > kKeptEmbeddingBytes) return;
    kept_.remove(entry);
    kept_.push_front(entry);
    size_t total = 0;
    kept_.remove_if([&](const auto& kept) { return (total += kept->bytes()) > kKeptEmbeddingBytes; });
}

void ImageEncoder::advance(int index) {
    const Stopwatch stopwatch;
    Job& job = *jobs_[index];
    const ImageTile& tile = *next_tile(index);
    Slot& slot = slots_[index];
    if (slot.job != job.id) slot = {job.id};
    if (!slot.images.contains(tile.image)) {
        const Request& request = job.request;
        const Image& image = request.images[tile.image];
        std::shared_ptr<Entry> entry = find(request, image);
        if (!entry) {
            entry = std::make_shared<Entry>(request.cache_salt, image.hash, request.cache_prompt,
                                            Projector::Encoding(*projector_, image));
            job.stats.encoded_images++;
        }
        slot.images[tile.image] = entry;
    }
    const std::shared_ptr<Entry>& entry = slot.images[tile.image];
    if (!embeddings(index, tile) && !entry->encoding.finished()) entry->encoding.advance();
    const std::vector<float>* rows = embeddings(index, tile);
    require(
        rows ? std::ssize(*rows) == int64_t{tile.rows()} * projector_->width() : !entry->encoding.finished(),
        "two images of different sizes have the same hash");
    keep(entry);
    job.stats.prompt_seconds += stopwatch.seconds();
}

void ImageEncoder::attach(PromptChunk& chunk) const {
    const ImageLayout& images = jobs_[chunk.slot]->images;
    for (int row = 0; row < std::ssize(chunk.tokens) && chunk.length + row < images.end(); row++) {
        const ImageTile* tile = images.tile_at(chunk.length + row);
        if (!tile) continue;
        chunk.embeddings.resize(chunk.tokens.size());
        chunk.embeddings[row] = embeddings(chunk.slot, *tile)->data() +
                                size_t(chunk.length + row - tile->begin) * projector_->width();
    }
}

void ImageEncoder::release() {
    for (int index = 0; index < std::ssize(slots_); index++) {
        Slot& slot = slots_[index];
        if (slot.images.empty()) continue;
        if (!jobs_[index] || jobs_[index]->id != slot.job) {
            slot = {};
            continue;
        }
        const std::vector<ImageTile>& tiles = jobs_[index]->images.tiles;
        const auto unread =
            std::ranges::upper_bound(tiles, std::ssize(target_.tokens(index)), {}, &ImageTile::end);
        std::erase_if(slot.images,
                      [&](const auto& held) { return unread == tiles.end() || held.first < unread->image; });
    }
}

}  // namespace pydflash
