// From a JSON schema to GBNF.
// Unless it is relaxed, every text of the grammar is valid. Not every valid spelling is in the grammar.
#pragma once

#include "text/language.h"

namespace pydflash {

constexpr int64_t kMaxSchemaWork = 20'000'000;  // a unit takes some tens of nanoseconds

// For a tool's arguments.
struct SchemaOptions {
    int order_states = 0;  // If it is positive, properties may come in any order. See MemberOrder.
    bool relaxed = false;  // What cannot be enforced is skipped, and not refused.
};

// The schemas of one request share a limit.
std::string json_schema_grammar(const std::string& schema, WorkLimit& limit, SchemaOptions options = {});

}  // namespace pydflash
