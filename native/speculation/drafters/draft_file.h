// A drafter's GGUF, of any kind: its backbone and head, and whether it fits a target.
#pragma once

#include "pydflash/models.h"
#include "speculation/backbone/model.h"
#include "speculation/drafters/kind.h"

namespace pydflash {

struct Features;

// Runs `work`, and reports whatever it finds wrong as a ModelError that names the file.
template <class Work>
auto blaming(const std::string& path, Work work) {
    try {
        return work();
    } catch (const std::invalid_argument& error) {
        throw ModelError(concat(path, ": ", error.what()));
    }
}

struct DraftFile {
    // Checks the keys and the shapes. It reads no weights.
    explicit DraftFile(const std::string& path);

    // Why the drafter does not fit a target of these sizes; empty if it does. 0 layers: not known.
    std::vector<std::string> fit_problems(int64_t target_hidden, int64_t target_tokens, int layers) const;

    // Throws those problems as a ModelError.
    void check_fit(int64_t target_hidden, int64_t target_tokens, int layers) const;

    // What it needs of a target that has this many layers.
    Features features(int layers) const;

    // `target_head` is used unless the drafter has its own; its logits are `target_scale` times its products.
    std::unique_ptr<Head> make_head(const Array& target_head, float target_scale, bool screen,
                                    const Placement& placement) const {
        return head->make_head({target_head, target_scale}, screen, placement);
    }

    std::string path;
    std::string kind;
    int hidden = 0;
    int tokens = 0;                 // of the target; 0 if the file does not say
    int target_layers = 0;          // likewise
    bool scales_as_target = false;  // it borrows the target's embeddings, and states no scale for them
    std::optional<BackboneModel> backbone;
    std::shared_ptr<const HeadModel> head;
    std::vector<Array> token_tables;  // the head's and the backbone's
};

}  // namespace pydflash
