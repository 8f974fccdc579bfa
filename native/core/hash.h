// A fast hash that is the same on every machine. It finds accidents, and is no defence against forgery.
#pragma once

#include <cstdint>
#include <string_view>

namespace pydflash {

uint64_t hash_of(std::string_view bytes, uint64_t seed = 0);

}  // namespace pydflash
