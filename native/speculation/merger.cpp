#include "speculation/merger.h"

#include <algorithm>
#include <queue>
#include <utility>

namespace pydflash {
namespace {

// A drafter's probabilities are shares among its own candidates. This is the weight of all other tokens.
constexpr float kUnlisted = 0.1;

// The starting odds of a token that a drafter was asked for and did not name.
constexpr float kUnnamed = 0.01;

// A hopeful guess at the chance of the best child of a token that was itself a long shot.
constexpr float kHope = 0.4;

// After a path less probable than this, the lookup searches for no new matches and recalls only a few tokens.
constexpr float kWorthSearching = 0.15;
constexpr int kFewRecycled = 3;

constexpr int kCopying = 4;  // the length of a match from which on the text is taken to be a copy

constexpr float kPickMargin = 3;  // by which a pick's logit is taken to lead

}  // namespace

Merger::Merger(Calibration& calibration, Recycler* recycler, std::span<const int32_t> prompt, int limit,
               float temperature, uint64_t seed)
    : calibration_(calibration),
      recycler_(recycler),
      temperature_(temperature),
      seed_(seed),
      anchor_(prompt.back()) {
    here_.end.length = prompt.size();
    if (recycler) here_.end = index_.emplace(prompt, limit).end();
    here_.nodes.fill(-1);
}

void Merger::offer(int drafter, Tree tree) {
    if (std::ranges::count(tree.logprobs, 0) == tree.size()) {
        // Each sibling gets half of what the earlier ones left, and the last gets it all.
        std::vector<int> later(tree.size()), earlier(tree.size());
        for (int node = 1; node < tree.size(); node++) later[tree.parents[node]]++;
        for (int node = 1; node < tree.size(); node++) {
            const int parent = tree.parents[node], halvings = earlier[parent]++ + (--later[parent] > 0);
            tree.logprobs[node] = tree.logprobs[parent] - halvings * std::log(2.0f);
        }
    }
    offered_[drafter] = std::move(tree);
    here_.nodes[drafter] = 0;
}

Candidate& Merger::candidate(int32_t token) {
    uint16_t& slot = slots_[token % slots_.size()];
    if (slot < candidates_.size() && candidates_[slot].token == token) return candidates_[slot];
    const bool shared = slot < candidates_.size() && (candidates_[slot].token - token) % slots_.size() == 0;
    slot = shared ? std::ranges::find(candidates_, token, &Candidate::token) - candidates_.begin()
                  : candidates_.size();
    return slot < candidates_.size() ? candidates_[slot] : candidates_.emplace_back(token);
}

void Merger::gather(const Place& place, int recycled) {
    candidates_.clear();
    for (int drafter = 0; drafter < kMaxDrafters; drafter++) {
        if (place.nodes[drafter] >= 0) gather_drafted(place, drafter);
    }
    if (recycled) gather_looked_up(place, recycled);
}

void Merger::gather_drafted(const Place& place, int drafter) {
    const Tree& tree = offered_[drafter];
    const int parent = place.nodes[drafter];
    const DrafterFeatures features(drafter);
    const Feature streak = features.streak(place.streaks[drafter]);
    float rest = 1;
    for (int node = parent + 1; node < tree.size(); node++) {
        if (tree.parents[node] != parent) continue;
        const float probability = std::exp(tree.logprobs[node] - tree.logprobs[parent]);
        if (!(probability > 0)) continue;
        Candidate& own = candidate(tree.tokens[node]);
        if (own.sources & 1 << drafter) continue;
        // A second drafter raises the first's odds, and never lowers them.
        own.odds *= own.sources ? 1 + probability : probability;
        own.sources |= 1 << drafter;
        rest -= probability;
        for (Feature feature : {features.bias(), streak, features.guess(probability, tree.depths[node])})
            calibration_.add(own, feature);
    }
    for (Candidate& own : candidates_) {
        if (own.sources & 1 << drafter) own.odds /= std::max(rest, 0.0f) + kUnlisted;
    }
}

void Merger::gather_looked_up(const Place& place, int recycled) {
    // A drafter that keeps missing says nothing about the tokens that it does not name.
    bool beside_drafter = total_odds(candidates_) > 1.3f;
    const LookupFeatures features(beside_drafter);
    const Feature streak = features.streak(place.streaks[kLookupSource]);
    const auto propose = [&](int32_t token) -> Candidate& {
        Candidate& own = candidate(token);
        if (own.sources & 1 << kLookupSource) return own;
        if (!beside_drafter) own.odds = 1, own.count = 0;
        if (beside_drafter && !own.sources) own.odds = kUnnamed;
        own.sources |= 1 << kLookupSource;
        calibration_.add(own, streak);
        if (temperature_ > 0) calibration_.add(own, features.noise(gumbel(seed_, place.end.length, token)));
        return own;
    };

    const auto entries = recycler_->recall(place.end.recent);
    const std::span<const Match> matches = place.end.matches();
    std::array<int32_t, TextEnd::kMatches> predicted;
    for (size_t i = 0; i < matches.size(); i++) predicted[i] = index_->predicted(matches[i]);
    for (size_t i = 0; i < matches.size(); i++) {
        const auto first = predicted.begin(), own = first + i, last = first + matches.size();
        if (std::find(first, own, *own) != own) continue;
        Candidate& proposed = propose(*own);
        calibration_.add(proposed, features.match(matches[i], index_->in_prompt(matches[i])));
        calibration_.add(proposed, features.votes(std::count(own, last, *own), i == 0));
    }
    for (int order = 0; order < Recycler::kOrders; order++) {
        const Recycler::Entry* entry = entries[order];
        for (int slot = 0; entry && slot < recycled && entry->shares[slot]; slot++)
            calibration_.add(propose(entry->tokens[slot]), features.recycled(order, *entry, slot));
    }
    if (beside_drafter || recycled < Recycler::kTokens || place.end.longest() >= kCopying) return;
    for (int rank = 0; int32_t token : recycler_->common.best()) {
        const bool named = candidate(token).sources & 1 << kLookupSource;
        if (!named) calibration_.add(propose(token), features.common(rank));
        rank++;
    }
}

// All of a step but the text's end. `sources` proposed the token.
void Merger::move_on(Place& place, int32_t token, uint8_t sources) const {
    for (int drafter = 0; drafter < kMaxDrafters; drafter++) {
        int& node = place.nodes[drafter];
        if (node < 0) continue;
        const Tree& tree = offered_[drafter];
        if (std::find(tree.parents.begin() + node, tree.parents.end(), node) != tree.parents.end())
            place.streaks[drafter] = extended(place.streaks[drafter], sources & 1 << drafter);
        node = sources & 1 << drafter ? tree.child(node, token) : -1;
    }
    place.streaks[kLookupSource] = extended(place.streaks[kLookupSource], sources & 1 << kLookupSource);
}

SlotDraft Merger::merge(const MergeOptions& options) {
    // The frontier holds the best child that each node has left; in a tie, the earlier node's wins. Most
    // nodes stay leaves, so a node's children are only looked for once a hopeful guess at the best one leads.
    struct Child {
        float probability;  // of its path
        int32_t token;
        uint8_t sources;
    };
    struct Node {
        float probability;
        int place = -1;         // in `places`, once it is expanded
        int next = 0, end = 0;  // its children that are left, in `children`
        bool has_child = false;
    };
    SlotDraft draft{.tree = Tree(anchor_)};
    Tree& tree = draft.tree;
    std::vector<Node> nodes = {{1}};
    std::vector<Place> places;
    std::vector<Child> children;
    std::priority_queue<std::pair<float, int>> frontier;
    nodes.reserve(options.budget + 1), places.reserve(options.budget), children.reserve(8 * options.budget);
    recents_.assign(1, here_.end.recent);

    const auto push_best = [&](int node) {
        const auto rest = std::span(children).subspan(nodes[node].next, nodes[node].end - nodes[node].next);
        if (rest.empty()) return;
        std::swap(rest[0], *std::ranges::max_element(rest, {}, &Child::probability));
        frontier.emplace(rest[0].probability, -node);
    };
    const auto expand = [&](int node) {
        const float probability = nodes[node].probability;
        nodes[node].place = places.size();
        Place& place = places.emplace_back(node ? places[nodes[tree.parents[node]].place] : here_);
        if (node == 0 && options.without >= 0) place.nodes[options.without] = -1;
        if (node > 0) move_on(place, tree.tokens[node], draft.sources[node]);
        const bool looks_up = index_ && tree.depths[node] < options.lookup_depth;
        if (node > 0 && looks_up)
            place.end = index_->after(place.end, tree.tokens[node], probability > kWorthSearching);
        gather(place, !looks_up ? 0 : probability > kWorthSearching ? Recycler::kTokens : kFewRecycled);

        const float total = total_odds(candidates_);
        const bool sure = options.p_min == 0 || std::ranges::any_of(candidates_, [&](const Candidate& own) {
                              return own.odds >= options.p_min * total;
                          });
        nodes[node].next = children.size();
        for (const Candidate& own : candidates_) {
            const float path = own.odds * (probability / total);
            const bool drafted = own.sources != 1 << kLookupSource;
            if (path > options.threshold && (drafted || (sure && path >= options.lookup_threshold)))
                children.push_back({path, own.token, own.sources});
        }
        nodes[node].end = children.size();
    };

    frontier.emplace(1, 0);
    while (tree.size() <= options.budget && !frontier.empty()) {
        const int parent = -frontier.top().second;
        frontier.pop();
        if (nodes[parent].place < 0) {
            expand(parent);
        } else {
            if (std::exchange(nodes[parent].has_child, true) && !options.branching) continue;
            const Child child = children[nodes[parent].next++];
            const int node = tree.add(parent, child.token, std::log(child.probability));
            nodes.push_back({child.probability}), draft.sources.push_back(child.sources);
            recents_.push_back(followed_by(recents_[parent], child.token));
            // What follows a drafter's token or a likely one is often almost certain.
            const bool strong =
                child.sources != 1 << kLookupSource || child.probability > kHope * nodes[parent].probability;
            const float hope = child.probability * (strong ? 1 : kHope);
            if (hope > options.threshold) frontier.emplace(hope, -node);
        }
        push_best(parent);
    }
    return draft;
}

void Merger::recycle(int node, std::span<const Key> best, bool in_text, int32_t pick) {
    std::array<Key, Recycler::kTokens> reranked;
    if (pick >= 0 && pick != key_id(best[0])) {
        size_t count = 0;
        reranked[count++] = make_key(key_value(best[0]) + kPickMargin, pick);
        for (Key key : best) {
            if (key_id(key) != pick && count < reranked.size()) reranked[count++] = key;
        }
        best = std::span(reranked).first(count);
    }
    recycler_->remember(recents_[node], best, in_text);
}

void Merger::accept(std::span<const int32_t> tokens) {
    for (int32_t token : tokens) {
        gather(here_, index_ ? Recycler::kTokens : 0);
        calibration_.learn(candidates_, token);
        move_on(here_, token, candidate(token).sources);
        here_.end.length++;
        if (index_) index_->append(token), here_.end = index_->end();
        if (index_ && here_.end.longest() < kCopying) recycler_->common.count(token);
        anchor_ = token;
    }
}

}  // namespace pydflash
