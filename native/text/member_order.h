// The members of an object in any order, as an automaton. A tool's arguments are written so.
#pragma once

#include <vector>

namespace pydflash {

// A state stands for the members that have been written. Since n members would take 2^n states, only the
// first few are counted, and required ones go before optional ones. Optional ones that are not counted may
// come anywhere, even twice. Where the required ones alone are too many, they keep their order.
struct MemberOrder {
    struct Move {
        int member, next_state;
    };
    struct State {
        std::vector<Move> moves;  // each to a later state
        bool complete = false;    // no required member is missing
    };

    // The objects of a grammar share `spare_states`. As those run out, fewer members are counted.
    MemberOrder(const std::vector<bool>& required, int& spare_states);

    std::vector<State> states;   // the first is the start
    std::vector<int> uncounted;  // the members that leave any state as it is
};

}  // namespace pydflash
