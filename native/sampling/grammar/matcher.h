// Follows a grammar along a text, and says which tokens may come next, within limits on work and memory.
//
// It is Earley's algorithm with a graph-structured stack. Equal sets of items are stored once, so a state is
// a number, and the step from a state by a byte is worked out only the first time: a lazily built DFA.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include "sampling/constraint.h"
#include "sampling/grammar/grammar.h"

namespace pydflash {

// A vocabulary as a matcher reads it.
struct Pieces {
    // A control token's text is not shown, so it matches only where a grammar spells that text out.
    enum Kind : uint8_t { kText, kControl, kEndsGeneration };
    struct Piece {
        std::string bytes;
        Kind kind = kText;
        int32_t token = 0;
        int shared = 0;  // how many first bytes the piece before it, of the same kind, has too
    };

    explicit Pieces(std::vector<Piece> pieces);

    std::vector<Piece> sorted;
    std::vector<int> place;  // of each token in `sorted`
};

class Matcher final : public TokenConstraint {
public:
    Matcher(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const Pieces> pieces);

    // From now on, these control tokens match as any text does.
    void show(std::span<const int32_t> tokens) { shown_.assign(tokens.begin(), tokens.end()); }

    // Each throws if the grammar has cost more than its limits, which ends the matcher's use.
    bool allows(int32_t token) override;
    std::vector<bool> allowed_tokens() override;
    void accept(int32_t token) override;
    bool accept_text(std::string_view bytes);  // says whether the grammar allows it

private:
    // A place in the grammar, and the set of items to go on with when its alternative ends.
    struct Item {
        int position, returns;
        auto operator<=>(const Item&) const = default;
    };
    static constexpr int kEmptySet = 0, kDead = 0, kUnknown = -1;

    int intern(std::vector<Item> items);
    std::span<const Item> items(int set) const;
    std::vector<Item> closure(std::span<const Item> kernel);
    int state_of(std::vector<Item> kernel);
    template <class Matches>
    int scan(int state, Matches matches);
    int after_byte(int state, uint8_t byte, bool spelled_out);
    int after_text(int32_t token);
    int after_token_set(int32_t token);
    int current();
    bool can_end();

    void spend(size_t work);
    size_t bytes_held() const;
    void clear();
    void collect_garbage();

    std::shared_ptr<const Grammar> grammar_;
    std::shared_ptr<const Pieces> pieces_;
    std::vector<int32_t> shown_;
    std::array<uint8_t, 256> byte_class_{};  // bytes that no symbol tells apart have the same
    int columns_ = 0;                        // of next_: each class in text, and in a control token
    int64_t work_left_;
    int state_ = kUnknown;

    std::vector<Item> items_;  // all sets, one after another. A set refers only to earlier ones
    std::vector<int> set_starts_;
    std::unordered_map<size_t, int> set_by_hash_;
    std::vector<int> state_by_set_, set_by_state_, next_;
};

}  // namespace pydflash
