#include "llama/chat/argument_order.h"

#include <chat-peg-parser.h>

#include <algorithm>
#include <optional>
#include <set>
#include <span>

#include "core/checks.h"
#include "text/member_order.h"

namespace pydflash {
namespace {

using NodeId = common_peg_parser_id;
using NodeIds = std::vector<NodeId>;

constexpr size_t kMaxArguments = 1000;
constexpr int kOrderStates = 2048;  // They take about 400 kB of the grammar.

NodeIds children_of(const common_peg_parser_variant& node) {
    return std::visit(
        [](const auto& own) -> NodeIds {
            if constexpr (requires { own.children; }) return own.children;
            if constexpr (requires { own.child; }) return {own.child};
            return {};
        },
        node);
}

// An argument list is a run of a sequence's children that holds only arguments and separators. Each one is
// replaced by the automaton of a MemberOrder, which is built from the same arguments' nodes.
class ArgumentLists {
public:
    explicit ArgumentLists(common_peg_arena parser) : old_(std::move(parser)) {
        // A builder cannot start from an arena, so these stand in for the old nodes until the end.
        for (NodeId id = 0; id < old_.size(); id++) builder_.eps();
    }

    common_peg_arena rewritten() {
        rewrite_below(old_.root());
        if (!lists_) return std::move(old_);
        std::vector<const common_peg_rule_parser*> rules;
        for (NodeId id = 0; id < old_.size(); id++) {
            const auto* rule = as<common_peg_rule_parser>(id);
            if (!rule || old_.get_rule(rule->name) != id) continue;
            builder_.rule(rule->name, node(rule->child));
            rules.push_back(rule);
        }
        common_peg_arena parser = builder_.build();
        for (NodeId id = 0; id < old_.size(); id++) parser.get(id) = old_.get(id);
        for (const auto* rule : rules) parser.get(parser.get_rule(rule->name)) = *rule;
        parser.set_root(old_.root());
        return parser;
    }

private:
    struct Contents {
        NodeIds arguments;
        bool has_comma = false, has_space = false;
    };

    template <class Node>
    Node* as(NodeId id) {
        return std::get_if<Node>(&old_.get(id));
    }

    common_peg_parser node(NodeId id) { return {id, builder_}; }

    bool has_tag(NodeId id, const char* name) {
        const auto* tag = as<common_peg_tag_parser>(id);
        return tag && tag->tag == name;
    }

    bool is_gemma_argument(NodeId id) { return has_tag(id, common_chat_peg_gemma4_mapper::DICT_KV); }

    // Gemma's rule for a name that the schema does not list.
    bool is_unlisted_argument(NodeId id) {
        const auto* rule = as<common_peg_rule_parser>(id);
        return rule && is_gemma_argument(rule->child);
    }

    bool is_argument(NodeId id) {
        if (is_gemma_argument(id) || is_unlisted_argument(id)) return true;
        const auto* rule = as<common_peg_rule_parser>(id);
        if (!rule) return false;
        const auto* parts = as<common_peg_sequence_parser>(rule->child);
        const NodeId last = parts && !parts->children.empty() ? parts->children.back() : rule->child;
        return has_tag(last, common_chat_peg_builder::TOOL_ARG);
    }

    bool belongs_in_list(NodeId id) {
        if (is_argument(id) || as<common_peg_space_parser>(id) || as<common_peg_epsilon_parser>(id))
            return true;
        if (const auto* literal = as<common_peg_literal_parser>(id)) return literal->literal == ",";
        if (!as<common_peg_sequence_parser>(id) && !as<common_peg_choice_parser>(id) &&
            !as<common_peg_repetition_parser>(id) && !as<common_peg_rule_parser>(id))
            return false;
        const auto [known, is_new] = belongs_.try_emplace(id, false);  // False ends a rule's recursion.
        if (is_new)
            known->second = std::ranges::all_of(children_of(old_.get(id)),
                                                [&](NodeId own) { return belongs_in_list(own); });
        return known->second;
    }

    void collect(NodeId id, Contents& contents, std::set<NodeId>& seen) {
        if (!seen.insert(id).second) return;
        if (is_argument(id)) return contents.arguments.push_back(id);
        contents.has_comma |= as<common_peg_literal_parser>(id) != nullptr;
        contents.has_space |= as<common_peg_space_parser>(id) != nullptr;
        for (NodeId child : children_of(old_.get(id))) collect(child, contents, seen);
    }

    Contents contents_of(std::span<const NodeId> nodes) {
        Contents contents;
        std::set<NodeId> seen;
        for (NodeId id : nodes) collect(id, contents, seen);
        return contents;
    }

    // Whether every text of a node has this argument.
    bool demands(NodeId id, NodeId argument, std::map<NodeId, bool>& known) {
        if (is_argument(id)) return id == argument;
        if (const auto found = known.find(id); found != known.end()) return found->second;
        const auto* repetition = as<common_peg_repetition_parser>(id);
        if (repetition && repetition->min_count == 0) return false;
        const NodeIds children = children_of(old_.get(id));
        const auto has_it = [&](NodeId child) { return demands(child, argument, known); };
        const bool demanded = as<common_peg_choice_parser>(id) ? std::ranges::all_of(children, has_it)
                                                               : std::ranges::any_of(children, has_it);
        return known[id] = demanded;
    }

    void rewrite_below(NodeId id) {
        if (!visited_.insert(id).second) return;
        auto* sequence = as<common_peg_sequence_parser>(id);
        const NodeIds children = children_of(old_.get(id));
        if (!sequence) {
            auto* tag = as<common_peg_tag_parser>(id);
            if (tag && belongs_in_list(tag->child))
                tag->child = rewrite_list(children).value_or(tag->child);
            else
                std::ranges::for_each(children, [&](NodeId child) { rewrite_below(child); });
            return;
        }
        const auto has_arguments = [&](NodeId child) { return !contents_of({&child, 1}).arguments.empty(); };
        NodeIds rewritten;
        for (auto first = children.begin(); first != children.end();) {
            auto last = first + 1;
            std::optional<NodeId> list;
            if (!belongs_in_list(*first)) {
                rewrite_below(*first);
            } else if (has_arguments(*first)) {
                last =
                    std::find_if_not(first, children.end(), [&](NodeId own) { return belongs_in_list(own); });
                while (!has_arguments(last[-1])) last--;
                list = rewrite_list({first, last});
            }
            if (list)
                rewritten.push_back(*list);
            else
                rewritten.insert(rewritten.end(), first, last);
            first = last;
        }
        sequence->children = std::move(rewritten);
    }

    // Gives nothing if the list already takes any order.
    std::optional<NodeId> rewrite_list(std::span<const NodeId> list) {
        Contents contents = contents_of(list);
        NodeIds& arguments = contents.arguments;
        require(arguments.size() <= kMaxArguments, "a tool may have at most ", kMaxArguments, " parameters");
        for (NodeId argument : arguments) rewrite_below(argument);  // Its value may be an object.
        if (arguments.size() < 2) return {};

        std::optional<NodeId> unlisted;
        if (const auto found =
                std::ranges::find_if(arguments, [&](NodeId id) { return is_unlisted_argument(id); });
            found != arguments.end()) {
            unlisted = *found;
            arguments.erase(found);
        }
        std::vector<bool> required;
        for (NodeId argument : arguments) {
            std::map<NodeId, bool> known;
            required.push_back(
                std::ranges::any_of(list, [&](NodeId id) { return demands(id, argument, known); }));
        }
        if (!contents.has_comma && !std::ranges::count(required, true)) return {};
        return automaton(MemberOrder(required, spare_states_), contents, unlisted);
    }

    NodeId automaton(const MemberOrder& order, const Contents& contents, std::optional<NodeId> unlisted) {
        const std::string name = concat("list", lists_++, "-");
        const auto state = [&](size_t number) { return builder_.ref(concat(name, number)); };
        common_peg_parser separator = contents.has_space ? builder_.space() : builder_.eps();
        if (contents.has_comma) separator = builder_.literal(",") + separator;

        std::vector<common_peg_parser> arguments, uncounted;
        for (NodeId id : contents.arguments)
            arguments.push_back(builder_.rule(concat(name, "arg", arguments.size()), node(id)));
        for (int member : order.uncounted) uncounted.push_back(arguments[member]);
        if (unlisted) {
            common_peg_parser listed_name = builder_.choice();
            for (NodeId id : contents.arguments)
                listed_name |= node(children_of(old_.get(as<common_peg_tag_parser>(id)->child)).at(0));
            uncounted.push_back(builder_.negate(listed_name) + node(*unlisted));
        }
        std::optional<common_peg_parser> other;
        if (!uncounted.empty()) other.emplace(builder_.rule(name + "other", builder_.choice(uncounted)));

        for (size_t number = 0; number < order.states.size(); number++) {
            common_peg_parser next = builder_.choice();
            for (const MemberOrder::Move& move : order.states[number].moves)
                next |= separator + arguments[move.member] + state(move.next_state);
            if (order.states[number].complete) next |= builder_.literal("");
            builder_.rule(concat(name, number),
                          other ? builder_.zero_or_more(separator + *other) + next : next);
        }
        common_peg_parser first = builder_.choice();
        for (const MemberOrder::Move& move : order.states[0].moves)
            first |= arguments[move.member] + state(move.next_state);
        if (other) first |= *other + state(0);
        if (order.states[0].complete) first |= builder_.literal("");
        return first;
    }

    common_peg_arena old_;
    common_peg_parser_builder builder_;
    std::map<NodeId, bool> belongs_;
    std::set<NodeId> visited_;
    int lists_ = 0, spare_states_ = kOrderStates;
};

}  // namespace

common_peg_arena with_arguments_in_any_order(common_peg_arena parser) {
    return ArgumentLists(std::move(parser)).rewritten();
}

}  // namespace pydflash
