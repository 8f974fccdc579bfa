#include "engine/prompt_cache.h"

#include <algorithm>

#include "core/checks.h"

namespace pydflash {
namespace {

// Copying a conversation to or from the host is worth it if that saves reading this fraction of it.
constexpr int kCopiesPerRead = 64;

// A prompt's last token is read again, for its logits.
int shared_prefix(const Job& job, std::span<const int32_t> cached, const ImageLayout& cached_images) {
    const auto most = std::span(job.tokens).first(job.tokens.size() - 1);
    return job.images.shared_prefix(cached_images, std::ranges::mismatch(most, cached).in1 - most.begin());
}

int shared_prefix(const Job& job, const TargetContext::SavedSlot& saved) {
    return shared_prefix(job, saved.tokens, saved.images);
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
      slots_(options.n_parallel) {}

int PromptCache::shared_with(int slot, const Job& job) const {
    const bool allowed = job.request.cache_prompt && job.request.cache_salt == slots_[slot].salt;
    return allowed ? shared_prefix(job, target_.tokens(slot), target_.images(slot)) : 0;
}

// Whether keeping only `shared` of a slot's tokens would lose turns of a chat that is likely to go on.
bool PromptCache::ends_chat(int slot, int shared) const {
    const int settled = std::min<int>(slots_[slot].settled, target_.tokens(slot).size());
    return shared < settled && shared < target_.last_border(std::span(target_.tokens(slot)).first(settled));
}

// The slot that has the most for the prompt. A prefix that is a small part of both texts, such as a
// template's first line, does not count. For a chat that is less than half of the shorter, and else a tenth
// of the longer.
std::optional<int> PromptCache::best_slot(std::span<const int> free, const Job& job) const {
    std::optional<int> best;
    std::pair most(0, 0);
    for (int slot : free) {
        const int shared = shared_with(slot, job);
        const auto [shorter, longer] = std::minmax({target_.tokens(slot).size(), job.request.prompt.size()});
        const bool small = 2u * shared < shorter && (10u * shared < longer || ends_chat(slot, shared));
        const std::pair offered(target_.reusable(slot, shared), shared);
        if (offered > most && !small) {
            best = slot;
            most = offered;
        }
    }
    return best;
}

// That slot, or else the one that has rested longest. A chat that host memory cannot take keeps its slot
// while another is empty, and prepare() copies the prefix.
int PromptCache::choose_slot(std::span<const int> free, const Job& job) const {
    const int idlest = std::ranges::min(free, {}, [&](int slot) { return slots_[slot].last_used; });
    const std::optional<int> best = best_slot(free, job);
    if (!best || better_than(*best, job)) return idlest;
    const bool spared =
        !max_bytes_ && target_.tokens(idlest).empty() && ends_chat(*best, shared_with(*best, job));
    return spared ? idlest : *best;
}

// The saved conversation that has the most for the request, if that is worth copying into the slot.
std::shared_ptr<const PromptCache::Saved> PromptCache::better_than(int slot, const Job& job) const {
    const int kept = target_.reusable(slot, shared_with(slot, job));
    std::shared_ptr<const Saved> best;
    int most = kept;
    for (const std::shared_ptr<const Saved>& saved : saved_) {
        if (!job.request.cache_prompt || job.request.cache_salt != saved->salt) continue;
        const int offered = target_.reusable(saved->target, shared_prefix(job, saved->target));
        if (offered > most && offered - kept >= std::ssize(saved->target.tokens) / kCopiesPerRead)
            best = saved, most = offered;
    }
    return best;
}

int PromptCache::prepare(int index, std::span<const int> free, const Job& job) {
    std::shared_ptr<const Saved> found = better_than(index, job);

    // A conversation that goes on needs no copy of its earlier self.
    if (found) {
        saved_.remove(found);
        if (shared_prefix(job, found->target) < found->settled) saved_.push_front(found);
    } else if (const int other = best_slot(free, job).value_or(index);
               other != index && target_.reusable(other, shared_with(other, job)) > 0) {
        found = std::make_shared<const Saved>(copy_of(other));
    }
    const int length = target_.tokens(index).size(), shared = shared_with(index, job);
    if (max_bytes_ && shared < std::min(slots_[index].settled, length - length / kCopiesPerRead)) save(index);
    if (found) {
        target_.restore(index, found->target);
        sources_.restore(index, found->drafters);
    } else if (!shared) {
        clear(index);
    }
    slots_[index].salt = job.request.cache_salt;
    const int kept = rewind_for(index, job);
    if (!job.request.cache_prompt) slots_[index].settled = 0;
    return kept;
}

int PromptCache::rewind_for(int index, const Job& job) {
    const std::span<const int32_t> prompt = job.tokens;
    int kept = shared_prefix(job, target_.tokens(index), target_.images(index));
    // A drafter can also keep fewer tokens than it offers. The target may not, so it is asked last.
    kept = job.images.whole_prefix(sources_.reusable(index, kept, prompt.size()));
    kept = target_.reusable(index, kept);
    rewind(index, kept, prompt.size());
    target_.set_images(index, job.images);
    target_.plan_checkpoints(index, prompt);
    sources_.begin_prompt(index, prompt, target_.planned_checkpoints(index));
    slots_[index].last_used = ++prompts_;
    slots_[index].settled = target_.settled_length(prompt);
    return kept;
}

PromptCache::Saved PromptCache::copy_of(int slot) {
    return {target_.save(slot), sources_.save(slot), slots_[slot].settled, slots_[slot].salt};
}

void PromptCache::save(int slot) {
    if (target_.state_bytes(slot) > max_bytes_) return;
    Saved saved = copy_of(slot);
    std::vector<SlotState>& checkpoints = saved.target.checkpoints;
    while (saved.bytes() > max_bytes_ && !checkpoints.empty()) checkpoints.erase(checkpoints.begin());
    if (saved.bytes() > max_bytes_) return;

    saved_.push_front(std::make_shared<const Saved>(std::move(saved)));
    size_t total = 0;
    saved_.remove_if([&](const auto& entry) { return (total += entry->bytes()) > max_bytes_; });
}

void PromptCache::clear(int slot) {
    slots_[slot].settled = 0;
    rewind(slot, 0, 0);
}

void PromptCache::rewind(int slot, int kept, int length) {
    target_.rewind(slot, kept);
    sources_.rewind(slot, kept, length);
}

}  // namespace pydflash
