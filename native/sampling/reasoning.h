// Follows a reply's reasoning, in which stop strings do not count, and ends it when its budget is spent.
#pragma once

#include "pydflash/generator.h"

namespace pydflash {

class Reasoning {
public:
    explicit Reasoning(const Markup& markup);  // which must outlive it

    // Says whether the byte belongs to the reasoning, to its end tag, or to the white space after that.
    bool read(char byte);

    // Called once for each token. Past the budget, it gives the tokens that close the reasoning.
    std::optional<int32_t> forced_token();

private:
    enum State { kBefore, kInside, kGap, kAfter };

    const Markup& markup_;
    State state_;
    std::string recent_;  // enough of the text to hold any tag
    size_t longest_tag_ = 0;
    int missing_bytes_ = 0;  // of the last character
    int tokens_ = 0;
    size_t forced_ = 0;
};

}  // namespace pydflash
