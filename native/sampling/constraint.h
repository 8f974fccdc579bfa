// Constraints on a request's tokens. The sampler knows only this, so a grammar engine is one more subclass.
#pragma once

#include <memory>

#include "pydflash/generator.h"

namespace pydflash {

// Follows one request's text. Any call may throw, if the constraint has cost more than its limits.
class TokenConstraint {
public:
    virtual ~TokenConstraint() = default;

    virtual bool allows(int32_t token) = 0;
    virtual std::vector<bool> allowed_tokens() = 0;  // the same for the whole vocabulary
    virtual void accept(int32_t token) = 0;
};

// Makes the constraints of one model's requests, and keeps what they can share.
class ConstraintFactory {
public:
    virtual ~ConstraintFactory() = default;

    // Null if the options ask for none. It throws if they are not valid.
    virtual std::unique_ptr<TokenConstraint> make(const SamplingOptions& options) = 0;
};

}  // namespace pydflash
