// What the requests that have a grammar share: the sorted vocabulary, and the grammar that was compiled last.
#pragma once

#include "sampling/grammar/matcher.h"

namespace pydflash {

class TargetModel;

class GrammarCache {
public:
    explicit GrammarCache(const TargetModel& model) : model_(model) {}

    // Follows a GBNF grammar over the model's vocabulary. One thread may call it at a time.
    Matcher matcher(const std::string& gbnf);

private:
    const TargetModel& model_;
    std::shared_ptr<const Pieces> pieces_;
    std::string gbnf_;  // each choice of a request, and each prompt of a batch, brings the same
    std::shared_ptr<const Grammar> grammar_;
};

}  // namespace pydflash
