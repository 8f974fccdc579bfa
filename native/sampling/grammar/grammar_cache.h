// GBNF constraints. Their requests share the sorted vocabulary, and the grammar that was compiled last.
#pragma once

#include "sampling/grammar/matcher.h"

namespace pydflash {

class TargetModel;

class GrammarCache final : public ConstraintFactory {
public:
    explicit GrammarCache(const TargetModel& model) : model_(model) {}

    // Follows the request's GBNF grammar, or else that of its chat's format.
    std::unique_ptr<TokenConstraint> make(const SamplingOptions& options) override;

private:
    std::unique_ptr<Matcher> matcher(const std::string& gbnf);

    const TargetModel& model_;
    std::shared_ptr<const Pieces> pieces_;
    std::string gbnf_;  // each choice of a request, and each prompt of a batch, brings the same
    std::shared_ptr<const Grammar> grammar_;
};

}  // namespace pydflash
