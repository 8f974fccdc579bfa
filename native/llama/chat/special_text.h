// Keeps a user's text from becoming special tokens.
#pragma once

#include <bitset>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace pydflash {

// A part of a prompt, and whether special-token text in it is read as special tokens.
struct PromptSegment {
    std::string text;
    bool parse_special;
};

// Finds the text of a model's special tokens.
class SpecialText {
public:
    explicit SpecialText(const std::vector<std::string>& tokens);

    // The length of the longest token that the text starts with, or 0.
    size_t token_at_start(std::string_view text) const;

    // The length of the longest end of the text that is the start of a token, or 0.
    size_t unfinished_token_at_end(std::string_view text) const;

private:
    std::map<std::string, bool, std::less<>> prefixes_;  // each start of a token, and whether it is whole
    std::bitset<256> first_bytes_;
    size_t longest_ = 0;
};

// Swaps one conversation's special-token text for placeholders while the template runs.
//
// A placeholder is a random run of digits. No message can guess it, and it passes unchanged through trimming,
// changes of case and tojson.
class Placeholders {
public:
    explicit Placeholders(std::shared_ptr<const SpecialText> special);

    std::string hide(std::string_view text);

    // Hides an end of the text that the next message, or the template, could complete to a special token.
    std::string hide_unfinished_token(std::string text);

    // With `in_quotes`, the restored text is escaped for a string of JSON or GBNF.
    std::string restore(std::string_view text, bool in_quotes = false) const;

    // The restored text, in which each special token that begins at a placeholder is a segment of plain text.
    std::vector<PromptSegment> segments(std::string_view text) const;

private:
    std::string placeholder(std::string_view text);
    std::string restore(std::string_view text, bool in_quotes, std::vector<size_t>& offsets) const;

    std::shared_ptr<const SpecialText> special_;
    std::string mark_;  // which all placeholders start with
    std::map<std::string, std::string, std::less<>> by_text_, by_placeholder_;
};

}  // namespace pydflash
