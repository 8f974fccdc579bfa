// What the requests that have a grammar share: the sorted vocabulary, and the grammar that was compiled last.
#pragma once

#include "text/matcher.h"

namespace pydflash {

class TargetModel;

class GrammarCache {
public:
    Matcher matcher(const TargetModel& model, const std::string& gbnf);

private:
    std::shared_ptr<const Pieces> pieces_;
    std::string gbnf_;  // each choice of a request, and each prompt of a batch, brings the same
    std::shared_ptr<const Grammar> grammar_;
};

}  // namespace pydflash
