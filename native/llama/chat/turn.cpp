#include "llama/chat/turn.h"

#include <chat-peg-parser.h>
#include <chat.h>
#include <json-schema-to-grammar.h>

#include "llama/chat/argument_order.h"
#include "llama/chat/json.h"

namespace pydflash {
namespace {

// llama.cpp throws many types for what its caller gave it.
template <class Function>
auto refusing(Function function) {
    try {
        return function();
    } catch (const std::bad_alloc&) {
        throw;
    } catch (const std::exception& error) {
        throw std::invalid_argument(error.what());
    }
}

// A node that stands for a tool's JSON arguments, or for one of them. Its name begins "tool-<index>-".
Json describe_schema(size_t id, const common_peg_schema_parser& schema) {
    if (!schema.node || (schema.raw && schema.node->may_be_string())) return {};
    Json described = {{"node", id}, {"name", schema.name}};
    if (schema.node == schema.doc->root.get()) return described;
    if (const auto* object = dynamic_cast<const common_chat_schema_object*>(schema.doc->root.get())) {
        for (const common_chat_schema_property& property : object->properties) {
            if (property.schema.get() == schema.node) described["property"] = property.name;
        }
    }
    return described.contains("property") ? described : Json();
}

std::unique_ptr<common_chat_peg_mapper> make_mapper(common_chat_format format, common_chat_msg& message) {
    if (format == COMMON_CHAT_FORMAT_PEG_GEMMA4)
        return std::make_unique<common_chat_peg_gemma4_mapper>(message);
    if (format == COMMON_CHAT_FORMAT_PEG_MINIMAX_M3)
        return std::make_unique<common_chat_peg_minimax_m3_mapper>(message);
    return std::make_unique<common_chat_peg_mapper>(message);
}

}  // namespace

ChatTurn::ChatTurn(common_chat_params params, std::shared_ptr<const Placeholders> placeholders)
    : placeholders_(std::move(placeholders)) {
    if (params.parser.empty()) {
        params.parser = build_chat_peg_parser([&](common_chat_peg_builder& p) {
            return p.literal(params.generation_prompt) + p.content(p.rest());
        });
    }
    if (!params.grammar.empty()) params.parser = with_arguments_in_any_order(std::move(params.parser));
    params_ = std::make_shared<const common_chat_params>(std::move(params));
}

std::string ChatTurn::description() const {
    Json triggers = Json::array(), contents = Json::array(), reasonings = Json::array(),
         schemas = Json::array();
    for (const common_grammar_trigger& trigger : params_->grammar_triggers) {
        const bool is_word = trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD;
        if (params_->grammar_lazy) triggers.push_back(Json{{is_word ? "word" : "pattern", trigger.value}});
    }
    for (size_t id = 0; id < params_->parser.size(); id++) {
        const common_peg_parser_variant& node = params_->parser.get(id);
        if (const auto* tag = std::get_if<common_peg_tag_parser>(&node)) {
            if (tag->tag == common_chat_peg_builder::CONTENT) contents.push_back(id);
            if (tag->tag == common_chat_peg_builder::REASONING) reasonings.push_back(id);
        } else if (const auto* schema = std::get_if<common_peg_schema_parser>(&node)) {
            if (Json described = describe_schema(id, *schema); !described.is_null())
                schemas.push_back(described);
        }
    }
    const Json description = {
        {"generation_prompt", params_->generation_prompt},
        {"grammar", params_->grammar},
        {"triggers", triggers},
        {"content_nodes", contents},
        {"reasoning_nodes", reasonings},
        {"schema_nodes", schemas},
        {"preserved_tokens", params_->preserved_tokens},
        {"stops", params_->additional_stops},
        {"reasoning_start", params_->thinking_start_tag},
        {"reasoning_ends", params_->thinking_end_tags},
    };
    return placeholders_->restore(description.dump_safe(), true);
}

std::string ChatTurn::grammar(bool lazy, const std::map<size_t, std::string>& replacements) const {
    return refusing([&] {
        common_peg_arena parser = params_->parser;
        bool has_triggers = false;
        for (size_t id = 0; id < parser.size(); id++) {
            const auto* rule = std::get_if<common_peg_rule_parser>(&parser.get(id));
            has_triggers |= rule && rule->trigger;
        }
        for (const auto& [id, gbnf] : replacements) {
            common_peg_parser_variant& node = parser.get(id);
            const auto* tag = std::get_if<common_peg_tag_parser>(&node);
            node = common_peg_gbnf_parser{tag ? tag->child : std::get<common_peg_schema_parser>(node).child,
                                          gbnf};
        }
        const std::string gbnf = build_grammar([&](const common_grammar_builder& builder) {
            parser.build_grammar(builder, lazy && has_triggers);
        });
        return placeholders_->restore(gbnf, true);
    });
}

// common_chat_parse does the same, but does not say where, or whether, a partial reply has left the format.
std::string ChatTurn::parse(const std::string& reply, bool partial) const {
    common_peg_parse_flags flags = COMMON_PEG_PARSE_FLAG_LENIENT;
    if (!partial) flags |= COMMON_PEG_PARSE_FLAG_COMPLETE;
    common_peg_parse_context context(params_->generation_prompt + reply, flags);
    Json parsed = {{"failed", true}};
    try {
        const common_peg_parse_result result = params_->parser.parse(context);
        if (result.fail()) return parsed.dump();
        common_chat_msg message;
        make_mapper(params_->format, message)->from_ast(context.ast, result);
        parsed = message.to_json_oaicompat();
        parsed["rest"] = result.success() ? context.input.substr(result.end) : "";
    } catch (const common_peg_recursion_error&) {  // It nests past the parser's limit.
    } catch (const std::runtime_error&) {          // The mapper cannot read what was parsed.
    }
    return placeholders_->restore(parsed.dump_safe(), true);
}

}  // namespace pydflash
