// What a saved conversation holds, and how a generator knows that its caches are of use.
#pragma once

#include "core/stored_state.h"
#include "engine/job.h"
#include "llama/context.h"
#include "pydflash/conversation.h"

namespace pydflash {

struct Conversation::Content {
    std::vector<int32_t> prompt;  // with kImageToken for the images' rows
    std::vector<Image> images;    // without their pixels
    std::string cache_salt;
    uint64_t text = 0;        // a hash of what the tokens spell
    uint64_t arithmetic = 0;  // a hash of all that decides the bits of `state`, and their layout
    StoredState state;        // the caches, with all tokens but the last
};

// The hash for Content::arithmetic.
uint64_t identify_arithmetic(const TargetModel& model, const TargetContext& target,
                             const TargetOptions& options, const std::string& draft_path,
                             const GeneratorInfo& info);

std::shared_ptr<const Conversation> conversation_of(const Job& job, const TargetModel& model,
                                                    uint64_t arithmetic, StoredState state);

// The request that restores a conversation with this model: without its caches if they are of no use.
Request adapted_to(Request request, const TargetModel& model, uint64_t arithmetic);

}  // namespace pydflash
