#include "engine/sources.h"

#include <algorithm>

#include "core/checks.h"
#include "core/dump.h"

namespace pydflash {
namespace {

constexpr size_t kMaxClients = 16;

// llama.cpp's own pass keeps a copy of a recurrent state for each token of a draft's depth.
constexpr int kUsualRolledBack = 4;

}  // namespace

Features lookup_features(const TargetOptions& options) {
    return {.max_depth = std::clamp(options.max_draft.value_or(kUsualRolledBack), 1, kMaxTreeBudget)};
}

Sources::Sources(const TargetModel& model, const DraftOptions& draft, const TargetOptions& options) {
    if (auto drafter = make_drafter(model, draft, options)) drafters_.push_back(std::move(drafter));
    if (draft.lookup) lookup_ = lookup_features(options);
}

Sources::~Sources() {
    if (!dumps("calibration")) return;
    for (const auto& client : clients_) std::fputs(client->calibration.describe().c_str(), stderr);
}

Features Sources::features() const {
    Features all = drafters_.empty() ? lookup_.value_or(Features{}) : Features{};
    for (const auto& drafter : drafters_) {
        const Features own = drafter->features();
        require(all.layers.empty() || own.layers.empty(), "only one drafter can read the target's layers");
        if (!own.layers.empty()) all.layers = own.layers, all.newest_only = own.newest_only;
        all.max_depth = std::max(all.max_depth, own.max_depth);
    }
    return all;
}

void Sources::start(const TargetContext& target, GeneratorInfo& info) {
    slots_.resize(info.n_parallel);
    for (const auto& drafter : drafters_) {
        drafter->start(target, info.n_parallel);
        drafter->describe(info);
        info.draft_sources.push_back(info.draft_kind);
    }
    const int depth = features().max_depth;
    if (!drafters_.empty()) info.draft_max = std::min(depth, target.max_depth());
    if (!lookup_) return;
    info.lookup_max = std::min(std::max(depth, info.max_tree_budget), target.max_depth());
    info.draft_sources.push_back("lookup");
}

void Sources::observe(int slot, const FeatureRows& features) {
    for (const auto& drafter : drafters_) {
        if (drafters_.size() == 1 || !drafter->features().layers.empty()) drafter->observe(slot, features);
    }
}

void Sources::advance(int slot, std::span<const int32_t> tokens, bool will_draft) {
    for (const auto& drafter : drafters_) drafter->advance(slot, tokens, will_draft);
}

int Sources::reusable(int slot, int wanted) {
    for (const auto& drafter : drafters_) wanted = drafter->reusable(slot, wanted);
    return wanted;
}

int Sources::with_whole_windows(int slot, int wanted, int length) {
    for (const auto& drafter : drafters_) wanted = drafter->with_whole_window(slot, wanted, length);
    return wanted;
}

void Sources::rewind(int slot, int kept, int length) {
    for (const auto& drafter : drafters_) drafter->rewind(slot, kept, length);
}

void Sources::begin_prompt(int slot, std::span<const int32_t> prompt, std::span<const int> checkpoints) {
    for (const auto& drafter : drafters_) drafter->begin_prompt(slot, prompt, checkpoints);
}

void Sources::end_prompt(int slot) {
    for (const auto& drafter : drafters_) drafter->end_prompt(slot);
}

std::vector<SavedDrafter> Sources::save(int slot) {
    std::vector<SavedDrafter> saved;
    for (const auto& drafter : drafters_) saved.push_back(drafter->save(slot));
    return saved;
}

void Sources::restore(int slot, const std::vector<SavedDrafter>& saved, const RestoredPart& part) {
    for (int index = 0; index < drafters(); index++) drafters_[index]->restore(slot, saved[index], part);
}

void Sources::clone(int slot, int source) {
    for (const auto& drafter : drafters_) drafter->clone(slot, source);
}

bool Sources::has_room(const Demand& demand) const {
    return std::ranges::all_of(drafters_, [&](const auto& drafter) { return drafter->has_room(demand); });
}

std::shared_ptr<Sources::Client> Sources::find_client(const std::string& salt) {
    const auto known = std::ranges::find(clients_, salt, [](const auto& client) { return client->salt; });
    if (known != clients_.end()) {
        clients_.splice(clients_.begin(), clients_, known);
    } else {
        clients_.push_front(std::make_shared<Client>(salt));
        if (clients_.size() > kMaxClients) clients_.pop_back();
    }
    return clients_.front();
}

bool Sources::follow(int index, const Job& job) {
    Slot& slot = slots_[index];
    if (slot.job == job.id && (!slot.merger || slot.merger->length() == std::ssize(job.tokens))) return false;
    slot = {job.id};
    if (!job.budget() || (!job.automatic() && !job.looks_up() && drafters_.size() == 1)) return true;
    slot.client = find_client(job.request.cache_salt);
    std::optional<Recycler>& recycler = slot.client->recycler;
    if (job.looks_up() && !recycler) recycler.emplace();
    slot.merger = std::make_unique<Merger>(slot.client->calibration, job.looks_up() ? &*recycler : nullptr,
                                           job.tokens, job.limit(), job.request.temperature, job.seed());
    return true;
}

// A drafter is worth less while the lookup is copying, and while it keeps missing.
DrafterGain& Sources::gain(int slot, int drafter) const {
    const Merger& merger = *slots_[slot].merger;
    const Streak streak = merger.streak(drafter);
    const int state = merger.longest_match() >= 16 ? 0 : streak < -3 ? 1 : streak < 4 ? 2 : 3;
    return slots_[slot].client->gains[drafter][state];
}

}  // namespace pydflash
