// llama.cpp's conversion from JSON schema to GBNF.
#include <common.h>
#include <json-schema-to-grammar.h>

#include <ranges>

#include "core/checks.h"
#include "pydflash/generator.h"

// The conversion takes these three from common.cpp, which would bring the rest of that library with it.

std::string string_join(const std::vector<std::string>& values, const std::string& separator) {
    std::string joined;
    for (const std::string& value : values) joined += (&value == values.data() ? "" : separator) + value;
    return joined;
}

std::vector<std::string> string_split(const std::string& text, const std::string& delimiter) {
    std::vector<std::string> parts;
    for (const auto part : std::views::split(text, delimiter)) parts.emplace_back(part.begin(), part.end());
    return parts;
}

std::string string_repeat(const std::string& text, size_t count) {
    std::string repeated;
    while (count--) repeated += text;
    return repeated;
}

__attribute__((visibility("default"))) std::string pydflash::json_schema_grammar(const std::string& schema) {
    try {
        return json_schema_to_grammar(common_json::parse(schema), true);
    } catch (const std::exception& error) {
        throw std::invalid_argument(concat("json_schema cannot be used: ", error.what()));
    }
}
