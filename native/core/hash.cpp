#include "core/hash.h"

#define XXH_INLINE_ALL
#include <hash/xxhash/xxhash.h>

namespace pydflash {

uint64_t hash_of(std::string_view bytes, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace pydflash
