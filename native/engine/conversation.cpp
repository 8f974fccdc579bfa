#include "engine/conversation.h"

#include <filesystem>

#include "core/checks.h"
#include "core/hash.h"
#include "core/watched_files.h"
#include "runtime/backends.h"

namespace pydflash {
namespace {

uint64_t hash_of_text(std::span<const int32_t> prompt, const TargetModel& model) {
    std::string text;
    for (int32_t token : prompt) {
        const bool known = token >= 0 && token < model.vocab_size();
        text += known ? model.piece(token, /*special=*/true) : std::to_string(token);
        text += '\0';
    }
    return hash_of(text);
}

}  // namespace

// Any other build may round differently, so the libraries count as the models do.
uint64_t identify_arithmetic(const TargetModel& model, const TargetContext& target,
                             const TargetOptions& options, const std::string& draft_path,
                             const GeneratorInfo& info) {
    std::vector<std::string> files;
    for (const auto& library : std::filesystem::directory_iterator(library_folder()))
        files.push_back(library.path());
    std::ranges::sort(files);
    files.insert(files.end(), {model.path(), draft_path, options.mmproj});
    std::string settings =
        concat(info.device_description, " ", info.kernels, " ", info.draft_kind, " ", info.draft_kernels, " ",
               options.mmproj_offload, " ", options.image_min_tokens, " ", options.image_max_tokens, " ",
               target.describe_cache());
    for (const auto& [path, scale] : options.lora) {
        files.push_back(path);
        settings += concat(" ", std::hexfloat, scale);
    }
    return hash_of(settings, WatchedFiles(files).identity());
}

std::shared_ptr<const Conversation> conversation_of(const Job& job, const TargetModel& model,
                                                    uint64_t arithmetic, StoredState state) {
    std::vector<int32_t> prompt = job.tokens;
    for (const ImageTile& tile : job.images.tiles)
        std::fill_n(prompt.begin() + tile.begin, tile.rows(), kImageToken);
    std::vector<Image> images;
    for (const Image& image : job.request.images) images.push_back({image.width, image.height, image.hash});
    const uint64_t text = hash_of_text(prompt, model);
    return std::make_shared<Conversation>(std::make_shared<Conversation::Content>(
        std::move(prompt), std::move(images), job.request.cache_salt, text, arithmetic, std::move(state)));
}

Request Conversation::request() const {
    Request request;
    request.prompt = content_->prompt;
    request.max_tokens = 0;
    request.cache_salt = content_->cache_salt;
    request.images = content_->images;
    for (Image& image : request.images) {
        image.rgb = []() -> std::vector<uint8_t> {
            throw std::invalid_argument(
                "the saved caches do not fit these settings, and the conversation's images cannot be read "
                "again");
        };
    }
    request.restore = std::make_shared<Conversation>(*this);
    return request;
}

Request adapted_to(Request request, const TargetModel& model, uint64_t arithmetic) {
    const Conversation::Content& content = request.restore->content();
    require(request.prompt == content.prompt, "a request that restores a conversation must have its prompt");
    require(hash_of_text(content.prompt, model) == content.text,
            "the conversation was saved with a model that has another vocabulary");
    if (content.arithmetic == arithmetic) return request;
    request.restore.reset();
    request.images.clear();
    request.prompt.erase(std::ranges::find(request.prompt, kImageToken), request.prompt.end());
    require(!request.prompt.empty(),
            "the conversation was saved with other models or settings, and it begins with an image, which "
            "cannot be read again");
    return request;
}

}  // namespace pydflash
