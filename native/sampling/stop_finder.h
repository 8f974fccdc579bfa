// Ends a text before its first stop string, and holds back what may be the start of one.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace pydflash {

class StopFinder {
public:
    explicit StopFinder(std::span<const std::string> stops);  // which must outlive it

    void add(std::string_view bytes);
    void add_hidden(std::string_view name);  // a control token, which adds nothing to the text
    void add_exempt(char byte);              // text that no stop string may hold
    void end();

    const std::string* found() const { return found_; }

    // The text since the last call that can no longer be part of a stop string.
    std::string take_text();

private:
    // Knuth, Morris and Pratt's search for one stop string. Its table grows only as far as it has matched.
    struct Search {
        bool advance(std::string_view stop, char byte);
        size_t matched = 0;
        std::vector<uint32_t> borders = {0, 0};  // by the length of a prefix
    };
    // One way to read the output.
    struct View {
        struct Place {
            uint32_t offset;  // in the text
            bool inside;      // a control token's name, past its first byte
        };
        std::vector<Search> searches;
        std::vector<Place> places;  // of each byte
    };

    void read(View& view, char byte, View::Place place, bool may_end = true);
    void show_character(bool whole);

    std::span<const std::string> stops_;
    View written_;  // as the model wrote it, with the control tokens' names
    View shown_;    // as the user sees it, with U+FFFD for what is not UTF-8
    std::string text_;
    std::string character_;  // the end of the text, if that is an unfinished character
    size_t taken_ = 0, found_at_ = 0;
    const std::string* found_ = nullptr;
    bool ended_ = false;
};

}  // namespace pydflash
