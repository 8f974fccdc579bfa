#include "speculation/drafters/draft_file.h"

#include "heads/vocabulary.h"
#include "llama/context.h"

namespace pydflash {
namespace {

constexpr int kFormatVersion = 1;
constexpr int kLongestDoubledBlock = 32;

}  // namespace

DraftFile::DraftFile(const std::string& path) : path(path) {
    blaming(path, [&] {
        GgufFile file(path);
        const int version = file.integer("pydflash.format_version", 1, INT32_MAX, 1);
        require(version <= kFormatVersion, "format version ", version, " needs a newer pydflash");
        const DrafterKind& found = find_kind(file);
        require(found.read, "architecture '", file.text("general.architecture"),
                "' is not a drafter's with a head of its own");
        kind = found.name;
        if (found.architecture == kDflashArchitecture) backbone.emplace(file);
        if (found.doubles_block && 2 * backbone->block <= kLongestDoubledBlock) backbone->long_block *= 2;
        head = found.read(file, backbone ? backbone->hidden : 0);
        file.refuse_rest();

        hidden = backbone ? backbone->hidden : head->hidden_size;
        tokens = backbone ? file.integer("pydflash.vocab_size", 1, INT32_MAX, 0) : head->vocab_size;
        target_layers = file.integer("pydflash.target_block_count", 1, INT32_MAX, 0);
        scales_as_target = backbone && !backbone->embedding && file.number("dflash.embedding_scale", 0) == 0;
        token_tables = head->token_tables;
        if (backbone && backbone->embedding) token_tables.push_back(backbone->embedding);
    });
}

std::vector<std::string> DraftFile::fit_problems(int64_t target_hidden, int64_t target_tokens,
                                                 int layers) const {
    std::vector<std::string> problems;
    const auto report = [&](const auto&... parts) { problems.push_back(concat("the drafter", parts...)); };
    if (hidden != target_hidden)
        report("'s hidden size is ", hidden, ", but the target's is ", target_hidden);

    int64_t other_tokens = tokens == target_tokens ? 0 : tokens;
    for (const Array& table : token_tables) {
        const int64_t padding = table.shape[0] - target_tokens;
        if (!other_tokens && (padding < 0 || padding > kMaxPadding)) other_tokens = table.shape[0];
    }
    // The mask token is looked up in the target's embeddings, unless the drafter brings its own.
    const bool borrows_mask = backbone && !backbone->mask_embedding && !backbone->embedding;
    if (other_tokens) {
        report("'s vocabulary size is ", other_tokens, ", but the target's is ", target_tokens);
    } else if (borrows_mask && backbone->mask_token >= target_tokens) {
        report("'s mask token is ", backbone->mask_token, ", but the target has ", target_tokens, " tokens");
    }

    const int last_feature = backbone ? std::ranges::max(backbone->target_layers) : 0;
    if (layers && target_layers && target_layers != layers) {
        report(" is for a target of ", target_layers, " layers, but this one has ", layers);
    } else if (layers && last_feature > layers) {
        report(" reads layer ", last_feature - 1, ", but the target has ", layers, " layers");
    }
    return problems;
}

void DraftFile::check_fit(int64_t target_hidden, int64_t target_tokens, int layers) const {
    std::string all;
    for (const std::string& problem : fit_problems(target_hidden, target_tokens, layers))
        all += (all.empty() ? "" : "; ") + problem;
    require<ModelError>(all.empty(), path, " does not fit the target: ", all);
}

Features DraftFile::features(int layers) const {
    if (!backbone) return {.layers = {layers}, .newest_only = true, .max_depth = head->steps};
    return {.layers = backbone->target_layers,
            .max_depth = backbone->sample_from_anchor ? backbone->block : backbone->block - 1};
}

DraftDescription describe_draft(const std::string& path) {
    const DraftFile file(path);
    const int table_rows = file.token_tables.empty() ? 0 : file.token_tables.front().shape[0];
    return {.kind = file.kind,
            .layers = file.backbone ? static_cast<int>(file.backbone->layers.size()) : 0,
            .hidden_size = file.hidden,
            .vocab_size = file.tokens ? file.tokens : table_rows};
}

void check_draft(const std::string& path) {
    const DraftFile file(path);
}

}  // namespace pydflash
