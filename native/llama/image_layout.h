// Where a text has images, and the RoPE positions that follow from that.
#pragma once

#include <array>
#include <string>
#include <vector>

namespace pydflash {

// M-RoPE's four positions: time, row, column, and one that few models use. Plain RoPE reads the first.
using RopePosition = std::array<int32_t, 4>;

// A run of rows that hold an image's embeddings in place of tokens. A large image may be cut into many.
struct ImageTile {
    int begin, end;  // positions in the text
    int image;       // which of the request's images it is from
    int number;      // among that image's tiles
    std::string hash;
    std::vector<RopePosition> rope;  // of each row
    int rope_end;                    // of the token after it. With M-RoPE, a tile takes fewer than its rows

    int rows() const { return end - begin; }
};

struct ImageLayout {
    std::vector<ImageTile> tiles;  // in the order of the text

    int end() const { return tiles.empty() ? 0 : tiles.back().end; }

    // The tile that has a row at this position, or null.
    const ImageTile* tile_at(int position) const;

    // The longest prefix of at most `length` rows that does not end inside a tile.
    int whole_prefix(int length) const;

    // The same for two texts whose first `length` tokens are equal, up to the first image that differs.
    int shared_prefix(const ImageLayout& other, int length) const;

    RopePosition rope(int position) const;

    // The first position whose RoPE time is at least `time`.
    int position_from(int time) const;
};

}  // namespace pydflash
