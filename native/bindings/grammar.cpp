#include "bindings/bindings.h"
#include "core/checks.h"
#include "sampling/grammar/matcher.h"
#include "sampling/grammar/schema_grammar.h"

namespace pydflash {

void bind_grammar(nb::module_& m) {
    nb::class_<WorkLimit>(m, "SchemaWork", "The work that is left for the schemas of one request.")
        .def("__init__", [](WorkLimit* self) { new (self) WorkLimit(kMaxSchemaWork); });
    m.def(
        "json_schema_grammar",
        [](const std::string& schema, WorkLimit& work, int order_states, bool relaxed) {
            return json_schema_grammar(schema, work, {order_states, relaxed});
        },
        "schema"_a, "work"_a, "order_states"_a = 0, "relaxed"_a = false, WithoutGil());
    m.attr("MAX_GRAMMAR_BYTES") = kMaxGrammarBytes;

    nb::class_<Matcher>(m, "ByteMatcher", "Follows a grammar with no model: a token is a byte, and 256 ends.")
        .def(
            "__init__",
            [](Matcher* self, const std::string& gbnf) {
                std::vector<Pieces::Piece> pieces = {{"", Pieces::kEndsGeneration, 256}};
                for (int byte = 0; byte < 256; byte++) pieces.push_back({{char(byte)}, Pieces::kText, byte});
                const auto no_tokens = [](const std::string&) { return std::vector<int32_t>(); };
                new (self)
                    Matcher(std::make_shared<Grammar>(gbnf, no_tokens), std::make_shared<Pieces>(pieces));
            },
            "gbnf"_a)
        .def("allowed_tokens", &Matcher::allowed_tokens)
        .def("allows", [](Matcher& self, int token) { return self.allows(in_range("token", token, 0, 256)); })
        .def("accept", [](Matcher& self, int token) { self.accept(in_range("token", token, 0, 256)); });
}

}  // namespace pydflash
