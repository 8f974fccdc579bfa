#include "sampling/grammar/grammar_cache.h"

#include "core/checks.h"
#include "llama/model.h"

namespace pydflash {

std::unique_ptr<TokenConstraint> GrammarCache::make(const SamplingOptions& options) {
    if (!options.grammar.empty()) return matcher(options.grammar);
    const Markup& markup = options.markup;
    if (markup.grammar.empty()) return nullptr;
    std::unique_ptr<Matcher> made = matcher(markup.grammar);
    made->show(markup.shown_tokens);
    require(made->accept_text(markup.lead_in), "the reply's start breaks the grammar that it must follow");
    return made;
}

std::unique_ptr<Matcher> GrammarCache::matcher(const std::string& gbnf) {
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
    return std::make_unique<Matcher>(grammar_, pieces_);
}

}  // namespace pydflash
