#include "llama/chat/json.h"

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr int kMaxJsonDepth = 200;

void hide_below(Json& value, Placeholders& placeholders, int depth) {
    if (value.is_string()) value = placeholders.hide(value.get<std::string>());
    if (!value.is_array() && !value.is_object()) return;
    require(depth < kMaxJsonDepth, "the chat's JSON nests too deeply: the limit is ", kMaxJsonDepth,
            " levels");
    for (Json& item : value) hide_below(item, placeholders, depth + 1);
    if (value.is_array()) return;

    bool has_special_key = false;
    for (const auto& [key, item] : value.items()) has_special_key |= placeholders.hide(key) != key;
    if (!has_special_key) return;
    Json renamed = Json::object();
    for (const auto& [key, item] : value.items()) renamed[placeholders.hide(key)] = item;
    value = std::move(renamed);
}

}  // namespace

Json read_json(const std::string& text, const std::string& name, Placeholders& placeholders) {
    try {
        Json value = Json::parse(text);
        hide_special_text(value, placeholders);
        return value;
    } catch (const common_json_error& error) {
        throw std::invalid_argument(concat(name, " must be JSON: ", error.what()));
    }
}

void hide_special_text(Json& value, Placeholders& placeholders) {
    hide_below(value, placeholders, 0);
}

Json without_nulls(const Json& object) {
    Json copy = Json::object();
    for (const auto& [key, value] : object.items()) {
        if (!value.is_null()) copy[key] = value;
    }
    return copy;
}

std::string spaced_json(const Json& value) {
    if (!value.is_array() && !value.is_object()) return value.dump();
    std::string text;
    for (auto item = value.begin(); item != value.end(); ++item) {
        if (!text.empty()) text += ", ";
        if (value.is_object()) text += Json::make(item.key()).dump() + ": ";
        text += spaced_json(*item);
    }
    return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

}  // namespace pydflash
