// The codebooks ("grids") of the IQ1, IQ2 and IQ3 types, in the forms that our decoders search.
#pragma once

#include <cstdint>

namespace pydflash {

// An entry names the level of each of its weights, where 0 is the lowest that the grid uses. Weight i has the
// low nibble of byte i % 4. In an entry of eight weights, the first four have the low two bits of their
// nibbles.
template <int kEntries>
struct alignas(64) Grid {
    uint32_t spread[kEntries];
    uint16_t packed[kEntries];  // spread | spread >> 12
};

// Entries of eight weights.
extern const Grid<2048> kIq1Grid;
extern const Grid<256> kIq2XxsGrid;
extern const Grid<512> kIq2XsGrid;
extern const Grid<1024> kIq2SGrid;

// Entries of four weights.
extern const Grid<256> kIq3XxsGrid;
extern const Grid<512> kIq3SGrid;

}  // namespace pydflash
