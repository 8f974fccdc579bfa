// From a JSON schema to GBNF. Every text of the grammar is valid; not every valid spelling is in the grammar.
#pragma once

#include "text/language.h"

namespace pydflash {

constexpr int64_t kMaxSchemaWork = 20'000'000;  // a unit takes some tens of nanoseconds

// The schemas of one request share a limit.
std::string json_schema_grammar(const std::string& schema, WorkLimit& limit);

}  // namespace pydflash
