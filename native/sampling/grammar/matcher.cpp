#include "sampling/grammar/matcher.h"

#include <map>
#include <unordered_set>
#include <utility>

#include "core/checks.h"

namespace pydflash {
namespace {

// Work is counted, not timed, so a request passes or fails alike on every machine. A unit is a look at one
// item, a few nanoseconds. Each token earns some, and what is saved pays for the costly places.
constexpr int64_t kWorkPerToken = 1'000'000, kMaxSavedWork = 40'000'000;
constexpr int kWorkPerLookup = 24;  // in a hash table
constexpr size_t kMaxCacheBytes = 16 << 20;

using Symbol = Grammar::Symbol;

}  // namespace

Pieces::Pieces(std::vector<Piece> pieces) : sorted(std::move(pieces)), place(sorted.size()) {
    std::ranges::sort(sorted, {}, [](const Piece& piece) { return std::tie(piece.kind, piece.bytes); });
    for (size_t i = 0; i < sorted.size(); i++) {
        Piece& piece = sorted[i];
        place[piece.token] = i;
        if (i > 0 && sorted[i - 1].kind == piece.kind)
            piece.shared = std::ranges::mismatch(piece.bytes, sorted[i - 1].bytes).in1 - piece.bytes.begin();
    }
}

Matcher::Matcher(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const Pieces> pieces)
    : grammar_(std::move(grammar)), pieces_(std::move(pieces)), work_left_(kMaxSavedWork) {
    std::array<bool, 257> starts_class{};
    for (const Symbol& symbol : grammar_->symbols) {
        if (symbol.kind == Symbol::kByte) starts_class[symbol.low] = starts_class[symbol.high + 1] = true;
    }
    for (int byte = 1; byte < 256; byte++) byte_class_[byte] = byte_class_[byte - 1] + starts_class[byte];
    columns_ = 2 * (byte_class_.back() + 1);
    clear();
}

void Matcher::spend(size_t work) {
    work_left_ -= work;
    require(work_left_ >= 0,
            "the grammar is too costly to follow: too many of its alternatives match at once");
}

int Matcher::intern(std::vector<Item> set) {
    spend(kWorkPerLookup + 8 * set.size());
    std::ranges::sort(set);
    set.erase(std::unique(set.begin(), set.end()), set.end());
    const std::string_view bytes(reinterpret_cast<const char*>(set.data()), set.size() * sizeof(Item));
    for (size_t hash = std::hash<std::string_view>()(bytes);; hash++) {
        const auto [known, is_new] = set_by_hash_.try_emplace(hash, state_by_set_.size());
        if (is_new) {
            spend(4 * kWorkPerLookup);
            items_.insert(items_.end(), set.begin(), set.end());
            set_starts_.push_back(items_.size());
            state_by_set_.push_back(kUnknown);
        }
        if (is_new || std::ranges::equal(set, items(known->second))) return known->second;
    }
}

std::span<const Matcher::Item> Matcher::items(int set) const {
    return {items_.data() + set_starts_[set], items_.data() + set_starts_[set + 1]};
}

// The items that wait for input, once all calls and returns from `kernel` are made. A rule is entered after
// the rules that call it, so that all of its callers share one set of returns.
std::vector<Matcher::Item> Matcher::closure(std::span<const Item> kernel) {
    std::vector<Item> waiting, todo(kernel.begin(), kernel.end());
    std::map<std::pair<int, int>, std::vector<Item>> calls;  // the returns, by a rule's rank and number
    std::unordered_set<uint64_t> seen;
    const auto append = [&](std::vector<Item>& list, int set) {
        spend(items(set).size());
        list.insert(list.end(), items(set).begin(), items(set).end());
    };
    while (!todo.empty() || !calls.empty()) {
        spend(kWorkPerLookup);
        if (todo.empty()) {
            auto call = calls.extract(calls.begin());
            const int returns = intern(std::move(call.mapped()));
            for (int start : grammar_->alternatives(call.key().second)) todo.push_back({start, returns});
            continue;
        }
        const Item item = todo.back(), next{item.position + 1, item.returns};
        todo.pop_back();
        if (!seen.insert(static_cast<uint64_t>(item.position) << 32 | item.returns).second) continue;
        const Symbol& symbol = grammar_->symbols[item.position];
        if (symbol.kind == Symbol::kEnd) {
            append(todo, item.returns);
        } else if (symbol.kind == Symbol::kRule) {
            const Grammar::Rule& rule = grammar_->rules[symbol.index];
            std::vector<Item>& returns = calls[{rule.rank, symbol.index}];
            // A call in last place returns where its caller would, so a loop does not deepen the stack.
            if (grammar_->symbols[next.position].kind == Symbol::kEnd) {
                append(returns, item.returns);
            } else {
                returns.push_back(next);
            }
            if (rule.nullable) todo.push_back(next);
        } else {
            waiting.push_back(item);
        }
    }
    return waiting;
}

int Matcher::state_of(std::vector<Item> kernel) {
    if (kernel.empty()) return kDead;
    const int kernel_set = intern(std::move(kernel));
    if (state_by_set_[kernel_set] != kUnknown) return state_by_set_[kernel_set];
    const int set = intern(closure(items(kernel_set)));
    if (state_by_set_[set] == kUnknown) {
        spend(2 * columns_);
        state_by_set_[set] = set_by_state_.size();
        set_by_state_.push_back(set);
        next_.resize(next_.size() + columns_, kUnknown);
    }
    return state_by_set_[kernel_set] = state_by_set_[set];
}

// The state after each item whose symbol `matches` has moved past it.
template <class Matches>
int Matcher::scan(int state, Matches matches) {
    std::vector<Item> kernel;
    spend(items(set_by_state_[state]).size());
    for (const Item& item : items(set_by_state_[state])) {
        if (matches(grammar_->symbols[item.position])) kernel.push_back({item.position + 1, item.returns});
    }
    return state_of(std::move(kernel));
}

int Matcher::after_byte(int state, uint8_t byte, bool spelled_out) {
    const size_t entry = static_cast<size_t>(state) * columns_ + 2 * byte_class_[byte] + spelled_out;
    if (next_[entry] == kUnknown) [[unlikely]] {
        const int next = scan(state, [&](const Symbol& symbol) {
            return symbol.kind == Symbol::kByte && symbol.low <= byte && byte <= symbol.high &&
                   (!spelled_out || symbol.low == symbol.high);
        });
        next_[entry] = next;
    }
    return next_[entry];
}

int Matcher::after_text(int32_t token) {
    const Pieces::Piece& piece = pieces_->sorted[pieces_->place[token]];
    if (piece.bytes.empty() || grammar_->named_tokens.contains(token)) return kDead;
    int state = current();
    const bool hidden = piece.kind == Pieces::kControl && !std::ranges::count(shown_, token);
    for (char byte : piece.bytes) state = after_byte(state, byte, hidden);
    return state;
}

int Matcher::after_token_set(int32_t token) {
    if (grammar_->token_sets.empty()) return kDead;
    return scan(current(), [&](const Symbol& symbol) {
        if (symbol.kind != Symbol::kToken) return false;
        const Grammar::TokenSet& set = grammar_->token_sets[symbol.index];
        return set.ids.contains(token) != set.negated;
    });
}

int Matcher::current() {
    if (state_ == kUnknown) state_ = state_of({{0, kEmptySet}});
    return state_;
}

bool Matcher::can_end() {
    const std::span<const Item> waiting = items(set_by_state_[current()]);
    return !waiting.empty() && grammar_->symbols[waiting[0].position].kind == Symbol::kAccept;
}

bool Matcher::allows(int32_t token) {
    if (pieces_->sorted[pieces_->place[token]].kind == Pieces::kEndsGeneration) return can_end();
    return after_text(token) != kDead || after_token_set(token) != kDead;
}

std::vector<bool> Matcher::allowed_tokens() {
    std::vector<bool> allowed(pieces_->sorted.size());
    // path[n] is the state after n bytes of the piece. Neighbours in sorted order share most of it.
    std::vector<int> path = {current()};
    for (const Pieces::Piece& piece : pieces_->sorted) {
        if (piece.kind == Pieces::kEndsGeneration) break;
        path.resize(std::min<size_t>(path.size(), piece.shared + 1));
        while (path.back() != kDead && path.size() <= piece.bytes.size())
            path.push_back(
                after_byte(path.back(), piece.bytes[path.size() - 1], piece.kind == Pieces::kControl));
        if (path.back() != kDead && !piece.bytes.empty() && !grammar_->named_tokens.contains(piece.token))
            allowed[piece.token] = true;
    }
    for (int32_t token : shown_) allowed[token] = after_text(token) != kDead;
    for (const Item& item : items(set_by_state_[state_])) {
        const Symbol& symbol = grammar_->symbols[item.position];
        if (symbol.kind != Symbol::kToken) continue;
        const Grammar::TokenSet& set = grammar_->token_sets[symbol.index];
        const CharSet ids = set.negated ? ~set.ids : set.ids;
        for (const auto& [low, high] : ids.ranges()) {
            spend(kWorkPerLookup +
                  (std::min<size_t>(high, allowed.size()) - std::min<size_t>(low, allowed.size())));
            for (size_t token = low; token <= high && token < allowed.size(); token++) allowed[token] = true;
        }
    }
    for (auto piece = pieces_->sorted.rbegin(); piece != pieces_->sorted.rend(); piece++) {
        if (piece->kind != Pieces::kEndsGeneration) break;
        allowed[piece->token] = can_end();
    }
    return allowed;
}

void Matcher::accept(int32_t token) {
    const int by_text = after_text(token), by_set = after_token_set(token);
    state_ = std::max(by_text, by_set);
    if (by_text != kDead && by_set != kDead) {
        std::vector<Item> both;
        for (int state : {by_text, by_set})
            std::ranges::copy(items(set_by_state_[state]), std::back_inserter(both));
        state_ = state_of(std::move(both));
    }
    if (bytes_held() > kMaxCacheBytes) collect_garbage();
    work_left_ = std::min(work_left_ + kWorkPerToken, kMaxSavedWork);
}

bool Matcher::accept_text(std::string_view bytes) {
    for (char byte : bytes) {
        state_ = after_byte(current(), byte, false);
        if (bytes_held() > kMaxCacheBytes) collect_garbage();
    }
    return current() != kDead;
}

size_t Matcher::bytes_held() const {
    return items_.size() * sizeof(Item) + state_by_set_.size() * 48 + next_.size() * sizeof(int);
}

void Matcher::clear() {
    items_ = {};
    set_starts_ = {0};
    set_by_hash_ = {};
    state_by_set_ = {};
    state_by_set_[intern({})] = kDead;
    set_by_state_ = {kEmptySet};
    next_.assign(columns_, kDead);
}

// Forgets every state but the current one, and every set that it does not refer to.
void Matcher::collect_garbage() {
    const int top = set_by_state_[state_];
    std::vector<bool> live(top + 1);
    std::vector<std::pair<int, std::vector<Item>>> kept;
    live[top] = true;
    for (int set = top; set > kEmptySet; set--) {
        if (!live[set]) continue;
        kept.push_back({set, {items(set).begin(), items(set).end()}});
        for (const Item& item : items(set)) live[item.returns] = true;
    }
    clear();
    std::vector<int> renumbered(top + 1, kEmptySet);
    for (auto set = kept.rbegin(); set != kept.rend(); set++) {
        for (Item& item : set->second) item.returns = renumbered[item.returns];
        renumbered[set->first] = intern(set->second);
    }
    state_ = kept.empty() ? kDead : state_of(kept.front().second);
    require(bytes_held() <= kMaxCacheBytes / 2, "the grammar is too costly to follow: its stack takes over ",
            kMaxCacheBytes >> 21, " MiB");
}

}  // namespace pydflash
