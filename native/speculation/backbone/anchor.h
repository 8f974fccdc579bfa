#pragma once

#include <cstdint>

namespace pydflash {

// A lane's newest token, which a draft follows.
struct Anchor {
    int lane;
    int32_t token;

    bool operator==(const Anchor&) const = default;
};

}  // namespace pydflash
