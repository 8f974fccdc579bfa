// A JSON schema, read into plain structures. What cannot be enforced is refused here, by name.
#pragma once

#include <deque>

#include "text/json_values.h"

namespace pydflash {

enum JsonType {
    kJsonNull = 1,
    kJsonBoolean = 2,
    kJsonInteger = 4,
    kJsonFraction = 8,
    kJsonString = 16,
    kJsonArray = 32,
    kJsonObject = 64,
    kJsonNumber = kJsonInteger | kJsonFraction,
    kJsonAny = 127,
};

struct Schema {
    struct Value {
        JsonType type;
        std::string json;
        std::u32string text;  // a string's characters, or a number's digits
    };
    struct Choice {
        std::vector<const Schema*> branches;
        bool exactly_one = false;
    };
    struct Counts {
        int min = 0, max = Regex::kUnbounded;
    };

    // Schemas and choices that a value must meet too, and whether any of the fields after these is set.
    std::vector<const Schema*> all_of;
    std::vector<Choice> choices;
    bool constrains = false;

    int types = kJsonAny;
    int hinted_types = 0;                                // those that its keywords are about
    std::optional<std::map<std::string, Value>> values;  // of enum and const, by their JSON

    Language numbers = Languages::kAnyText;
    int whole_digits = 0, fraction_digits = 0;  // that a number may need, to lie within the bounds

    Language strings = Languages::kAnyText;
    Counts length;

    std::vector<const Schema*> prefix_items;
    const Schema* items = nullptr;
    Counts item_count;

    std::optional<std::vector<std::string>> property_order;
    std::map<std::string, const Schema*> properties;
    std::vector<std::pair<Language, const Schema*>> pattern_properties;
    const Schema *additional_properties = nullptr, *property_names = nullptr;
    std::vector<std::string> required;
    Counts property_count;
};

// The first is the root, and the others are those that it reaches.
// If it is `relaxed`, keywords that cannot be enforced are skipped.
std::deque<Schema> read_schema(const std::string& json, Languages& languages, WorkLimit& limit, bool relaxed);

// A string in JSON's quotes.
std::string json_string(const std::string& text);

}  // namespace pydflash
