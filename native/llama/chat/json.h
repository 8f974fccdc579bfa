// llama.cpp's JSON values, in which a chat's messages, tools and variables are held.
#pragma once

#include <json.h>

#include "llama/chat/special_text.h"

namespace pydflash {

using Json = common_json;

// Parses a caller's JSON, and hides the special-token text in it. `name` is for the errors.
Json read_json(const std::string& text, const std::string& name, Placeholders& placeholders);

// The second half of that. It refuses a value that is too deep to be copied safely.
void hide_special_text(Json& value, Placeholders& placeholders);

// A copy of an object in which null is the same as leaving a field out.
Json without_nulls(const Json& object);

// With a space after each comma and colon, as templates write JSON.
std::string spaced_json(const Json& value);

}  // namespace pydflash
