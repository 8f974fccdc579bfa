#include "engine/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace pydflash {
namespace {

// A request counts as short if so many like it fit in the pool.
constexpr int kShortRequests = 8;

}  // namespace

Scheduler::Scheduler(const TargetContext& target, const Sources& sources, PromptCache& cache,
                     PromptReader& prompts, const std::vector<std::unique_ptr<Job>>& jobs)
    : target_(target),
      sources_(sources),
      cache_(cache),
      prompts_(prompts),
      jobs_(jobs),
      slots_(jobs.size()) {}

void Scheduler::seat(int slot) {
    slots_[slot] = {.turn = ++turns_};
}

void Scheduler::schedule() {
    order_.clear();
    for (int slot = 0; slot < std::ssize(jobs_); slot++) {
        if (!jobs_[slot]) continue;
        jobs_[slot]->scheduled = false;
        order_.push_back(slot);
    }
    std::ranges::sort(order_, {}, [&](int slot) { return slots_[slot].turn; });
    prompts_.clear_stops();
    demand_ = {std::vector<int>(jobs_.size())};

    for (int slot : order_) {
        Job& job = *jobs_[slot];
        const bool seated = slots_[slot].stage == kSeated;
        if (seated && follows_another(slot)) continue;
        try {
            if (seated && slots_[slot].isolated) cache_.clear_all();
            job.scheduled = make_ready(slot);
            if (!job.scheduled || slots_[slot].isolated) return;
        } catch (const std::exception&) {
            job.fail(std::current_exception());
            cache_.clear(slot);
            demand_.lengths[slot] = 0;
            demand_.sharing = -1;
        }
    }
}

void Scheduler::isolate_jobs() {
    cache_.clear_all();
    for (int slot = 0; slot < std::ssize(jobs_); slot++) {
        if (!jobs_[slot]) continue;
        jobs_[slot]->scheduled = false;
        slots_[slot] = {.turn = slots_[slot].turn, .preempted = true, .isolated = true};
    }
}

// A prefix that an older request is about to read is worth waiting for. That request then stops at the
// prefix's end for a step, so that even its recurrent states and windows can be copied.
bool Scheduler::follows_another(int slot) {
    const Job& job = *jobs_[slot];
    int leader = -1, end = 0;
    for (int other : order_) {
        if (!jobs_[other]->scheduled) continue;
        const int common = common_prefix(job, *jobs_[other]);
        if (common > std::max<int>(end, target_.tokens(other).size())) leader = other, end = common;
    }
    const int least_gain = slots_[slot].follows ? 1 : prompts_.rows_worth_a_pass();
    slots_[slot].follows = leader >= 0 && end - cache_.cached_prefix(job) >= least_gain;
    if (slots_[slot].follows) prompts_.stop_at(leader, end);
    return slots_[slot].follows;
}

void Scheduler::set_demand(int slot, bool whole_prompt) {
    const Job& job = *jobs_[slot];
    const int after_step = target_.tokens(slot).size() + prompts_.most_rows_a_step() + job.budget() + 1;
    demand_.lengths[slot] = std::min(job.length_after_round(), whole_prompt ? INT32_MAX : after_step);
}

// A request starts only if there is room for the whole of the older prompts too, or it would soon be
// preempted. A short one may take the room that they have yet to fill, since it is likely to end before then.
bool Scheduler::make_ready(int slot) {
    const auto set_older_demands = [&](bool whole_prompts) {
        for (int older : order_) {
            if (jobs_[older]->scheduled) set_demand(older, whole_prompts);
        }
    };
    if (slots_[slot].stage != kRunning) {
        set_older_demands(slots_[slot].preempted ||
                          jobs_[slot]->length_after_round() > target_.n_ctx_pool() / kShortRequests);
        set_demand(slot, /*whole_prompt=*/true);
        if (!start(slot)) return false;
        set_older_demands(/*whole_prompts=*/false);
    }
    set_demand(slot, /*whole_prompt=*/false);
    return make_room(slot);
}

bool Scheduler::start(int index) {
    Slot& slot = slots_[index];
    Job& job = *jobs_[index];
    const Stopwatch preparing;
    if (slot.stage == kSeated) {
        demand_.sharing = index;
        const bool may_share = make_room(index);
        demand_.sharing = -1;
        if (!may_share) return false;
        cache_.share_prefix(index, job);
        slot.stage = kSharing;
    }
    if (make_room(index)) {
        cache_.restore_prefix(index, job, [&](int length) {
            const int usual = std::exchange(demand_.lengths[index], std::max(length, demand_.lengths[index]));
            const bool fits = make_room_from_idle_slots();
            demand_.lengths[index] = usual;
            return fits;
        });
        slot.stage = kRunning;
    }
    if (!slot.preempted) job.stats.cached_tokens = target_.tokens(index).size();
    if (!job.started()) job.stats.prompt_seconds += preparing.seconds();
    return slot.stage == kRunning;
}

bool Scheduler::make_room_from_idle_slots() {
    while (!has_room()) {
        std::vector<int> idle;
        for (int slot = 0; slot < std::ssize(jobs_); slot++) {
            if (!jobs_[slot] && !target_.tokens(slot).empty()) idle.push_back(slot);
        }
        if (idle.empty()) return false;
        cache_.evict(cache_.idlest(idle), nullptr);
    }
    return true;
}

// An older job that waits for a prefix has only an earlier text in its slot, so that goes too.
bool Scheduler::make_room(int index) {
    if (make_room_from_idle_slots()) return true;
    for (int other : order_ | std::views::reverse) {
        Slot& slot = slots_[other];
        if (other == index || jobs_[other]->scheduled || target_.tokens(other).empty()) continue;
        cache_.evict(other, slot.stage == kSeated ? nullptr : jobs_[other].get());
        if (std::exchange(slot.stage, kSeated) == kRunning) {
            slot.preempted = true;
            preemptions_++;
        }
        if (has_room()) return true;
    }
    return false;
}

CacheUsage Scheduler::usage() const {
    int waiting = 0;
    for (int slot = 0; slot < std::ssize(jobs_); slot++)
        waiting += jobs_[slot] && !jobs_[slot]->scheduled && !slots_[slot].follows;
    return {target_.used_cells(), waiting, preemptions_};
}

}  // namespace pydflash
