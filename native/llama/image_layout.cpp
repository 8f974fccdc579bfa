#include "llama/image_layout.h"

#include <algorithm>

namespace pydflash {

const ImageTile* ImageLayout::tile_at(int position) const {
    const auto found = std::ranges::upper_bound(tiles, position, {}, &ImageTile::end);
    return found != tiles.end() && found->begin <= position ? &*found : nullptr;
}

int ImageLayout::whole_prefix(int length) const {
    const ImageTile* tile = tile_at(length);
    return tile ? tile->begin : length;
}

int ImageLayout::shared_prefix(const ImageLayout& other, int length) const {
    const auto [own, others] =
        std::ranges::mismatch(tiles, other.tiles, [](const ImageTile& a, const ImageTile& b) {
            return a.begin == b.begin && a.end == b.end && a.number == b.number && a.hash == b.hash;
        });
    if (own != tiles.end()) length = std::min(length, own->begin);
    if (others != other.tiles.end()) length = std::min(length, others->begin);
    return whole_prefix(length);
}

RopePosition ImageLayout::rope(int position) const {
    const auto next = std::ranges::upper_bound(tiles, position, {}, &ImageTile::end);
    if (next != tiles.end() && next->begin <= position) return next->rope[position - next->begin];
    const int time = next == tiles.begin() ? position : next[-1].rope_end + position - next[-1].end;
    return {time, time, time, 0};
}

int ImageLayout::position_from(int time) const {
    int position = time;
    for (const ImageTile& tile : tiles) {
        if (time >= tile.rope_end) {
            position = tile.end + time - tile.rope_end;
        } else if (time > tile.rope[0][0]) {
            const auto row =
                std::ranges::lower_bound(tile.rope, time, {}, [](const auto& row) { return row[0]; });
            return tile.begin + (row - tile.rope.begin());
        }
    }
    return position;
}

}  // namespace pydflash
