// What the library throws besides std::invalid_argument (a bad value) and std::runtime_error (a failed
// device).
#pragma once

#include <stdexcept>

namespace pydflash {

// A model file is broken, unsupported, or does not fit its partner.
struct ModelError : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

// An array has the wrong element type.
struct TypeError : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

struct OutOfMemory : std::runtime_error {
    using std::runtime_error::runtime_error;
};

}  // namespace pydflash
