// A chat's tools: their checks, and what stands in for them where a template or llama.cpp cannot take them.
#pragma once

#include "llama/chat/json.h"

namespace pydflash {

// In OpenAI's shape. A tool may also be given as its bare function.
Json read_tools(const std::string& text, Placeholders& placeholders);

// A list of the tools for a system message. With `teach`, it also says how to call them, in Hermes's style.
std::string tool_listing(const Json& tools, bool teach);

// llama.cpp follows every path through a schema's references, and there can be exponentially many.
bool references_multiply(const Json& tools);

// The tools with only the names and the plain types of their parameters.
Json tool_outlines(const Json& tools);

// The tools with a schema for no arguments where they have none, which some templates need.
Json with_explicit_parameters(Json tools);

}  // namespace pydflash
