#pragma once

#include <cstdlib>
#include <cstring>

namespace pydflash {

// Whether PYDFLASH_DUMP, a list with commas, asks to see `what` on standard error.
inline bool dumps(const char* what) {
    const char* wanted = std::getenv("PYDFLASH_DUMP");
    return wanted && std::strstr(wanted, what);
}

}  // namespace pydflash
