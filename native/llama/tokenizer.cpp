// The target's tokenizer. llama.cpp makes the tokens; this file keeps its time linear and its stack shallow.
#include <llama.h>

#include <cstring>

#include "core/checks.h"
#include "llama/model.h"
#include "llama/projector.h"
#include "text/splitter.h"

// Defined by ggml/hooks.cmake. If it is set, llama.cpp calls it in place of std::regex.
extern "C" std::vector<size_t> (*regex_split_hook)(const std::wstring& text, const std::wstring& regex,
                                                   const std::vector<size_t>& pieces);

namespace pydflash {
namespace {

// llama.cpp's search for special tokens takes time with the square of their count, so each call gets few.
constexpr size_t kSpecialTokensPerCall = 32, kShortText = 1024;

// llama.cpp may have widened these from signed chars.
std::u32string unsigned_chars(const std::wstring& text) {
    std::u32string chars(text.begin(), text.end());
    for (char32_t& c : chars) c = c > kLastChar ? c & 0xFF : c;
    return chars;
}

std::vector<size_t> split_by_regex(const std::wstring& text, const std::wstring& regex,
                                   const std::vector<size_t>& pieces) {
    thread_local std::map<std::wstring, RegexSplitter> splitters;
    auto known = splitters.find(regex);
    if (known == splitters.end())
        known = splitters.emplace(regex, parse_regex(unsigned_chars(regex), Spaces::kAscii)).first;
    return known->second.split(unsigned_chars(text), pieces);
}

[[maybe_unused]] const auto hooked = regex_split_hook = split_by_regex;

template <class T, class Fill>
T filled(size_t guess, Fill fill) {
    T out(guess, 0);
    int32_t size = fill(out.data(), out.size());
    require(size != INT32_MIN, "the text is too long");
    if (size < 0) {
        out.resize(-size);
        size = fill(out.data(), out.size());
    }
    out.resize(size);
    return out;
}

// The tokens that llama.cpp cuts out of a text before all else, in its order: the longest first.
std::vector<int32_t> tokens_cut_first(const llama_vocab* vocab) {
    constexpr int special =
        LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN;
    std::vector<int32_t> tokens;
    for (int32_t token = 0; token < llama_vocab_n_tokens(vocab); token++) {
        if (llama_vocab_get_attr(vocab, token) & special) tokens.push_back(token);
    }
    const auto length = [&](int32_t token) { return std::strlen(llama_vocab_get_text(vocab, token)); };
    std::sort(tokens.begin(), tokens.end(), [&](int32_t a, int32_t b) { return length(a) > length(b); });
    return tokens;
}

// Where llama.cpp will find those tokens in a text, from its start to its end.
std::vector<std::string_view> find_special_tokens(const llama_vocab* vocab, std::span<const int32_t> tokens,
                                                  std::string_view text, bool parse_special) {
    constexpr const char* spaces = " \t\n\v\f\r";
    std::vector<std::string_view> found, fragments = {text}, remaining;
    for (int32_t token : tokens) {
        const std::string_view own = llama_vocab_get_text(vocab, token);
        const int attributes = llama_vocab_get_attr(vocab, token);
        if (!parse_special && attributes & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) continue;
        if (own.empty() || text.find(own) == text.npos) continue;
        for (std::string_view rest : fragments) {
            for (size_t at; (at = rest.find(own)) != rest.npos;) {
                std::string_view before = rest.substr(0, at);
                found.push_back(rest.substr(at, own.size()));
                rest.remove_prefix(at + own.size());
                if (attributes & LLAMA_TOKEN_ATTR_LSTRIP)
                    before = before.substr(0, before.find_last_not_of(spaces) + 1);
                if (attributes & LLAMA_TOKEN_ATTR_RSTRIP)
                    rest.remove_prefix(std::min(rest.find_first_not_of(spaces), rest.size()));
                if (!before.empty()) remaining.push_back(before);
            }
            if (!rest.empty()) remaining.push_back(rest);
        }
        fragments.swap(remaining);
        remaining.clear();
    }
    std::ranges::sort(found, {}, [](std::string_view place) { return place.data(); });
    return found;
}

}  // namespace

std::vector<int32_t> TargetModel::tokenize(std::string_view text, bool add_special,
                                           bool parse_special) const {
    in_range("the text's length", text.size(), 0, INT32_MAX / 2);
    const auto tokens_of = [&](std::string_view part, bool with_ends) {
        return filled<std::vector<int32_t>>(part.size() + 4, [&](int32_t* out, int size) {
            return llama_tokenize(vocab_, part.data(), part.size(), out, size, with_ends, parse_special);
        });
    };
    if (text.size() <= kShortText) return tokens_of(text, add_special);

    std::call_once(found_special_, [&] { cut_first_ = tokens_cut_first(vocab_); });
    const std::vector<std::string_view> places = find_special_tokens(vocab_, cut_first_, text, parse_special);
    std::vector<int32_t> tokens;
    // A part ends with the special token that the next begins with, since it may strip spaces on either side.
    const char* start = text.data();
    for (size_t i = kSpecialTokensPerCall; i < places.size(); i += kSpecialTokensPerCall) {
        const std::vector<int32_t> part = tokens_of({start, places[i].data() + places[i].size()}, false);
        tokens.insert(tokens.end(), part.begin(), part.end() - 1);
        start = places[i].data();
    }
    std::ranges::copy(tokens_of({start, text.data() + text.size()}, false), std::back_inserter(tokens));

    std::vector<int32_t> ends = tokens_of("", add_special);
    const bool has_start = !ends.empty() && (adds_bos() || llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_WPM);
    ends.insert(ends.begin() + has_start, tokens.begin(), tokens.end());
    return ends;
}

std::string TargetModel::detokenize(std::span<const int32_t> tokens, bool special) const {
    std::string text;
    for (int32_t token : tokens) text += piece(token, special);
    return text;
}

std::string TargetModel::piece(int32_t token, bool special) const {
    in_range("a token id", token, 0, vocab_size() - 1);
    return filled<std::string>(
        15, [&](char* out, int size) { return llama_token_to_piece(vocab_, token, out, size, 0, special); });
}

std::vector<int32_t> TargetModel::special_tokens() const {
    std::vector<int32_t> tokens;
    for (int32_t token = 0; token < vocab_size(); token++) {
        if (llama_vocab_get_attr(vocab_, token) & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN))
            tokens.push_back(token);
    }
    return tokens;
}

int32_t TargetModel::bos() const {
    return llama_vocab_bos(vocab_) < vocab_size() ? llama_vocab_bos(vocab_) : -1;
}

int32_t TargetModel::eos() const {
    return llama_vocab_eos(vocab_) < vocab_size() ? llama_vocab_eos(vocab_) : -1;
}

bool TargetModel::adds_bos() const {
    return llama_vocab_get_add_bos(vocab_);
}

std::string TargetModel::chat_template(const char* name) const {
    const char* source = llama_model_chat_template(get(), name);
    return source ? source : "";
}

std::map<std::string, int32_t> TargetModel::infill_tokens() const {
    std::map<std::string, int32_t> tokens = {{"prefix", llama_vocab_fim_pre(vocab_)},
                                             {"suffix", llama_vocab_fim_suf(vocab_)},
                                             {"middle", llama_vocab_fim_mid(vocab_)},
                                             {"repository", llama_vocab_fim_rep(vocab_)},
                                             {"separator", llama_vocab_fim_sep(vocab_)}};
    std::erase_if(tokens, [](const auto& token) { return token.second == LLAMA_TOKEN_NULL; });
    return tokens;
}

std::vector<int32_t> TargetModel::image_tokens(int width, int height, int index) const {
    require(projector_ != nullptr, "the model has no projector to read images with");
    return projector_->tokens(width, height, index);
}

}  // namespace pydflash
