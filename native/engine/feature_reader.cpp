#include "engine/feature_reader.h"

#include <algorithm>

#include "core/checks.h"

namespace pydflash {

FeatureReader::FeatureReader(const std::string& path, const TargetOptions& options,
                             const std::vector<int>& layers, bool dry_run)
    : files_({path}),
      model_(path, options, dry_run),
      slots_(options.n_parallel),
      width_(layers.size() * model_.hidden_size()) {
    for (int layer : layers) in_range("a feature layer", layer, 0, model_.layers());
    files_.read([&] { context_.emplace(model_, options, Features{layers}); });
}

void FeatureReader::check(const std::vector<int32_t>& text) const {
    require(!model_.dry_run(), "a dry run has no weights to read with");
    in_range("the length of a text", text.size(), 1, n_ctx());
    for (int32_t token : text) in_range("a token", token, 0, model_.vocab_size() - 1);
}

void FeatureReader::read(const std::vector<std::vector<int32_t>>& texts, const Array& out) {
    int64_t rows = 0;
    for (const std::vector<int32_t>& text : texts) {
        check(text);
        rows += text.size();
    }
    expect_contiguous(out, "out", Elements::kFloat32, {rows, width_});
    require(out.gpu == (on_host() ? Array::kHost : model_.output_device().cuda), "out must be on ",
            on_host() ? "cpu" : model_.output_device().name);
    files_.read([&] { read_in_chunks(texts, out.as<float>()); });
    if (!on_host()) model_.executor()->wait();
}

// Several texts share a pass, each in a slot of its own.
void FeatureReader::read_in_chunks(const std::vector<std::vector<int32_t>>& texts, float* out) {
    struct Slot {
        std::span<const int32_t> unread;
        float* to = nullptr;
    };
    std::vector<Slot> slots(slots_);
    const Verifier& verifier = context_->verifier();
    for (auto next = texts.begin();;) {
        std::vector<PromptChunk> chunks;
        size_t room = verifier.prompt_rows();
        for (int i = 0; i < slots_ && room > 0; i++) {
            Slot& slot = slots[i];
            if (slot.unread.empty() && next != texts.end()) {
                context_->rewind(i, 0);
                slot = {*next++, out};
                out += slot.unread.size() * width_;
            }
            const size_t count = std::min<size_t>({slot.unread.size(), room, size_t(verifier.chunk_rows())});
            if (count == 0) continue;
            chunks.push_back({i, static_cast<int>(context_->tokens(i).size()), slot.unread.first(count)});
            slot.unread = slot.unread.subspan(count);
            room -= count;
        }
        if (chunks.empty()) return;
        context_->prefill(chunks, [&](int slot, const FeatureRows& features) {
            copy(features, slots[slot].to);
            slots[slot].to += features.rows.size() * width_;
        });
    }
}

void FeatureReader::copy(const FeatureRows& features, float* to) const {
    if (features.on_host) {
        for (size_t row : features.rows) to = std::copy_n(features.data + row * width_, width_, to);
        return;
    }
    std::vector<RowCopy> copies;
    for (int row : features.rows) copies.push_back({static_cast<int>(copies.size()), row});
    model_.executor()->copy_rows(to, features.data, width_, copies);
}

std::vector<float> FeatureReader::logits_after(int32_t token) {
    check({token});
    std::vector<float> logits;
    files_.read([&] {
        context_->rewind(0, 0);
        std::vector<SlotDraft> drafts{{.slot = 0, .length = 0, .tree = Tree(token), .width = 1}};
        Verifier& verifier = context_->verifier();
        verifier.plan(drafts);
        verifier.verify(drafts, /*best=*/0);
        const float* all = verifier.logits(0, 0).all();
        logits.assign(all, all + model_.vocab_size());
        context_->commit(drafts, {{0}});
    });
    return logits;
}

}  // namespace pydflash
