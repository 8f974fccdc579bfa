#include "llama/projector.h"

#include <mtmd.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "core/checks.h"
#include "core/gguf_file.h"
#include "llama/model.h"
#include "runtime/backends.h"

namespace pydflash {
namespace {

constexpr int kMaxImageSide = 1 << 17;
constexpr int kMaxImageTokens = 1 << 16;

// Of a projector that does not state the most tokens of a tile. Gemma 3's have so many.
constexpr int kUsualTileRows = 256;

mtmd_context_params projector_params(const TargetModel& model, const TargetOptions& options) {
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = options.mmproj_offload && !model.output_device().is_cpu();
    params.device = params.use_gpu ? model.output_device().ggml : nullptr;
    params.print_timings = false;
    params.n_threads = model.n_threads();
    if (options.flash_attn)
        params.flash_attn_type =
            *options.flash_attn ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.image_min_tokens = in_range("image_min_tokens", options.image_min_tokens, -1, kMaxImageTokens);
    params.image_max_tokens = in_range("image_max_tokens", options.image_max_tokens, -1, kMaxImageTokens);
    // A CPU gains nothing from encoding several tiles at once, and other requests would wait for all of them.
    if (!params.use_gpu) params.batch_max_tokens = 1;
    return params;
}

// The token that the model's own processor repeats for an image, or else a space.
int32_t find_placeholder(const TargetModel& model) {
    for (const char* name : {"<|image_pad|>", "<image_soft_token>", "<|image|>", "<image>", "[IMG]", " "}) {
        const std::vector<int32_t> tokens = model.tokenize(name, false, true);
        if (tokens.size() == 1 && !model.ends_generation(tokens[0])) return tokens[0];
    }
    int32_t token = 0;
    while (token + 1 < model.vocab_size() && model.ends_generation(token)) token++;
    return token;
}

std::vector<RopePosition> rope_positions(const mtmd_input_chunk* tile, int first) {
    std::vector<RopePosition> rows;
    for (size_t row = 0; row < mtmd_input_chunk_get_n_tokens(tile); row++) {
        const auto [t, x, y, z] =
            mtmd_image_tokens_get_decoder_pos(mtmd_input_chunk_get_tokens_image(tile), first, row);
        rows.push_back({static_cast<int>(t), static_cast<int>(y), static_cast<int>(x), static_cast<int>(z)});
    }
    return rows;
}

}  // namespace

Projector::Projector(const TargetModel& model, const TargetOptions& options)
    : path_(options.mmproj), width_(llama_model_n_embd_inp(model.get())) {
    const mtmd_context_params params = projector_params(model, options);
    // mtmd pads this family's images by their place in the prompt, which an image's own tokens cannot show.
    const GgufFile file(path_);
    for (const char* key : {"clip.projector_type", "clip.vision.projector_type"})
        require<ModelError>(file.text(key, "") != "deepseek4v", path_,
                            ": DeepSeek V4's projector is not supported");
    require<ModelError>(file.number("clip.has_vision_encoder", 0), path_,
                        ": this projector does not read images");
    {
        // The estimate switches mtmd's one log callback off and on again.
        static std::mutex logging;
        const std::lock_guard lock(logging);
        mtmd_log_set(capture_log, nullptr);
        take_logged_errors();
        const mtmd_memory_usage usage = mtmd_get_memory_usage(path_.c_str(), params);
        if (usage.backend_mem_usage.empty())
            throw ModelError(concat(path_, ": llama.cpp cannot load it: ", take_logged_errors()));
        if (usage.use_non_causal) bidirectional_rows_ = std::max(usage.image_max_tokens, kUsualTileRows);
        for (const auto& [device, bytes] : usage.backend_mem_usage)
            device_bytes_[device == params.device ? model.output_device().name : "cpu"] += bytes;
    }
    if (model.dry_run()) return;

    context_.reset(mtmd_init_from_file(path_.c_str(), model.get(), params), mtmd_free);
    if (!context_) {
        const std::string reason = take_logged_errors();
        require<OutOfMemory>(reason.find("alloc") == std::string::npos, "there is no memory for ", path_,
                             ": ", reason);
        throw ModelError(concat(path_, ": llama.cpp cannot load it for this target: ", reason));
    }
    placeholder_ = find_placeholder(model);

    const Chunks first = cut(512, 512, nullptr, 1), both = cut(512, 512, nullptr, 2);
    numbers_images_ =
        !std::ranges::equal(first.tokens, std::span(both.tokens).subspan(first.tokens.size())) ||
        rope_positions(first.tiles.back(), 0) != rope_positions(both.tiles.back(), 0);
}

// Without pixels, mtmd only works out the tokens and the tiles' sizes, which takes no time.
Projector::Chunks Projector::cut(int width, int height, const uint8_t* rgb, int copies) const {
    const mtmd::bitmap_ptr bitmap(mtmd_bitmap_init(in_range("an image's width", width, 1, kMaxImageSide),
                                                   in_range("an image's height", height, 1, kMaxImageSide),
                                                   rgb));
    const mtmd_input_part part{nullptr, bitmap.get()};
    const std::vector<const mtmd_input_part*> parts(copies, &part);
    Chunks chunks{{mtmd_input_chunks_init(), mtmd_input_chunks_free}};
    take_logged_errors();
    if (mtmd_tokenize_from_parts(context_.get(), chunks.owner.get(), parts.data(), copies, false))
        throw std::invalid_argument(concat("the projector cannot take an image of ", width, " x ", height,
                                           " pixels: ", take_logged_errors()));
    for (size_t i = 0; i < mtmd_input_chunks_size(chunks.owner.get()); i++) {
        const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks.owner.get(), i);
        size_t count = mtmd_input_chunk_get_n_tokens(chunk);
        if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) {
            const llama_token* tokens = mtmd_input_chunk_get_tokens_text(chunk, &count);
            require<ModelError>(
                !std::count(tokens, tokens + count, LLAMA_TOKEN_NULL), path_,
                " does not fit the target, whose vocabulary lacks tokens that go around an image");
            chunks.tokens.insert(chunks.tokens.end(), tokens, tokens + count);
        } else {
            require(count > 0, "the projector makes no tokens of an image of ", width, " x ", height,
                    " pixels");
            chunks.tokens.insert(chunks.tokens.end(), count, kImageToken);
            chunks.tiles.push_back(chunk);
        }
    }
    return chunks;
}

// mtmd counts the images of one call, so copies of this one stand for those that come before it.
Projector::Chunks Projector::cut_at(int width, int height, int index) const {
    in_range("an image's index", index, 0, kMaxImages - 1);
    if (!numbers_images_ || index == 0) return cut(width, height, nullptr, 1);
    const Chunks before = cut(width, height, nullptr, index);
    Chunks all = cut(width, height, nullptr, index + 1);
    all.tokens.erase(all.tokens.begin(), all.tokens.begin() + before.tokens.size());
    all.tiles.erase(all.tiles.begin(), all.tiles.begin() + before.tiles.size());
    return all;
}

std::vector<int32_t> Projector::tokens(int width, int height, int index) const {
    return cut_at(width, height, index).tokens;
}

ImageLayout Projector::lay_out(std::span<const int32_t> prompt, std::span<const Image> images) const {
    ImageLayout layout;
    for (int index = 0; index < std::ssize(images); index++) {
        const Image& image = images[index];
        require(!image.hash.empty() && image.rgb, "image ", index, " lacks its hash or its pixels");
        const Chunks chunks = cut_at(image.width, image.height, index);
        for (int number = 0; const mtmd_input_chunk* tile : chunks.tiles) {
            const int rows = mtmd_input_chunk_get_n_tokens(tile);
            const int begin = std::ranges::find(prompt.subspan(layout.end()), kImageToken) - prompt.begin();
            require(begin + rows <= std::ssize(prompt) &&
                        std::ranges::count(prompt.subspan(begin, rows), kImageToken) == rows,
                    "the prompt lacks the tokens of image ", index);
            require(!bidirectional_rows_ || rows <= bidirectional_rows_, "image ", index, " makes ", rows,
                    " tokens that must be read at once, but at most ", bidirectional_rows_, " can be");
            const int first = layout.rope(begin)[0];
            layout.tiles.push_back({begin, begin + rows, index, number++, image.hash,
                                    rope_positions(tile, first), first + mtmd_input_chunk_get_n_pos(tile)});
        }
    }
    require(layout.end() < std::ssize(prompt), "a prompt cannot end with an image");
    return layout;
}

Projector::Encoding::Encoding(const Projector& projector, const Image& image) : projector_(projector) {
    const std::vector<uint8_t> rgb = image.rgb();
    require(rgb.size() == size_t{3} * image.width * image.height, "an image of ", image.width, " x ",
            image.height, " pixels came with ", rgb.size(), " bytes");
    Chunks chunks = projector.cut(image.width, image.height, rgb.data(), 1);
    require<std::logic_error>(chunks.tokens == projector.tokens(image.width, image.height, 0),
                              "the projector's tokens for an image depend on more than its size");
    pixels_ = std::move(chunks.owner);
    inputs_ = std::move(chunks.tiles);
}

void Projector::Encoding::advance() {
    const mtmd::batch_ptr batch(mtmd_batch_init(projector_.context_.get()));
    size_t end = tiles_.size();
    take_logged_errors();
    while (end < inputs_.size() && mtmd_batch_add_chunk(batch.get(), inputs_[end]) == 0) end++;
    if (mtmd_batch_encode(batch.get()))
        throw std::runtime_error("llama.cpp failed to encode an image: " + take_logged_errors());
    while (tiles_.size() < end) {
        const mtmd_input_chunk* tile = inputs_[tiles_.size()];
        const std::span<const float> values(mtmd_batch_get_output_embd(batch.get(), tile),
                                            mtmd_input_chunk_get_n_tokens(tile) * projector_.width_);
        require<std::runtime_error>(
            std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
            "the projector gave numbers that are not finite; try its F32 or BF16 file");
        tiles_.emplace_back(values.begin(), values.end());
    }
    if (finished()) pixels_.reset();
}

}  // namespace pydflash
