#include "sampling/grammar/grammar_cache.h"

#include "llama/model.h"

namespace pydflash {

Matcher GrammarCache::matcher(const std::string& gbnf) {
    if (!grammar_ || gbnf != gbnf_) {
        const auto tokenize = [&](const std::string& text) { return model_.tokenize(text, false, true); };
        grammar_ = std::make_shared<const Grammar>(gbnf, tokenize);
        gbnf_ = gbnf;
    }
    if (!pieces_) {
        std::vector<Pieces::Piece> pieces;
        for (int32_t token = 0; token < model_.vocab_size(); token++) {
            const Pieces::Kind kind = model_.ends_generation(token)        ? Pieces::kEndsGeneration
                                      : model_.piece(token, false).empty() ? Pieces::kControl
                                                                           : Pieces::kText;
            pieces.push_back({model_.piece(token, true), kind, token});
        }
        pieces_ = std::make_shared<const Pieces>(std::move(pieces));
    }
    return {grammar_, pieces_};
}

}  // namespace pydflash
