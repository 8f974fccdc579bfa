#pragma once

#include <cstdint>

namespace pydflash {

// A slot's newest token, which a draft follows.
struct Anchor {
    int slot;
    int32_t token;

    bool operator==(const Anchor&) const = default;
};

}  // namespace pydflash
