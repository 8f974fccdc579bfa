// A drafter's GGUF: which kind it is, and how its backbone and head are made.
#pragma once

#include "backbone/model.h"
#include "core/checks.h"
#include "pydflash/markov.h"
#include "pydflash/models.h"

namespace pydflash {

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
    explicit DraftFile(const std::string& path);

    // Throws ModelError unless the drafter was made for a target of these sizes. 0 layers: not known.
    void check_fit(int64_t target_hidden, int64_t target_tokens, int target_layers) const;

    // `target_head` is used unless the drafter has its own; its logits are `target_scale` times its products.
    std::pair<Selector::Weights, Selector::Options> fitted(const Array& target_head,
                                                           float target_scale) const;
    std::unique_ptr<Head> make_head(const Array& target_head, float target_scale, bool screen,
                                    const Placement& placement) const;

    std::string path;
    std::string kind;  // "dflash", "dflash2", "dspark" or "arctic"
    int hidden = 0;
    int tokens = 0;         // of the target, if the file tells
    int target_layers = 0;  // likewise
    std::optional<BackboneModel> backbone;

    Array own_head;
    Selector::Weights selector;
    Selector::Options selector_options;
    MarkovChain::Weights markov;
    ArcticSpeculator::Weights arctic;
    ArcticSpeculator::Options arctic_options;

private:
    void read_dflash(GgufFile& file);
    void read_markov(GgufFile& file);
    void read_arctic(GgufFile& file);
};

}  // namespace pydflash
