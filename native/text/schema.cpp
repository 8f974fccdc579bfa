#include "text/schema.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/checks.h"

namespace pydflash {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxBytes = 1 << 20, kMaxDepth = 64;
constexpr int kMaxEntries = 1000;  // an object that keeps its order is searched from its start

constexpr std::string_view kUnsupported[] = {
    "if",          "contains",      "dependencies",     "dependentRequired",    "dependentSchemas",
    "$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"};

// These can be enforced with some values only.
constexpr std::string_view kPartlySupported[] = {"$ref",    "not",    "multipleOf",
                                                 "pattern", "format", "uniqueItems"};

// Reads a text without building anything, and throws where it passes a limit or is not JSON.
struct LimitCheck final : Json::json_sax_t {
    bool null() override { return true; }
    bool boolean(bool) override { return true; }
    bool number_integer(int64_t) override { return true; }
    bool number_unsigned(uint64_t) override { return true; }
    bool number_float(double, const std::string&) override { return true; }
    bool string(std::string&) override { return true; }
    bool binary(Json::binary_t&) override { return true; }
    bool start_array(size_t size) override { return start_object(size); }
    bool end_array() override { return end_object(); }
    bool end_object() override { return entries.pop_back(), true; }
    bool start_object(size_t) override {
        entries.push_back(0);
        require(entries.size() <= kMaxDepth + 1, "it nests deeper than ", kMaxDepth);
        return true;
    }
    bool key(std::string&) override {
        require(++entries.back() <= kMaxEntries, "an object in it has more than ", kMaxEntries, " entries");
        return true;
    }
    bool parse_error(size_t position, const std::string&, const Json::exception&) override {
        throw std::invalid_argument(concat("it is not JSON, at byte ", position));
    }

    std::vector<int> entries;  // so far, in each open object
};

Decimal decimal(const Json& number) {
    require(number.is_number(), "it must be a number");
    return number.is_number_float() ? Decimal::of(number.get<double>()) : Decimal(number.dump());
}

int count(const Json& number) {
    require(number.is_number() && number >= 0 && decimal(number).fraction.empty(), "it must be a count");
    return std::min<double>(number.get<double>(), Regex::kUnbounded);
}

const std::string& text(const Json& value) {
    require(value.is_string(), "it must be a string");
    return value.get_ref<const std::string&>();
}

const Json& list(const Json& value) {
    require(value.is_array(), "it must be a list");
    return value;
}

const Json::object_t& entries(const Json& value) {
    require(value.is_object(), "it must be an object");
    return value.get_ref<const Json::object_t&>();
}

int named_types(const Json& names) {
    static const std::map<std::string, int> types = {{"null", kJsonNull},       {"boolean", kJsonBoolean},
                                                     {"integer", kJsonInteger}, {"number", kJsonNumber},
                                                     {"string", kJsonString},   {"array", kJsonArray},
                                                     {"object", kJsonObject}};
    int all = 0;
    for (const Json& name : names.is_array() ? names : Json::array({names})) {
        require(types.contains(text(name)), "JSON has no such type");
        all |= types.at(text(name));
    }
    return all;
}

Schema::Value value_of(const Json& value) {
    if (value.is_string()) return {kJsonString, value.dump(), decode_utf8(text(value))};
    if (value.is_number()) {
        const Decimal number = decimal(value);
        const bool whole = number.fraction.empty();
        return {whole ? kJsonInteger : kJsonFraction, whole ? encode_utf8(number.text()) : value.dump(),
                number.text()};
    }
    const JsonType scalar = value.is_null() ? kJsonNull : kJsonBoolean;
    return {value.is_object() ? kJsonObject : value.is_array() ? kJsonArray : scalar, value.dump()};
}

// The start of a value, for a message.
std::string excerpt(const Json& value) {
    const std::u32string whole = decode_utf8(value.dump());
    return encode_utf8(whole.substr(0, 60)) + (whole.size() > 60 ? "..." : "");
}

// Schemas wait in a queue to be read, so no chain of references deepens the stack.
class Reader {
public:
    Reader(const Json& root, Languages& languages, WorkLimit& limit, bool relaxed)
        : root_(root), languages_(languages), limit_(limit), relaxed_(relaxed) {}

    std::deque<Schema> read() {
        schema_at(root_);
        for (size_t i = 0; i < schemas_.size(); i++) read(*sources_[i], schemas_[i]);
        return std::move(schemas_);
    }

private:
    Schema* schema_at(const Json& json) {
        require(json.is_object() || json.is_boolean(), "a schema must be an object, true or false");
        Schema*& schema = by_source_[&json];
        if (!schema) {
            limit_.spend(100);
            schema = &schemas_.emplace_back();
            sources_.push_back(&json);
        }
        return schema;
    }

    std::vector<const Schema*> schemas_in(const Json& json) {
        std::vector<const Schema*> schemas;
        for (const Json& item : list(json)) schemas.push_back(schema_at(item));
        return schemas;
    }

    const Json& referred_to(const std::string& reference) {
        require(reference == "#" || reference.starts_with("#/"), "only #/... within the schema is supported");
        std::string pointer;
        for (size_t i = 1; i < reference.size(); i++) {
            const bool escaped = reference[i] == '%' && std::isxdigit(uint8_t(reference[i + 1])) &&
                                 std::isxdigit(uint8_t(reference[i + 2]));
            pointer += escaped ? std::stoi(reference.substr(i + 1, 2), nullptr, 16) : reference[i];
            i += 2 * escaped;
        }
        const Json*& target = by_pointer_[pointer];
        try {
            if (!target) {
                limit_.spend(kMaxEntries / 8 * std::ranges::count(pointer, '/'));
                target = &root_.at(Json::json_pointer(pointer));
            }
        } catch (const Json::exception&) {
            throw std::invalid_argument("there is nothing at that place");
        }
        return *target;
    }

    void read(const Json& json, Schema& schema) {
        if (json == false) schema.types = 0, schema.constrains = true;
        if (json.is_boolean()) return;
        for (const auto& [keyword, value] : entries(json)) {
            try {
                read_keyword(keyword, value, json, schema);
            } catch (const std::invalid_argument& error) {
                if (relaxed_ && (std::ranges::count(kUnsupported, keyword) ||
                                 std::ranges::count(kPartlySupported, keyword)))
                    continue;
                throw std::invalid_argument(concat(keyword, " ", excerpt(value), ": ", error.what()));
            }
        }
        for (const auto& [counts, name] : {std::pair{schema.length, "Length"},
                                           {schema.item_count, "Items"},
                                           {schema.property_count, "Properties"}}) {
            require(counts.min <= counts.max, "min", name, " ", counts.min, " is over max", name, " ",
                    counts.max);
        }
        schema.constrains = schema.types != kJsonAny || schema.hinted_types || schema.values;
    }

    void read_keyword(const std::string& keyword, const Json& value, const Json& json, Schema& schema) {
        require(!std::ranges::count(kUnsupported, keyword) || (value == true && keyword.starts_with("un")),
                "it cannot be enforced");
        if (keyword == "$ref") {
            schema.all_of.push_back(schema_at(referred_to(text(value))));
        } else if (keyword == "allOf") {
            std::ranges::copy(schemas_in(value), std::back_inserter(schema.all_of));
        } else if (keyword == "anyOf" || keyword == "oneOf") {
            schema.choices.push_back({schemas_in(value), keyword == "oneOf"});
        } else if (keyword == "discriminator" && value.contains("propertyName")) {
            // pydantic leaves a tag that has a default out of `required`, but cannot read an object without
            // it.
            schema.required.push_back(text(value["propertyName"]));
            schema.hinted_types |= kJsonObject;
        } else if (keyword == "type") {
            schema.types &= named_types(value);
        } else if (keyword == "not") {
            require(value.is_boolean() || value == Json::object(), "it cannot be enforced");
            if (value != false) schema.types = 0;
        } else if (keyword == "enum" || keyword == "const") {
            std::map<std::string, Schema::Value> values;
            for (const Json& item : keyword == "enum" ? list(value) : Json::array({value})) {
                limit_.spend(32);
                const Schema::Value own = value_of(item);
                if (!schema.values || schema.values->contains(own.json)) values[own.json] = own;
            }
            schema.values = std::move(values);
        }
        if (read_number_keyword(keyword, value, json, schema)) schema.hinted_types |= kJsonNumber;
        if (read_string_keyword(keyword, value, json, schema)) schema.hinted_types |= kJsonString;
        if (read_array_keyword(keyword, value, json, schema)) schema.hinted_types |= kJsonArray;
        if (read_object_keyword(keyword, value, schema)) schema.hinted_types |= kJsonObject;
    }

    // Each of these four says whether the keyword is one of its type's.
    bool read_number_keyword(const std::string& keyword, const Json& value, const Json& json,
                             Schema& schema) {
        const bool lower = keyword == "minimum" || keyword == "exclusiveMinimum";
        if (keyword == "multipleOf") {
            schema.numbers = languages_.both({schema.numbers, multiples_of(languages_, decimal(value))});
            schema.fraction_digits = std::max<int>(schema.fraction_digits, decimal(value).fraction.size());
            return true;
        }
        if (!lower && keyword != "maximum" && keyword != "exclusiveMaximum") return false;
        if (keyword[0] == 'e' && value.is_boolean()) return true;  // draft 4's, which qualifies the bound
        bool exclusive =
            keyword[0] == 'e' || json.value(lower ? "exclusiveMinimum" : "exclusiveMaximum", Json()) == true;
        Decimal bound = decimal(value);
        // A reader rounds 99.9999999999999999 to 100, so the bound becomes the next double inside it.
        if (const double number = value.get<double>();
            exclusive && number != 0 && std::abs(number) <= 0x1p52) {
            bound = Decimal::of(std::nextafter(number, lower ? INFINITY : -INFINITY));
            exclusive = false;
        }
        const Language above = numbers_above(languages_, bound, lower != exclusive);
        schema.numbers = languages_.both({schema.numbers, lower ? above : languages_.other_than(above)});
        if (lower != bound.negative)
            schema.whole_digits = std::max<int>(schema.whole_digits, bound.whole.size() + 1);
        schema.fraction_digits = std::max<int>(schema.fraction_digits, bound.fraction.size());
        return true;
    }

    bool read_string_keyword(const std::string& keyword, const Json& value, const Json& json,
                             Schema& schema) {
        std::optional<Language> strings;
        if (keyword == "pattern") strings = languages_.matching(decode_utf8(text(value)));
        // zod calls a time "time" also where its pattern forbids the offset that this format demands.
        if (keyword == "format" && !(value == "time" && json.contains("pattern")))
            strings = string_format(languages_, text(value));
        if (strings) schema.strings = languages_.both({schema.strings, *strings});
        return strings || read_count(keyword, "Length", value, schema.length);
    }

    bool read_array_keyword(const std::string& keyword, const Json& value, const Json& json, Schema& schema) {
        if (keyword == "prefixItems" || (keyword == "items" && value.is_array())) {
            schema.prefix_items = schemas_in(value);
        } else if (keyword == "items" ||
                   (keyword == "additionalItems" && json.value("items", Json()).is_array())) {
            schema.items = schema_at(value);
        } else {
            require(keyword != "uniqueItems" || value == false, "it cannot be enforced");
            return read_count(keyword, "Items", value, schema.item_count);
        }
        return true;
    }

    bool read_object_keyword(const std::string& keyword, const Json& value, Schema& schema) {
        if (keyword == "properties") {
            schema.property_order.emplace();
            for (const auto& [name, property] : entries(value)) {
                schema.property_order->push_back(name);
                schema.properties[name] = schema_at(property);
            }
        } else if (keyword == "patternProperties") {
            for (const auto& [pattern, property] : entries(value))
                schema.pattern_properties.push_back(pattern_property(pattern, property));
        } else if (keyword == "additionalProperties") {
            schema.additional_properties = schema_at(value);
        } else if (keyword == "propertyNames") {
            schema.property_names = schema_at(value);
        } else if (keyword == "required" && !value.is_boolean()) {  // draft 3 put a boolean on the property
            for (const Json& name : list(value)) schema.required.push_back(text(name));
        } else {
            return read_count(keyword, "Properties", value, schema.property_count);
        }
        return true;
    }

    std::pair<Language, const Schema*> pattern_property(const std::string& pattern, const Json& property) {
        const Schema* schema = schema_at(property);
        try {
            return {languages_.matching(decode_utf8(pattern)), schema};
        } catch (const std::invalid_argument&) {
            if (!relaxed_) throw;
            return {Languages::kAnyText, nullptr};
        }
    }

    static bool read_count(const std::string& keyword, const std::string& noun, const Json& value,
                           Schema::Counts& counts) {
        if (keyword != "min" + noun && keyword != "max" + noun) return false;
        (keyword.starts_with("min") ? counts.min : counts.max) = count(value);
        return true;
    }

    const Json& root_;
    Languages& languages_;
    WorkLimit& limit_;
    const bool relaxed_;
    std::deque<Schema> schemas_;
    std::vector<const Json*> sources_;
    std::unordered_map<const Json*, Schema*> by_source_;
    std::unordered_map<std::string, const Json*> by_pointer_;
};

}  // namespace

std::deque<Schema> read_schema(const std::string& json, Languages& languages, WorkLimit& limit,
                               bool relaxed) {
    require(json.size() <= kMaxBytes, "it is longer than ", kMaxBytes, " bytes");
    limit.spend(1000 + 2 * json.size());
    LimitCheck check;
    Json::sax_parse(json, static_cast<Json::json_sax_t*>(&check));
    const Json root = Json::parse(json);
    return Reader(root, languages, limit, relaxed).read();
}

std::string json_string(const std::string& text) {
    return Json(text).dump();
}

}  // namespace pydflash
