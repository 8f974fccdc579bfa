#include "sampling/grammar/schema_grammar.h"

#include <set>

#include "core/checks.h"
#include "pydflash/generator.h"
#include "sampling/grammar/gbnf_writer.h"
#include "text/member_order.h"
#include "text/schema.h"

namespace pydflash {
namespace {

constexpr int kMaxReferenceChain = 256, kMaxProofDepth = 8;
constexpr int kCountingStates = 12'000, kLeastLengthRange = 256;
constexpr int kUsualWholeDigits = 19, kUsualFractionDigits = 16;

// All that one value must meet: some schemas' own keywords, and a branch of each choice that is still open.
struct Demands {
    std::vector<const Schema*> parts;
    std::vector<const Schema::Choice*> choices;
    auto operator<=>(const Demands&) const = default;

    int allowed_types() const {
        int types = kJsonAny;
        for (const Schema* part : parts) types &= part->types;
        return types;
    }

    // Where no type is named, keywords about objects mean that an object is wanted.
    int written_types() const {
        int hinted = 0;
        for (const Schema* part : parts) hinted |= part->hinted_types;
        return allowed_types() == kJsonAny && hinted ? hinted : allowed_types();
    }

    Schema::Counts counts(Schema::Counts Schema::* field) const {
        Schema::Counts all;
        for (const Schema* part : parts)
            all = {std::max(all.min, (part->*field).min), std::min(all.max, (part->*field).max)};
        return all;
    }

    const std::map<std::string, Schema::Value>* values() const {
        const auto part =
            std::ranges::find_if(parts, [](const Schema* part) { return part->values.has_value(); });
        return part == parts.end() ? nullptr : &*(*part)->values;
    }

    // An object that lists its properties gets no others, unless the schema speaks of others.
    bool writes_other_properties() const {
        return std::ranges::none_of(parts,
                                    [](const Schema* part) { return part->property_order.has_value(); }) ||
               std::ranges::any_of(parts, [](const Schema* part) {
                   return !part->pattern_properties.empty() ||
                          (part->additional_properties && part->additional_properties->types);
               });
    }
};

class Compiler {
public:
    Compiler(const std::string& json, WorkLimit& limit, SchemaOptions options)
        : options_(options),
          limit_(limit),
          schemas_(read_schema(json, languages_, limit_, options.relaxed)) {}

    std::string grammar() {
        const Gbnf root = rule(with({}, &schemas_[0]));
        for (size_t i = 0; i < queue_.size(); i++) writer_.define(queue_[i]->second, ways(queue_[i]->first));
        const std::optional<std::string> text = writer_.text(root);
        require(text.has_value(), "no value meets it");
        return *text;
    }

private:
    Demands with(Demands demands, const Schema* schema) {
        std::set<const Schema*> added;
        if (schema) add(demands, schema, added, 0);
        return demands;
    }

    void add(Demands& demands, const Schema* schema, std::set<const Schema*>& added, int depth) {
        limit_.spend(16 + demands.parts.size() + demands.choices.size());
        if (added.contains(schema)) return;
        require(depth <= kMaxReferenceChain, "its $refs go in a circle, or more than ", kMaxReferenceChain,
                " follow one another");
        if (schema->constrains && !std::ranges::count(demands.parts, schema)) demands.parts.push_back(schema);
        for (const Schema::Choice& choice : schema->choices) {
            if (!std::ranges::count(demands.choices, &choice)) demands.choices.push_back(&choice);
        }
        for (const Schema* other : schema->all_of) add(demands, other, added, depth + 1);
        added.insert(schema);
    }

    // The demands once the first open choice is made, for each of its branches.
    std::vector<Demands> branches(Demands demands) {
        const Schema::Choice& choice = *demands.choices[0];
        demands.choices.erase(demands.choices.begin());
        std::vector<Demands> all;
        for (const Schema* branch : choice.branches) all.push_back(with(demands, branch));
        return all;
    }

    // Equal demands share a rule, which is written later. So references may repeat, and may go in a circle.
    Gbnf rule(const Demands& demands) {
        limit_.spend(64 + demands.parts.size() + demands.choices.size());
        const auto [known, is_new] = rules_.try_emplace(demands);
        if (is_new) {
            known->second = writer_.declare();
            queue_.push_back(&*known);
        }
        return known->second;
    }

    std::vector<Gbnf> ways(const Demands& demands) {
        std::vector<Gbnf> ways;
        if (!demands.choices.empty()) {
            const std::vector<Demands> all = branches(demands);
            if (demands.choices[0]->exactly_one && !options_.relaxed) require_exclusive(all);
            for (const Demands& branch : all) ways.push_back(rule(branch));
            return ways;
        }
        if (demands.values()) {
            for (const auto& [json, value] : *demands.values()) {
                if (allows(demands, value)) ways.push_back(Gbnf::literal(json));
            }
            return ways;
        }
        const int types = demands.written_types();
        if (types & kJsonNull) ways.push_back(Gbnf::literal("null"));
        if (types & kJsonBoolean) ways.insert(ways.end(), {Gbnf::literal("true"), Gbnf::literal("false")});
        if (types & kJsonNumber)
            ways.push_back(
                or_relaxed([&] { return number(demands); }, types & kJsonFraction ? "number" : "integer"));
        if (types & kJsonString)
            ways.push_back(or_relaxed([&] { return string(demands); }, kQuote + "char*" + kQuote));
        if (types & kJsonArray) ways.push_back(array(demands));
        if (types & kJsonObject) ways.push_back(object(demands));
        return ways;
    }

    // An automaton may have too many states. The limit of work is not evaded, since it stays spent.
    Gbnf or_relaxed(const std::function<Gbnf()>& enforced, const Gbnf& relaxed) {
        try {
            return enforced();
        } catch (const std::invalid_argument&) {
            if (!options_.relaxed) throw;
            limit_.spend(1);
            return relaxed;
        }
    }

    Language common(const Demands& demands, Language Schema::* field) {
        std::vector<Language> parts;
        for (const Schema* part : demands.parts) parts.push_back(part->*field);
        return languages_.both(parts);
    }

    Gbnf automaton(Language language, const char* keywords) {
        if (const auto known = automata_.find(language); known != automata_.end()) return known->second;
        try {
            return automata_[language] = writer_.automaton(languages_.dfa(language));
        } catch (const std::invalid_argument& error) {
            throw std::invalid_argument(concat(keywords, ": ", error.what()));
        }
    }

    Language written_numbers(const Demands& demands) {
        int whole = kUsualWholeDigits, fraction = kUsualFractionDigits;
        for (const Schema* part : demands.parts)
            whole = std::max(whole, part->whole_digits), fraction = std::max(fraction, part->fraction_digits);
        if (!(demands.allowed_types() & kJsonFraction)) fraction = 0;
        return languages_.both({decimals(languages_, whole, fraction), common(demands, &Schema::numbers)});
    }

    Gbnf number(const Demands& demands) {
        if (common(demands, &Schema::numbers) == Languages::kAnyText)
            return demands.allowed_types() & kJsonFraction ? "number" : "integer";
        return automaton(written_numbers(demands), "a number's bounds and multipleOf");
    }

    Language with_length(Language shape, Schema::Counts length) {
        if (length.min == 0 && length.max == Regex::kUnbounded) return shape;
        return languages_.both(
            {shape, languages_.repeat(languages_.one_of(CharSet::any()), length.min, length.max)});
    }

    Language strings(const Demands& demands) {
        return with_length(common(demands, &Schema::strings), demands.counts(&Schema::length));
    }

    Gbnf quoted(Language language, const char* keywords) {
        return kQuote + (language == Languages::kAnyText ? "char*" : automaton(language, keywords)) + kQuote;
    }

    Gbnf string(const Demands& demands) {
        auto [min, max] = demands.counts(&Schema::length);
        const Language shape = common(demands, &Schema::strings);
        if (shape == Languages::kAnyText) return kQuote + writer_.repeat("char", min, max) + kQuote;
        // Counting takes a copy of the pattern's states for each length, so a generous maxLength, such as
        // the 2083 of pydantic's URLs, is lowered to what that affords.
        if (max != Regex::kUnbounded && max - min > kLeastLengthRange) {
            const int affordable = kCountingStates / std::max<int>(1, languages_.dfa(shape).size());
            if (affordable - min >= kLeastLengthRange) max = std::min(max, affordable);
        }
        return quoted(with_length(shape, {min, max}), "a string's pattern, format and maxLength");
    }

    // A tuple is written whole, and gets more items only if the schema speaks of them.
    Gbnf array(const Demands& demands) {
        const auto item = [&](size_t place) {
            Demands own;
            for (const Schema* part : demands.parts)
                own = with(own, place < part->prefix_items.size() ? part->prefix_items[place] : part->items);
            return rule(own);
        };
        auto [min, max] = demands.counts(&Schema::item_count);
        int tuple = 0;
        for (const Schema* part : demands.parts) tuple = std::max<int>(tuple, part->prefix_items.size());
        if (tuple && std::ranges::none_of(demands.parts, &Schema::items))
            max = std::min(max, std::max(min, tuple));
        if (min > max) return writer_.rule({});

        std::vector<Gbnf> contents(min == 0 && (tuple == 0 || max == 0));
        if (max > 0) {
            const int first = std::clamp(tuple, 1, max);
            Gbnf items = item(0);
            for (int place = 1; place < first; place++) items += kComma + item(place);
            items += writer_.repeat(kComma + item(first), std::max(min - first, 0), fewer(max, first));
            contents.push_back(items + "space");
        }
        return Gbnf::literal("[") + "space" + writer_.rule(contents) + Gbnf::literal("]");
    }

    static int fewer(int max, int by) { return max == Regex::kUnbounded ? max : max - by; }

    // The demands on a property's value. `matches` says whether its name is in a pattern's language.
    Demands property(const Demands& demands, const std::string* name,
                     const std::function<bool(Language)>& matches) {
        Demands own;
        for (const Schema* part : demands.parts) {
            limit_.spend(8 + part->pattern_properties.size());
            bool found = name && part->properties.contains(*name);
            if (found) own = with(own, part->properties.at(*name));
            for (const auto& [pattern, schema] : part->pattern_properties) {
                if (matches(pattern)) own = with(own, schema), found = true;
            }
            if (!found) own = with(own, part->additional_properties);
        }
        return own;
    }

    Demands property(const Demands& demands, const std::string& name) {
        limit_.spend(name.size());
        const std::u32string text = decode_utf8(name);
        return property(demands, &name, [&](Language pattern) { return languages_.holds(pattern, text); });
    }

    Language property_names(const Demands& demands) {
        Demands names;
        for (const Schema* part : demands.parts) names = with(names, part->property_names);
        if (options_.relaxed && !names.choices.empty()) return Languages::kAnyText;
        require(names.choices.empty(), "propertyNames cannot be enforced with anyOf or oneOf");
        if (!(names.allowed_types() & kJsonString)) return Languages::kNothing;
        if (!names.values()) return strings(names);
        std::vector<Language> listed;
        for (const auto& [json, value] : *names.values()) {
            if (value.type == kJsonString && allows(names, value))
                listed.push_back(languages_.literal(value.text));
        }
        return languages_.either(listed);
    }

    // One property that is not listed. Its name matches one of patternProperties, or none.
    Gbnf other_property(const Demands& demands, Language names, const std::set<std::string>& listed) {
        std::vector<Language> taken;
        for (const std::string& name : listed) taken.push_back(languages_.literal(decode_utf8(name)));
        names = languages_.both({names, languages_.other_than(languages_.either(taken))});
        std::set<Language> patterns;
        for (const Schema* part : demands.parts) {
            for (const auto& [pattern, schema] : part->pattern_properties) patterns.insert(pattern);
        }
        std::vector<Gbnf> ways;
        const auto add_way = [&](std::optional<Language> own) {
            std::vector<Language> conditions = {names};
            for (Language pattern : patterns)
                conditions.push_back(pattern == own ? pattern : languages_.other_than(pattern));
            const Demands value =
                property(demands, nullptr, [&](Language pattern) { return pattern == own; });
            ways.push_back(quoted(languages_.both(conditions), "the names of additionalProperties") + kColon +
                           rule(value));
        };
        for (Language pattern : patterns) add_way(pattern);
        if (patterns.empty() || std::ranges::any_of(demands.parts, &Schema::additional_properties))
            add_way({});
        return writer_.rule(ways);
    }

    std::set<std::string> required_names(const Demands& demands) {
        std::set<std::string> names;
        for (const Schema* part : demands.parts) {
            for (const std::string& name : part->required)
                limit_.spend(16 + name.size() / 8), names.insert(name);
        }
        return names;
    }

    // The required properties come first, then the optional ones, each in the schema's order; then any
    // others. With order_states, that holds only where the properties are counted.
    Gbnf object(const Demands& demands) {
        const std::set<std::string> required = required_names(demands);
        const Language names = property_names(demands);
        std::set<std::string> listed;
        std::vector<Gbnf> always, optional;
        const auto list = [&](const std::string& name) {
            limit_.spend(16 + name.size());
            if (!listed.insert(name).second) return;
            const Gbnf value =
                languages_.holds(names, decode_utf8(name)) ? rule(property(demands, name)) : writer_.rule({});
            (required.contains(name) ? always : optional)
                .push_back(Gbnf::literal(json_string(name)) + kColon + value);
        };
        for (const Schema* part : demands.parts) {
            if (part->property_order) std::ranges::for_each(*part->property_order, list);
        }
        for (const Schema* part : demands.parts) std::ranges::for_each(part->required, list);

        const auto [min, max] = options_.relaxed ? Schema::Counts() : demands.counts(&Schema::property_count);
        if (options_.order_states > 0 && min <= std::ssize(always) && max == Regex::kUnbounded) {
            std::optional<Gbnf> other;
            if (demands.writes_other_properties()) other = other_property(demands, names, listed);
            return Gbnf::literal("{") + "space" + members_in_any_order(always, optional, other) +
                   Gbnf::literal("}");
        }
        if (std::max<int>(min, always.size()) > max) return writer_.rule({});
        if (std::ssize(always) == max) optional.clear();
        require(min <= std::ssize(always) + 1,
                "minProperties cannot be enforced past one more than are required");
        require(max >= std::ssize(always) + std::ssize(optional),
                "maxProperties cannot be enforced below the count of properties");

        // `more` is one or more of the properties that may be left out, built from the last to the first.
        Gbnf more = writer_.rule({});
        if (const int room = fewer(max, always.size() + optional.size());
            room && demands.writes_other_properties()) {
            const Gbnf other = other_property(demands, names, listed);
            more = writer_.rule({other + writer_.repeat(kComma + other, 0, fewer(room, 1))});
        }
        for (auto member = optional.rbegin(); member != optional.rend(); member++)
            more = writer_.rule({*member + writer_.rule({kComma + more, {}}), more});

        Gbnf members;
        for (const Gbnf& member : always) members += members.text.empty() ? member : kComma + member;
        std::vector<Gbnf> endings = {(always.empty() ? more : kComma + more) + "space"};
        if (min <= std::ssize(always)) endings.push_back(always.empty() ? "" : "space");
        return Gbnf::literal("{") + "space" + members + writer_.rule(endings) + Gbnf::literal("}");
    }

    Gbnf members_in_any_order(const std::vector<Gbnf>& required, const std::vector<Gbnf>& optional,
                              const std::optional<Gbnf>& other) {
        std::vector<Gbnf> members, uncounted, states;
        for (const Gbnf& member : required) members.push_back(writer_.rule({member}));
        for (const Gbnf& member : optional) members.push_back(writer_.rule({member}));
        std::vector<bool> is_required(required.size(), true);
        is_required.resize(members.size());
        const MemberOrder order(is_required, spare_states_);
        for (int member : order.uncounted) uncounted.push_back(members[member]);
        if (other) uncounted.push_back(*other);
        const Gbnf any_uncounted = writer_.rule(uncounted), comma = writer_.rule({kComma});
        for (size_t state = 0; state < order.states.size(); state++) states.push_back(writer_.declare());

        const auto ways_from = [&](size_t state, const Gbnf& separator, const Gbnf& ending) {
            std::vector<Gbnf> ways;
            for (const MemberOrder::Move& move : order.states[state].moves)
                ways.push_back(separator + members[move.member] + states[move.next_state]);
            if (!uncounted.empty()) ways.push_back(separator + any_uncounted + states[state]);
            if (order.states[state].complete) ways.push_back(ending);
            limit_.spend(16 * ways.size());
            return ways;
        };
        for (size_t state = 0; state < states.size(); state++)
            writer_.define(states[state], ways_from(state, comma, "space"));
        return writer_.rule(ways_from(0, "", ""));
    }

    // Whether a value of enum or const meets demands that have no open choice.
    bool allows(const Demands& demands, const Schema::Value& value) {
        for (const Schema* part : demands.parts) {
            limit_.spend(4 + value.json.size() / 8);
            if (!(part->types & value.type) || (part->values && !part->values->contains(value.json)))
                return false;
            require(options_.relaxed || !(part->hinted_types & value.type & (kJsonArray | kJsonObject)),
                    "enum and const cannot be enforced beside keywords about arrays or objects");
        }
        if (value.type & kJsonNumber) return languages_.holds(common(demands, &Schema::numbers), value.text);
        return value.type != kJsonString || languages_.holds(strings(demands), value.text);
    }

    // oneOf is anyOf where what is written for one branch cannot meet another.
    void require_exclusive(const std::vector<Demands>& branches) {
        for (const Demands& written : branches) {
            for (const Demands& other : branches) {
                require(&written == &other || excludes(written, other, 0),
                        "oneOf cannot be enforced where a value may meet two of its schemas; use anyOf");
            }
        }
    }

    // True only if no value that is written for the first demands meets the second.
    bool excludes(const Demands& written, const Demands& other, int depth) {
        limit_.spend(4 + written.parts.size() + other.parts.size());
        int types = written.allowed_types() & other.allowed_types();
        if (!types || depth > kMaxProofDepth) return !types;
        if (!written.choices.empty())
            return std::ranges::all_of(branches(written),
                                       [&](const Demands& own) { return excludes(own, other, depth + 1); });
        if (!other.choices.empty())
            return std::ranges::all_of(branches(other),
                                       [&](const Demands& own) { return excludes(written, own, depth + 1); });
        if (const auto* values = written.values() ? written.values() : other.values()) {
            return std::ranges::none_of(*values, [&](const auto& entry) {
                return allows(other, entry.second) && allows(written, entry.second);
            });
        }
        types &= written.written_types();
        if ((types & kJsonString) &&
            languages_.dfa(languages_.both({strings(written), strings(other)})).empty())
            types &= ~kJsonString;
        if ((types & kJsonObject) && objects_exclude(written, other, depth)) types &= ~kJsonObject;
        return !types;
    }

    bool objects_exclude(const Demands& written, const Demands& other, int depth) {
        const std::set<std::string> always = required_names(written);
        for (const std::string& name : required_names(other)) {
            const auto lists_it = [&](const Schema* part) { return part->properties.contains(name); };
            if (!always.contains(name) && !written.writes_other_properties() &&
                std::ranges::none_of(written.parts, lists_it))
                return true;
        }
        return std::ranges::any_of(always, [&](const std::string& name) {
            return excludes(property(written, name), property(other, name), depth + 1);
        });
    }

    const Gbnf kQuote = Gbnf::literal("\""), kComma = Gbnf::literal(",") + "space";
    const Gbnf kColon = Gbnf::literal(":") + "space";

    const SchemaOptions options_;
    int spare_states_ = options_.order_states;
    WorkLimit& limit_;
    Languages languages_{limit_};
    const std::deque<Schema> schemas_;
    GbnfWriter writer_;
    std::map<Demands, Gbnf> rules_;
    std::vector<const std::pair<const Demands, Gbnf>*> queue_;
    std::map<Language, Gbnf> automata_;
};

}  // namespace

std::string json_schema_grammar(const std::string& schema, WorkLimit& limit, SchemaOptions options) {
    try {
        return Compiler(schema, limit, options).grammar();
    } catch (const std::invalid_argument& error) {
        throw std::invalid_argument(concat("json_schema cannot be used: ", error.what()));
    }
}

std::string json_schema_grammar(const std::string& schema) {
    WorkLimit limit(kMaxSchemaWork);
    return json_schema_grammar(schema, limit);
}

}  // namespace pydflash
