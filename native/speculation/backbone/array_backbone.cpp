#include "speculation/backbone/array_backbone.h"

#include <numeric>

#include "core/checks.h"
#include "core/threads.h"
#include "runtime/backends.h"

namespace pydflash {

ArrayBackbone::ArrayBackbone(const BackboneModel& model, const std::string& path, const Array& embedding,
                             const Device& device, int n_ctx, int slots)
    : device_(device),
      gpu_(device.cuda >= 0 ? cuda_library().executor(device.cuda) : nullptr),
      shares_stream_(gpu_ && kernels_enabled()),
      file_({path}),
      backbone_(model, embedding, device,
                {.n_ctx = n_ctx,
                 .slots = slots,
                 .n_threads = default_threads(),
                 .executor = shares_stream_ ? gpu_ : nullptr,
                 .rewindable = kRewindable}) {}

std::unique_lock<ForkSafeMutex> ArrayBackbone::take_turn() {
    if (!device_.is_cpu()) require_own_gpus(started_at_);
    return std::unique_lock(mutex_);
}

void ArrayBackbone::check(const Array& array, std::string_view name,
                          const std::vector<int64_t>& shape) const {
    expect_contiguous(array, name, Elements::kFloat32, shape);
    require(array.gpu == Array::kHost || array.gpu == device_.cuda, name, " is on cuda:", array.gpu,
            ", but the backbone is on ", device_.name);
}

int ArrayBackbone::length(int slot) {
    const auto turn = take_turn();
    return backbone_.length(slot);
}

void ArrayBackbone::append(int slot, const Array& features) {
    check(features, "features", {kAny, model().feature_width()});
    const auto turn = take_turn();
    FeatureRows all{features.as<float>(), features.gpu == Array::kHost, std::vector<int>(features.shape[0])};
    std::iota(all.rows.begin(), all.rows.end(), 0);
    if (!all.on_host && !shares_stream_ && !all.rows.empty())
        all.data = gpu_->fetch(all.data, features.size()), all.on_host = true;
    file_.read([&] { backbone_.append(slot, all); });
    if (gpu_) gpu_->wait();
}

void ArrayBackbone::rewind(int slot, int length) {
    const auto turn = take_turn();
    if (in_range("length", length, 0, backbone_.length(slot)) == backbone_.length(slot) && length) return;
    require(!length || backbone_.reusable(slot, length, length) == length, "lane ", slot,
            " cannot go back to ", length, " tokens: the drafter's sliding window has moved on by more than ",
            kRewindable, "; reset the lane, and append the features again");
    backbone_.rewind(slot, length, length);
}

void ArrayBackbone::blocks(const std::vector<int>& slots, const std::vector<int32_t>& anchors,
                           const Array& out) {
    require(slots.size() == anchors.size(), "there are ", anchors.size(), " anchors for ", slots.size(),
            " lanes");
    check(out, "out", {std::ssize(slots), model().block, model().hidden});
    if (slots.empty()) return;

    std::map<int, int> places;  // of each slot, in `out`
    for (int i = 0; i < std::ssize(slots); i++)
        require(places.emplace(slots[i], i).second, "lane ", slots[i], " is named twice");
    std::vector<Anchor> in_order;
    for (const auto& [slot, place] : places) in_order.push_back({slot, anchors[place]});

    const auto turn = take_turn();
    Backbone::Block block;
    file_.read([&] { block = backbone_.run(in_order); });
    std::vector<RowCopy> copies;
    for (const auto& [slot, place] : places) copies.push_back({place, block.places[copies.size()]});

    const size_t size = model().block * model().hidden;
    if (out.gpu != Array::kHost && block.hidden.gpu != Array::kHost) {
        backbone_.wait();  // ggml's kernels have another stream
        gpu_->copy_rows(out.as<float>(), block.hidden.as<float>(), size, copies);
    } else {
        const std::vector<float> values = backbone_.read_last_block();
        for (const auto& [to, from] : copies) {
            if (out.gpu == Array::kHost) {
                std::copy_n(&values[from * size], size, out.as<float>() + to * size);
            } else {
                gpu_->upload(out.as<float>() + to * size, &values[from * size], size * sizeof(float));
            }
        }
    }
    if (gpu_) gpu_->wait();
}

}  // namespace pydflash
