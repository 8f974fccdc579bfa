#include "text/member_order.h"

#include <iterator>

namespace pydflash {
namespace {

constexpr int kMaxCountedMembers = 6;

}  // namespace

MemberOrder::MemberOrder(const std::vector<bool>& required, int& spare_states) {
    int most = kMaxCountedMembers;
    while (most > 0 && 1 << most > spare_states / 4) most--;
    std::vector<int> counted;
    for (int member = 0; member < std::ssize(required); member++) {
        if (required[member]) counted.push_back(member);
    }
    const int required_count = counted.size();
    for (int member = 0; member < std::ssize(required); member++) {
        if (!required[member]) (std::ssize(counted) < most ? counted : uncounted).push_back(member);
    }

    if (required_count > most) {
        for (int place = 0; place < required_count; place++)
            states.push_back({{{counted[place], place + 1}}});
        states.push_back({.complete = true});
        return;
    }
    spare_states -= (1 << counted.size()) - 1;
    const int required_bits = (1 << required_count) - 1;
    for (int written = 0; written < 1 << counted.size(); written++) {
        State& state = states.emplace_back();
        state.complete = (written & required_bits) == required_bits;
        for (int bit = 0; bit < std::ssize(counted); bit++) {
            if (!(written >> bit & 1)) state.moves.push_back({counted[bit], written | 1 << bit});
        }
    }
}

}  // namespace pydflash
