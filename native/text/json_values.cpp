#include "text/json_values.h"

#include <charconv>
#include <numeric>

#include "core/checks.h"

namespace pydflash {
namespace {

// The numbers without a sign that are over the bound's magnitude, or equal to it. Built from the last digit.
Language magnitudes_above(Languages& languages, const Decimal& bound, bool or_equal) {
    const Language digit = languages.one_of({'0', '9'});
    const auto after_digits = [&](int count) {
        return languages.then(languages.repeat(digit, count, count), Languages::kAnyText);
    };
    Language rest = or_equal ? Languages::kAnyText : languages.matching(U"[1-9]");
    const auto prepend = [&](char32_t c, Language after_a_higher_digit) {
        rest = languages.either({languages.then(languages.one_of({c, c}), rest),
                                 languages.then(languages.one_of({c + 1, '9'}), after_a_higher_digit)});
    };
    for (auto c = bound.fraction.rbegin(); c != bound.fraction.rend(); c++) prepend(*c, Languages::kAnyText);
    rest = languages.then(languages.literal(U"."), rest);
    if (or_equal && bound.fraction.empty()) rest = Languages::kAnyText;
    for (size_t i = 0; i < bound.whole.size(); i++) prepend(bound.whole.rbegin()[i], after_digits(i));
    return languages.either({rest, after_digits(bound.whole.size() + 1)});
}

// Each pattern takes the usual spellings of its format, and nothing outside the format.
std::map<std::string, std::string> format_patterns() {
    const std::string leap_year =
        R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
    const std::string day =
        R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
    const std::string date = R"(((?!0000)\d{4}-)" + day + "|" + leap_year + "-02-29)";
    const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)", clock = minute + R"(:[0-5]\d(\.\d{1,9})?)";
    const std::string offset = "(Z|[+-]" + minute + ")";
    const std::string count = R"(\d{1,6})";
    const std::string hours = "(T(" + count + "H(" + count + "M(" + count + "S)?)?|" + count + "M(" + count +
                              "S)?|" + count + "S))";
    const std::string days =
        "(" + count + "Y(" + count + "M(" + count + "D)?)?|" + count + "M(" + count + "D)?|" + count + "D)";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))",
                      ipv4 = octet + R"((\.)" + octet + "){3}";
    const std::string group = "[0-9a-fA-F]{1,4}";
    std::string ipv6 = "(" + group + ":){7}" + group;
    for (int left = 0; left <= 7; left++) {
        ipv6 += left ? concat("|(", group, ":){", left, "}:") : "|::";
        if (left < 7) ipv6 += concat("(", group, "(:", group, "){0,", 6 - left, "})?");
    }
    const std::string label = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*", top_label = "[a-zA-Z]{2,}";
    const std::string short_label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,40}[a-zA-Z0-9])?";
    const std::string email = R"([\w%+'-]+(\.[\w%+'-]+)*@()" + label + R"(\.)+)" + top_label;
    const std::string path_character = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2}))";
    const std::string tail = "([/?]" + path_character + "*)?(#" + path_character + "*)?";
    const std::string web = "://" + label + R"((\.)" + label + R"()*(:\d{1,4})?)" + tail;
    const std::string uri =
        "[a-z][a-z0-9+.-]*(" + web + R"(|:\w)" + path_character + "*|:///" + path_character + "*)";
    const std::string pointer = "(/([^~/]|~[01])*)*";

    std::map<std::string, std::string> patterns = {
        {"date", date},
        {"time", clock + offset},
        {"date-time", date + "T" + clock + offset},
        {"duration", "P(" + days + hours + "?|" + hours + "|" + count + "W)"},
        {"email", email},
        {"hostname", short_label + R"((\.)" + short_label + "){0,4}"},
        {"ipv4", ipv4},
        {"ipv6", ipv6},
        {"uri", uri},
        {"uri-reference", uri + R"(|(?!//)[\w.~-]*)" + tail},
        {"uri-template", R"(([\w.~!$&()*+,;=:@/?#-]|\{\w+\})*)"},
        {"json-pointer", pointer},
        {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"},
        {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
        // These are pydantic's.
        {"ipvanyaddress", ipv4 + "|" + ipv6},
        {"name-email", email},
    };
    for (int version = 1; version <= 8; version++) {
        patterns[concat("uuid", version)] = concat("[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-", version,
                                                   "[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}");
    }
    patterns["idn-email"] = email;
    patterns["idn-hostname"] = patterns["hostname"];
    patterns["iri"] = uri;
    patterns["iri-reference"] = patterns["uri-reference"];
    return patterns;
}

}  // namespace

Decimal::Decimal(std::string_view text) {
    const size_t point = std::min(text.find('.'), text.size());
    whole.assign(text.begin() + text.starts_with('-'), text.begin() + point);
    if (point < text.size()) fraction.assign(text.begin() + point + 1, text.end());
    negative = text.starts_with('-') && !is_zero();
}

Decimal Decimal::of(double value) {
    char text[400];  // a double has at most 309 digits before its point, or 325 after it
    return Decimal({text, std::to_chars(text, std::end(text), value, std::chars_format::fixed).ptr});
}

std::u32string Decimal::text() const {
    return (negative ? U"-" : U"") + whole + (fraction.empty() ? U"" : U".") + fraction;
}

Language decimals(Languages& languages, int whole_digits, int fraction_digits) {
    const std::string fraction = fraction_digits ? concat(R"((\.\d{1,)", fraction_digits, "})?") : "";
    return languages.matching(
        decode_utf8(concat(R"(^(?!-[0.]*$)-?(0|[1-9]\d{0,)", whole_digits - 1, "})", fraction, "$")));
}

Language numbers_above(Languages& languages, const Decimal& bound, bool or_equal) {
    if (!bound.negative) return magnitudes_above(languages, bound, or_equal);
    const Language too_low = magnitudes_above(languages, bound, !or_equal);
    return languages.other_than(languages.then(languages.literal(U"-"), too_low));
}

// With the step as m / 10^d, a number with j <= d digits after its point is a multiple of the step if its
// digits, times 10^(d - j), are one of m.
Language multiples_of(Languages& languages, const Decimal& step) {
    int64_t modulus = 0;
    for (char32_t digit : step.whole + step.fraction) {
        modulus = modulus * 10 + (digit - '0');
        require(modulus <= INT32_MAX, "it has too many digits");
    }
    require(modulus > 0 && !step.negative, "it must be over 0");
    std::vector<Language> ways;
    for (int places = step.fraction.size(); places >= 0; places--) {
        const std::string shape = places ? concat(R"(^[^.]*\.\d{)", places, "}$") : "^[^.]*$";
        ways.push_back(
            languages.both({languages.matching(decode_utf8(shape)), languages.multiples(modulus)}));
        modulus /= std::gcd(modulus, 10);
    }
    return languages.either(ways);
}

std::optional<Language> string_format(Languages& languages, const std::string& name) {
    static const std::map<std::string, std::string> patterns = format_patterns();
    require(name != "regex", "it cannot be enforced");
    const auto pattern = patterns.find(name);
    if (pattern == patterns.end()) return {};
    return languages.matching(decode_utf8("^(" + pattern->second + ")$"));
}

}  // namespace pydflash
