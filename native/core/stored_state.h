// A cache's state as plain numbers and bytes, the form in which it goes into a file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

namespace pydflash {

// Bytes in host memory, which may lie in several pieces.
struct Blob {
    std::vector<std::span<const uint8_t>> pieces;
    std::shared_ptr<const void> owner;

    static Blob of(std::shared_ptr<const void> data, size_t bytes) {
        const std::span piece(static_cast<const uint8_t*>(data.get()), bytes);
        return {{piece}, std::move(data)};
    }

    template <class Items>
    static Blob copy_of(const Items& items) {
        const auto copy = std::make_shared<const Items>(items);
        return of({copy, copy->data()}, std::span(*copy).size_bytes());
    }

    size_t size() const {
        size_t total = 0;
        for (std::span<const uint8_t> piece : pieces) total += piece.size();
        return total;
    }

    // All its bytes in a row. That takes a copy only if there are several pieces.
    std::shared_ptr<const void> joined() const {
        if (pieces.size() == 1) return {owner, pieces[0].data()};
        const std::shared_ptr<uint8_t[]> all = std::make_unique_for_overwrite<uint8_t[]>(size());
        for (uint8_t* next = all.get(); std::span<const uint8_t> piece : pieces)
            next = std::ranges::copy(piece, next).out;
        return all;
    }
};

struct StoredState {
    std::vector<int32_t> numbers;
    std::vector<Blob> blobs;

    void add(int32_t number) { numbers.push_back(number); }
    void add(Blob blob) { blobs.push_back(std::move(blob)); }
};

// The state does not fit the cache that is to take it.
struct UnusableState : std::runtime_error {
    UnusableState() : std::runtime_error("a stored state does not fit") {}
};

// Takes numbers and blobs in the order in which they were added. A file may hold anything, so each is
// checked.
class StateReader {
public:
    explicit StateReader(const StoredState& state) : numbers_(state.numbers), blobs_(state.blobs) {}

    static void expect(bool condition) {
        if (!condition) throw UnusableState();
    }

    int number(int low, int high) {
        const int value = next(numbers_);
        expect(low <= value && value <= high);
        return value;
    }

    const Blob& blob() { return next(blobs_); }

    std::shared_ptr<const void> bytes(size_t count) {
        const Blob& found = blob();
        expect(found.size() == count);
        return found.joined();
    }

private:
    template <class T>
    static const T& next(std::span<const T>& items) {
        expect(!items.empty());
        const T& first = items.front();
        items = items.subspan(1);
        return first;
    }

    std::span<const int32_t> numbers_;
    std::span<const Blob> blobs_;
};

}  // namespace pydflash
