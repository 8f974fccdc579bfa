#include "sampling/stop_finder.h"

#include <algorithm>
#include <utility>

namespace pydflash {
namespace {

// 0 for a byte that starts no character.
size_t utf8_length(uint8_t first) {
    return first < 0x80 ? 1 : first < 0xC2 ? 0 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : first < 0xF5 ? 4 : 0;
}

// Some first bytes narrow the second, which rules out overlong forms, surrogates, and code points past the
// last.
bool continues(const std::string& start, uint8_t byte) {
    const uint8_t first = start.size() == 1 ? start[0] : 0;
    return byte >= (first == 0xE0   ? 0xA0
                    : first == 0xF0 ? 0x90
                                    : 0x80) &&
           byte <= (first == 0xED   ? 0x9F
                    : first == 0xF4 ? 0x8F
                                    : 0xBF);
}

}  // namespace

bool StopFinder::Search::advance(std::string_view stop, char byte) {
    const auto extended = [&](size_t length, char next) {
        while (length > 0 && stop[length] != next) length = borders[length];
        return length + (stop[length] == next);
    };
    matched = extended(matched, byte);
    if (matched == borders.size()) borders.push_back(extended(borders.back(), stop[matched - 1]));
    if (matched < stop.size()) return false;
    matched = borders[matched];
    return true;
}

StopFinder::StopFinder(std::span<const std::string> stops) : stops_(stops) {
    written_.searches.resize(stops.size());
    shown_.searches.resize(stops.size());
}

void StopFinder::read(View& view, char byte, View::Place place, bool may_end) {
    view.places.push_back(place);
    for (size_t i = 0; i < stops_.size(); i++) {
        if (!view.searches[i].advance(stops_[i], byte) || !may_end) continue;
        const View::Place start = view.places[view.places.size() - stops_[i].size()];
        if (!start.inside && (!found_ || std::pair<size_t, const std::string*>(start.offset, &stops_[i]) <
                                             std::pair(found_at_, found_)))
            found_ = &stops_[i], found_at_ = start.offset;
    }
}

void StopFinder::show_character(bool whole) {
    const uint32_t offset = text_.size() - character_.size();
    for (char byte : whole ? character_ : "\xEF\xBF\xBD") read(shown_, byte, {offset, false});
    character_.clear();
}

void StopFinder::add(std::string_view bytes) {
    if (stops_.empty()) return void(text_ += bytes);
    for (char byte : bytes) {
        if (!character_.empty() && !continues(character_, byte)) show_character(false);
        read(written_, byte, {static_cast<uint32_t>(text_.size()), false});
        text_ += byte;
        character_ += byte;
        const size_t length = utf8_length(character_[0]);
        if (character_.size() >= length) show_character(length > 0);
    }
}

// A stop string must hold the whole name: "end" is not to match in <|end_header_id|>, which nobody sees.
void StopFinder::add_hidden(std::string_view name) {
    for (size_t i = 0; i < name.size(); i++)
        read(written_, name[i], {static_cast<uint32_t>(text_.size()), i > 0}, i + 1 == name.size());
}

void StopFinder::add_exempt(char byte) {
    for (View* view : {&written_, &shown_}) {
        for (Search& search : view->searches) search.matched = 0;
    }
    character_.clear();
    text_ += byte;
}

void StopFinder::end() {
    if (!character_.empty()) show_character(false);
    ended_ = true;
}

std::string StopFinder::take_text() {
    size_t safe = found_ ? found_at_ : text_.size() - character_.size();
    for (const View* view : {&written_, &shown_}) {
        for (const Search& search : view->searches) {
            if (search.matched && !found_ && !ended_)
                safe = std::min<size_t>(safe, view->places[view->places.size() - search.matched].offset);
        }
    }
    const size_t first = std::exchange(taken_, std::max(taken_, safe));
    return text_.substr(first, taken_ - first);
}

}  // namespace pydflash
