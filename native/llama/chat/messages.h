// A chat's messages: their checks, and the changes that templates with fewer features need.
#pragma once

#include "llama/chat/json.h"

namespace pydflash {

// Each message gets a `content`, and each call a `type` and `arguments`. Errors name the message.
Json read_messages(const std::string& text, Placeholders& placeholders);

// The role, with "developer" counted as "system".
std::string role_of(const Json& message);

// The content as one string. As in llama-server, a line end joins its parts.
std::string text_of(const Json& message);

// Clients send a call's arguments as a string, and most templates walk an object. A string that is no JSON
// object, as from a call that was cut short, becomes the one argument of an object.
void parse_arguments(Json& messages, Placeholders& placeholders);

// Opening system messages become one. A later one becomes the user's, which keeps the cached prefix.
Json with_system_first(const Json& messages);

// Mistral's templates take only call ids of nine letters and digits.
void shorten_call_ids(Json& messages);

// For a template without calls: they become the assistant's text, and their results the user's.
Json with_calls_as_text(const Json& messages);

// Puts text at the end of the opening system message, which is added if there is none.
Json with_instruction(const Json& messages, const std::string& instruction);

}  // namespace pydflash
