#include "decode/prompt_cache.h"

#include <algorithm>

#include "core/checks.h"

namespace pydflash {
namespace {

// Copying a conversation to or from the host is worth it if that saves reading this fraction of it.
constexpr int kCopiesPerRead = 64;

// A prompt's last token is read again, for its logits.
int shared_prefix(std::span<const int32_t> prompt, std::span<const int32_t> cached) {
    const auto most = prompt.first(prompt.size() - 1);
    return std::ranges::mismatch(most, cached).in1 - most.begin();
}

}  // namespace

size_t PromptCache::Saved::bytes() const {
    size_t total = target.bytes();
    for (const SavedDrafter& drafter : drafters) total += drafter.bytes;
    return total;
}

PromptCache::PromptCache(TargetContext& target, Sources& sources, const TargetOptions& options)
    : target_(target),
      sources_(sources),
      max_bytes_(in_range("cache_ram", options.cache_ram, -1, INT32_MAX) < 0
                     ? SIZE_MAX
                     : static_cast<size_t>(options.cache_ram) << 20),
      lanes_(options.n_parallel) {}

int PromptCache::shared_with(int lane, const Request& request) const {
    const bool allowed = request.cache_prompt && request.cache_salt == lanes_[lane].salt;
    return allowed ? shared_prefix(request.prompt, target_.tokens(lane)) : 0;
}

// The lane that shares the most with the prompt, or else has rested longest. Two kinds of prefix do not
// count: one that is a small part of both, such as a template's first line, and one whose conversation would
// be lost while another lane is empty.
int PromptCache::choose_lane(std::span<const int> free, const Request& request) const {
    const int idlest = std::ranges::min(free, {}, [&](int lane) { return lanes_[lane].last_used; });
    int best = idlest, most = 0;
    for (int lane : free) {
        const int shared = shared_with(lane, request);
        const bool small = 2u * shared < std::min(target_.tokens(lane).size(), request.prompt.size());
        const bool wasteful = shared < lanes_[lane].settled && !max_bytes_ && target_.tokens(idlest).empty();
        if (shared > most && !small && !wasteful) best = lane, most = shared;
    }
    return better_than(best, request) ? idlest : best;
}

// The saved conversation that has the most for the request, if that is worth copying into the lane.
std::shared_ptr<const PromptCache::Saved> PromptCache::better_than(int lane, const Request& request) const {
    const int kept = target_.reusable(lane, shared_with(lane, request));
    std::shared_ptr<const Saved> best;
    int most = kept;
    for (const std::shared_ptr<const Saved>& saved : saved_) {
        if (!request.cache_prompt || request.cache_salt != saved->salt) continue;
        const int offered =
            target_.reusable(saved->target, shared_prefix(request.prompt, saved->target.tokens));
        if (offered > most && offered - kept >= std::ssize(saved->target.tokens) / kCopiesPerRead)
            best = saved, most = offered;
    }
    return best;
}

int PromptCache::prepare(int index, const Request& request) {
    const std::shared_ptr<const Saved> found = better_than(index, request);

    // A conversation that goes on needs no copy of its earlier self.
    if (found) {
        saved_.remove(found);
        if (shared_prefix(request.prompt, found->target.tokens) < found->settled) saved_.push_front(found);
    }
    const int length = target_.tokens(index).size(), shared = shared_with(index, request);
    if (max_bytes_ && shared < std::min(lanes_[index].settled, length - length / kCopiesPerRead)) save(index);
    if (found) {
        target_.restore(index, found->target);
        sources_.restore(index, found->drafters);
    } else if (!shared) {
        clear(index);
    }
    lanes_[index].salt = request.cache_salt;
    const int kept = rewind_for(index, request.prompt);
    if (!request.cache_prompt) lanes_[index].settled = 0;
    return kept;
}

int PromptCache::rewind_for(int index, std::span<const int32_t> prompt) {
    int kept = shared_prefix(prompt, target_.tokens(index));
    // A drafter can also keep fewer tokens than it offers. The target may not, so it is asked last.
    kept = sources_.reusable(index, kept, prompt.size());
    kept = target_.reusable(index, kept);
    rewind(index, kept, prompt.size());
    target_.plan_checkpoints(index, prompt);
    lanes_[index].last_used = ++prompts_;
    lanes_[index].settled = target_.settled_length(prompt);
    return kept;
}

void PromptCache::save(int lane) {
    if (target_.state_bytes(lane) > max_bytes_) return;
    Saved saved{target_.save(lane), sources_.save(lane), lanes_[lane].settled, lanes_[lane].salt};
    std::vector<TargetContext::Checkpoint>& checkpoints = saved.target.checkpoints;
    while (saved.bytes() > max_bytes_ && !checkpoints.empty()) checkpoints.erase(checkpoints.begin());
    if (saved.bytes() > max_bytes_) return;

    saved_.push_front(std::make_shared<const Saved>(std::move(saved)));
    size_t total = 0;
    saved_.remove_if([&](const auto& entry) { return (total += entry->bytes()) > max_bytes_; });
}

void PromptCache::clear(int lane) {
    lanes_[lane].settled = 0;
    rewind(lane, 0, 0);
}

void PromptCache::rewind(int lane, int kept, int length) {
    target_.rewind(lane, kept);
    sources_.rewind(lane, kept, length);
}

}  // namespace pydflash
