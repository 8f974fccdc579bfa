#include "text/member_order.h"

#include <iterator>

namespace pydflash {
namespace {

constexpr int kMaxCountedMembers = 6;

}  // namespace

MemberOrder::MemberOrder(const std::vector<bool>& required) {
    std::vector<int> counted;
    for (int member = 0; member < std::ssize(required); member++) {
        if (required[member]) counted.push_back(member);
    }
    const int required_count = counted.size();
    for (int member = 0; member < std::ssize(required); member++) {
        if (!required[member]) (counted.size() < kMaxCountedMembers ? counted : uncounted).push_back(member);
    }

    if (required_count > kMaxCountedMembers) {
        for (int place = 0; place < required_count; place++)
            states.push_back({{{counted[place], place + 1}}});
        states.push_back({.complete = true});
        return;
    }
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
