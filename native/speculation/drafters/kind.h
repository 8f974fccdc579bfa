// The interface of a kind of drafter. Each kind is a file in this folder, and an entry in kinds.cpp.
#pragma once

#include <span>

#include "core/checks.h"
#include "core/gguf_file.h"
#include "pydflash/head.h"

namespace pydflash {

class Drafter;
class TargetModel;
struct TargetOptions;

// Files of this architecture hold the DFlash backbone, whose hidden states go to the head. The head of any
// other gets the target's newest hidden state.
constexpr std::string_view kDflashArchitecture = "dflash";

// A head as its file describes it: settings, and views of weights that have not been read yet.
struct HeadModel {
    virtual ~HeadModel() = default;
    virtual std::unique_ptr<Head> make_head(const TargetHead& target, bool screen,
                                            const Placement& placement) const = 0;

    // Its tables with a row for each of the target's tokens. They may be padded with more.
    std::vector<Array> token_tables;

    // Only a head without a backbone sets these.
    int hidden_size = 0, vocab_size = 0;
    int steps = 0;  // the tokens that it drafts in a round
};

struct DrafterKind {
    std::string_view name;
    std::string_view architecture;  // the file's general.architecture; empty: any of llama.cpp's models
    std::string_view spec_type;     // llama.cpp's name for it, without "draft-"

    // Tells it from other kinds of its architecture. Null takes any file that is left.
    bool (*matches)(const GgufFile& file);

    // Checks and takes the head's keys and tensors. `hidden_size` is the backbone's, or 0.
    std::unique_ptr<HeadModel> (*read)(GgufFile& file, int hidden_size);

    // In place of `read`, for a kind whose file llama.cpp loads.
    std::unique_ptr<Drafter> (*make)(const TargetModel& target, const std::string& path,
                                     const TargetOptions&);

    // Whether its backbone and head still guess well at twice the block that they were trained for.
    bool doubles_block = false;
};

template <class Kind>
std::unique_ptr<Drafter> make_kind(const TargetModel& target, const std::string& path,
                                   const TargetOptions& options) {
    return std::make_unique<Kind>(target, path, options);
}

// A kind's `read`, for a HeadModel whose constructor does the reading.
template <class Model>
std::unique_ptr<HeadModel> read_head(GgufFile& file, int hidden_size) {
    return std::make_unique<Model>(file, hidden_size);
}

std::span<const DrafterKind* const> drafter_kinds();

const DrafterKind& find_kind(const GgufFile& file);

// The same for a target's drafter, which may be its own MTP layer.
const DrafterKind& find_kind(const std::string& target, const std::string& draft);

}  // namespace pydflash
