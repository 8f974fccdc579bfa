#include "target/grammar_cache.h"

#include "target/model.h"

namespace pydflash {

Matcher GrammarCache::matcher(const TargetModel& model, const std::string& gbnf) {
    if (!grammar_ || gbnf != gbnf_) {
        const auto tokenize = [&](const std::string& text) { return model.tokenize(text, false, true); };
        grammar_ = std::make_shared<const Grammar>(gbnf, tokenize);
        gbnf_ = gbnf;
    }
    if (!pieces_) {
        std::vector<Pieces::Piece> pieces;
        for (int32_t token = 0; token < model.vocab_size(); token++) {
            const Pieces::Kind kind = model.ends_generation(token)        ? Pieces::kEndsGeneration
                                      : model.piece(token, false).empty() ? Pieces::kControl
                                                                          : Pieces::kText;
            pieces.push_back({model.piece(token, true), kind, token});
        }
        pieces_ = std::make_shared<const Pieces>(std::move(pieces));
    }
    return {grammar_, pieces_};
}

}  // namespace pydflash
