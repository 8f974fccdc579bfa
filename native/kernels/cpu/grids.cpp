#include "kernels/cpu/grids.h"

#include <iterator>
#include <set>

#define GGML_COMMON_IMPL_CPP
#include <ggml-common.h>

namespace pydflash {
namespace {

template <class Entry, int kEntries>
Grid<kEntries> convert_grid(const Entry (&entries)[kEntries]) {
    constexpr int kWeights = sizeof(Entry);
    const auto weights = reinterpret_cast<const int8_t*>(entries);
    const std::set<int8_t> levels(weights, weights + sizeof(entries));
    Grid<kEntries> grid{};
    for (int entry = 0; entry < kEntries; entry++) {
        for (int i = 0; i < kWeights; i++) {
            const int level = std::distance(levels.begin(), levels.find(weights[entry * kWeights + i]));
            grid.spread[entry] |= level << (i % 4 * 8 + i / 4 * 2);
        }
        grid.packed[entry] = grid.spread[entry] | grid.spread[entry] >> 12;
    }
    return grid;
}

}  // namespace

const Grid<2048> kIq1Grid = convert_grid(iq1s_grid);
const Grid<256> kIq2XxsGrid = convert_grid(iq2xxs_grid);
const Grid<512> kIq2XsGrid = convert_grid(iq2xs_grid);
const Grid<1024> kIq2SGrid = convert_grid(iq2s_grid);
const Grid<256> kIq3XxsGrid = convert_grid(iq3xxs_grid);
const Grid<512> kIq3SGrid = convert_grid(iq3s_grid);

}  // namespace pydflash
