// A vision model's projector (mmproj), as llama.cpp's mtmd loads it. It turns an image into rows of
// embeddings.
#pragma once

#include <map>

#include "llama/image_layout.h"
#include "pydflash/generator.h"

struct mtmd_context;
struct mtmd_input_chunk;
struct mtmd_input_chunks;

namespace pydflash {

class TargetModel;

class Projector {
public:
    // An image on its way through the encoder.
    class Encoding {
    public:
        // Asks for the image's pixels, and scales and cuts them as the model wants.
        Encoding(const Projector& projector, const Image& image);

        // Encodes the next tiles. Their grouping depends on the image alone, and so do their bits.
        void advance();

        bool finished() const { return tiles_.size() == inputs_.size(); }
        const std::vector<std::vector<float>>& tiles() const { return tiles_; }  // the embeddings so far

    private:
        const Projector& projector_;
        std::shared_ptr<mtmd_input_chunks> pixels_;
        std::vector<const mtmd_input_chunk*> inputs_;
        std::vector<std::vector<float>> tiles_;
    };

    // In a dry run, it reads no weights and can only tell its sizes.
    Projector(const TargetModel& model, const TargetOptions& options);

    int width() const { return width_; }  // of a row of embeddings

    // If a tile's rows see each other, they must be in one pass. This is the most that a tile then has, or
    // 0 where attention stays causal.
    int bidirectional_rows() const { return bidirectional_rows_; }

    // Weights and compute buffers, by the device's name.
    const std::map<std::string, size_t>& device_bytes() const { return device_bytes_; }

    // What drafters see in place of an image's rows.
    int32_t placeholder() const { return placeholder_; }

    // See Tokenizer::image_tokens().
    std::vector<int32_t> tokens(int width, int height, int index) const;

    // Matches a prompt's runs of kImageToken with the tiles of its images.
    ImageLayout lay_out(std::span<const int32_t> prompt, std::span<const Image> images) const;

private:
    struct Chunks {
        std::shared_ptr<mtmd_input_chunks> owner;
        std::vector<int32_t> tokens;
        std::vector<const mtmd_input_chunk*> tiles;
    };

    Chunks cut(int width, int height, const uint8_t* rgb, int copies) const;
    Chunks cut_at(int width, int height, int index) const;

    const std::string path_;
    std::shared_ptr<mtmd_context> context_;
    int width_, bidirectional_rows_ = 0;
    std::map<std::string, size_t> device_bytes_;
    int32_t placeholder_ = 0;
    bool numbers_images_ = false;  // an image's tokens or positions depend on how many come before it
};

}  // namespace pydflash
