#include "engine/prompt_cache.h"

#include <algorithm>
#include <utility>

#include "core/checks.h"
#include "engine/conversation.h"

namespace pydflash {
namespace {

// Copying a conversation to or from the host is worth it if that saves reading this fraction of it.
constexpr int kCopiesPerRead = 64;

// Another slot's cache is taken only if it saves reading so many tokens, since its states must be copied.
constexpr int kLeastTakenTokens = 16;

// For a drafter to get its whole window, the target may go back to a checkpoint that lies so much earlier.
constexpr int kMostExtraTokens = 1024;

// A prompt's last token is read again, for its logits.
int shared_prefix(const Job& job, std::span<const int32_t> cached, const ImageLayout& cached_images) {
    const auto most = std::span(job.tokens).first(job.tokens.size() - 1);
    return job.images.shared_prefix(cached_images, std::ranges::mismatch(most, cached).in1 - most.begin());
}

int shared_prefix(const Job& job, const TargetContext::SavedSlot& saved) {
    return shared_prefix(job, saved.tokens, saved.images);
}

}  // namespace

int common_prefix(const Job& job, const Job& other) {
    if (!job.request.cache_prompt || job.request.cache_salt != other.request.cache_salt) return 0;
    return shared_prefix(job, std::span(other.tokens).first(other.tokens.size() - 1), other.images);
}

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

int PromptCache::offered_by(const Saved& saved, const Job& job) const {
    const bool allowed =
        saved.job == job.id || (job.request.cache_prompt && job.request.cache_salt == saved.salt);
    return allowed ? target_.reusable(saved.target, shared_prefix(job, saved.target)) : 0;
}

int PromptCache::cached_prefix(const Job& job) const {
    int longest = 0;
    for (int slot = 0; slot < std::ssize(slots_); slot++) longest = std::max(longest, offered_by(slot, job));
    for (const auto& saved : saved_) longest = std::max(longest, offered_by(*saved, job));
    return longest;
}

// How many of a slot's `shared` tokens would stay. A drafter can also keep fewer tokens than it offers. The
// target may not, so it is asked last.
int PromptCache::kept_of(int slot, int shared, const Job& job) {
    const auto kept = [&](int wanted) {
        return target_.reusable(slot, job.images.whole_prefix(sources_.reusable(slot, wanted)));
    };
    const int preferred = sources_.with_whole_windows(slot, shared, job.tokens.size());
    if (job.moves_conversation()) return kept(shared);
    return preferred - kept(preferred) <= kMostExtraTokens ? kept(preferred) : kept(shared);
}

bool PromptCache::loses_conversation(int slot, int shared) const {
    const int length = target_.tokens(slot).size();
    return shared < std::min(slots_[slot].settled, length - length / kCopiesPerRead);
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

int PromptCache::idlest(std::span<const int> slots) const {
    return std::ranges::min(slots, {}, [&](int slot) { return slots_[slot].last_used; });
}

// That slot, or else the one that has rested longest. A chat keeps its slot while another is empty, and the
// two then share the prefix.
int PromptCache::choose_slot(std::span<const int> free, const Job& job) const {
    const int other = idlest(free);
    if (const std::optional<uint64_t> label = job.request.replaces) {
        const auto own = std::ranges::find(free, *label, [&](int slot) { return slots_[slot].label; });
        return own == free.end() ? other : *own;
    }
    const std::optional<int> best = best_slot(free, job);
    if (!best || better_than(offered_by(*best, job), job)) return other;
    const bool spared = (target_.shares_cells() || !max_bytes_) && target_.tokens(other).empty() &&
                        ends_chat(*best, shared_with(*best, job));
    return spared ? other : *best;
}

// The saved conversation that has the most for the request, if that is worth copying to a slot which has
// `kept` tokens for it.
std::shared_ptr<const PromptCache::Saved> PromptCache::better_than(int kept, const Job& job) const {
    std::shared_ptr<const Saved> best;
    int most = kept;
    for (const std::shared_ptr<const Saved>& saved : saved_) {
        const int offered = offered_by(*saved, job);
        if (offered > most && offered - kept >= std::ssize(saved->target.tokens) / kCopiesPerRead)
            best = saved, most = offered;
    }
    return best;
}

void PromptCache::share_prefix(int index, const Job& job) {
    release(index);
    Slot& slot = slots_[index];
    const int shared = shared_with(index, job);
    int source = index, most = kept_of(index, shared, job);
    for (int other = 0, least = most + kLeastTakenTokens; other < std::ssize(slots_); other++) {
        if (offered_by(other, job) < least) continue;
        const int kept = kept_of(other, shared_with(other, job), job);
        if (kept >= least) source = other, most = kept, least = kept + 1;
    }

    // A conversation that goes on needs no copy of its earlier self.
    slot.coming = better_than(offered_by(source, job), job);
    if (job.request.restore && most + 1 < std::ssize(job.tokens)) {
        if (std::shared_ptr<const Saved> loaded = load(job)) slot.coming = std::move(loaded);
    }
    if (const std::shared_ptr<const Saved>& found = slot.coming) {
        saved_.remove(found);
        if (found->job != job.id && shared_prefix(job, found->target) < found->settled)
            saved_.push_front(found);
    } else if (source != index && !target_.shares_cells()) {
        slot.coming = std::make_shared<const Saved>(copy_of(source));
    }
    if (loses_conversation(index, shared)) save(index);
    if (source != index && target_.shares_cells()) {
        target_.clone(index, source);
        sources_.clone(index, source);
        slot.settled = slots_[source].settled;
    } else if (!shared) {
        rewind(index, 0, 0);
    }
    slot.salt = job.request.cache_salt;
    slot.label = job.request.label;
    rewind_for(index, job);
}

// The slot keeps the cells that it has for the same tokens, since other slots may share them.
void PromptCache::restore_prefix(int index, const Job& job, const std::function<bool(int)>& make_room) {
    const std::shared_ptr<const Saved> found = slots_[index].coming;
    if (!found) return;
    if (!target_.shares_cells() && !make_room(found->target.tokens.size())) return release(index);
    slots_[index].coming.reset();
    const int shared = shared_prefix(job, found->target);
    const RestoredPart part{std::min<int>(shared, target_.tokens(index).size()), shared};
    target_.restore(index, found->target, part);
    sources_.restore(index, found->drafters, part);
    slots_[index].settled = found->settled;
    rewind_for(index, job);
}

void PromptCache::rewind_for(int index, const Job& job) {
    const std::span<const int32_t> prompt = job.tokens;
    const int shared = shared_prefix(job, target_.tokens(index), target_.images(index));
    rewind(index, kept_of(index, shared, job), prompt.size());
    target_.set_images(index, job.images);
    target_.plan_checkpoints(index, prompt);
    sources_.begin_prompt(index, prompt, target_.planned_checkpoints(index));
    slots_[index].last_used = ++prompts_;
    if (job.moves_conversation() && target_.tokens(index).size() + 1 == prompt.size()) return;
    slots_[index].settled = job.request.cache_prompt ? target_.settled_length(prompt) : 0;
}

// Whether another slot can go back to just this slot's text.
bool PromptCache::has_copy(int slot) const {
    const std::vector<int32_t>& tokens = target_.tokens(slot);
    const int length = tokens.size();
    for (int other = 0; other < std::ssize(slots_); other++) {
        if (other == slot || slots_[other].salt != slots_[slot].salt) continue;
        const int common = std::ranges::mismatch(tokens, target_.tokens(other)).in1 - tokens.begin();
        const int shared = target_.images(slot).shared_prefix(target_.images(other), common);
        if (target_.reusable(other, shared) == length) return true;
    }
    return false;
}

void PromptCache::evict(int slot, const Job* job) {
    if (slots_[slot].coming) {
        release(slot);  // which has all that the slot has, and more
    } else if (job && !job->request.cache_prompt) {
        save(slot, job->id);
    } else if (loses_conversation(slot, 0) && !has_copy(slot)) {
        save(slot, job ? job->id : 0);
    }
    clear(slot);
}

void PromptCache::release(int slot) {
    if (slots_[slot].coming) keep(std::exchange(slots_[slot].coming, nullptr));
}

StoredState PromptCache::store(int slot) {
    StoredState state;
    state.add(std::min<int>(slots_[slot].settled, target_.tokens(slot).size()));
    target_.store(target_.save(slot), state);
    for (int drafter = 0; drafter < sources_.drafters(); drafter++)
        sources_.drafter(drafter).store(slot, state);
    return state;
}

// Null if the caches were saved with settings that lay them out otherwise. The text is then read again.
std::shared_ptr<const PromptCache::Saved> PromptCache::load(const Job& job) const {
    const auto tokens = std::span(job.tokens).first(job.tokens.size() - 1);
    StateReader reader(job.request.restore->content().state);
    try {
        Saved saved{.settled = reader.number(0, tokens.size()),
                    .salt = job.request.cache_salt,
                    .label = job.request.label,
                    .job = job.id};
        saved.target = target_.load(reader, tokens);
        StateReader::expect(saved.target.tokens.size() == tokens.size());
        saved.target.images = job.images;
        for (int drafter = 0; drafter < sources_.drafters(); drafter++)
            saved.drafters.push_back(sources_.drafter(drafter).load(reader, tokens));
        return std::make_shared<const Saved>(std::move(saved));
    } catch (const UnusableState&) {
        return nullptr;
    }
}

int PromptCache::erase(std::span<const uint64_t> labels) {
    size_t longest = 0;
    for (int slot = 0; slot < std::ssize(slots_); slot++) {
        if (!std::ranges::count(labels, slots_[slot].label)) continue;
        longest = std::max(longest, target_.tokens(slot).size());
        release(slot);
        clear(slot);
    }
    saved_.remove_if([&](const std::shared_ptr<const Saved>& saved) {
        const bool goes = std::ranges::count(labels, saved->label);
        if (goes) longest = std::max(longest, saved->target.tokens.size());
        return goes;
    });
    return longest;
}

PromptCache::Saved PromptCache::copy_of(int slot) {
    return {target_.save(slot), sources_.save(slot),
            std::min<int>(slots_[slot].settled, target_.tokens(slot).size()), slots_[slot].salt,
            slots_[slot].label};
}

void PromptCache::save(int slot, uint64_t job) {
    if (!max_bytes_ || target_.state_bytes(slot) > max_bytes_) return;
    Saved saved = copy_of(slot);
    saved.job = job;
    std::vector<SlotState>& checkpoints = saved.target.checkpoints;
    while (saved.bytes() > max_bytes_ && !checkpoints.empty()) checkpoints.erase(checkpoints.begin());
    keep(std::make_shared<const Saved>(std::move(saved)));
}

void PromptCache::keep(std::shared_ptr<const Saved> saved) {
    if (saved->bytes() > max_bytes_) return;
    saved_.remove(saved);
    saved_.push_front(std::move(saved));
    size_t total = 0;
    saved_.remove_if([&](const auto& entry) { return (total += entry->bytes()) > max_bytes_; });
}

void PromptCache::clear(int slot) {
    slots_[slot] = {};
    rewind(slot, 0, 0);
}

void PromptCache::clear_all() {
    saved_.clear();
    for (int slot = 0; slot < std::ssize(slots_); slot++) clear(slot);
}

void PromptCache::rewind(int slot, int kept, int length) {
    target_.rewind(slot, kept);
    sources_.rewind(slot, kept, length);
}

}  // namespace pydflash
