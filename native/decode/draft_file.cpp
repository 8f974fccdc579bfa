#include "decode/draft_file.h"

#include "heads/plain.h"

namespace pydflash {
namespace {

constexpr int kFormatVersion = 1;

// A table without the rows that only pad it past the target's vocabulary.
Array trimmed(const Array& table, const Array& target_head) {
    return table ? table.slice(0, 0, std::min(table.shape[0], target_head.shape[0])) : table;
}

}  // namespace

DraftFile::DraftFile(const std::string& path) : path(path) {
    blaming(path, [&] {
        GgufFile file(path);
        const int version = file.integer("pydflash.format_version", 1, INT32_MAX, 1);
        require(version <= kFormatVersion, "format version ", version, " needs a newer pydflash");
        const std::string architecture = file.text("general.architecture");
        require(architecture == "dflash" || architecture == "arctic-speculator", "architecture '",
                architecture, "' is not a drafter's");
        architecture == "dflash" ? read_dflash(file) : read_arctic(file);
        file.refuse_rest();
    });
}

void DraftFile::read_dflash(GgufFile& file) {
    hidden = backbone.emplace(file).hidden;
    tokens = file.integer("pydflash.vocab_size", 1, INT32_MAX, 0);
    target_layers = file.integer("pydflash.target_block_count", 1, INT32_MAX, 0);
    if (file.number("dflash.logit_scale", 0) != 0)
        selector_options.output_multiplier = file.positive("dflash.logit_scale");
    if (file.number("dflash.final_logit_softcapping", 0) != 0)
        selector_options.soft_cap = file.positive("dflash.final_logit_softcapping");
    selector.target_ids = markov.target_ids = file.optional_tensor("d2t", {kAny});
    own_head = selector.target_ids ? file.tensor("output.weight", {kAny, hidden})
                                   : file.optional_tensor("output.weight", {kAny, hidden});

    kind = "dflash";
    if (const int rank = file.integer("dflash.selector_rank", 0, 1 << 16, 0)) {
        kind = "dflash2";
        selector_options.top_k = file.integer("dflash.selector_top_k", 1, kMaxTopK);
        selector.hidden_projection = file.tensor("selector_hidden.weight", {rank, hidden});
        selector.predecessor_codebook = file.tensor("selector_predecessor.weight", {kAny, rank});
        selector.successor_codebook =
            file.tensor("selector_successor.weight", selector.predecessor_codebook.shape);
    } else if (file.has_tensor("markov_w1.weight")) {
        kind = "dspark";
        read_markov(file);
    }
}

void DraftFile::read_markov(GgufFile& file) {
    markov.w1 = file.tensor("markov_w1.weight", {kAny, kAny});
    const int64_t rank = markov.w1.shape[1];
    markov.w2 = file.tensor("markov_w2.weight", {kAny, rank});
    const std::string type = file.text("pydflash.markov_head_type", "vanilla");
    if (type == "gated") {
        markov.gate_weight = file.tensor("pydflash.markov_gate.weight", {rank, hidden + rank});
        markov.gate_bias = file.tensor("pydflash.markov_gate.bias", {rank});
    } else if (type == "rnn") {
        markov.joint_weight = file.tensor("pydflash.markov_joint.weight", {3 * rank, hidden + 2 * rank});
        markov.joint_bias = file.tensor("pydflash.markov_joint.bias", {3 * rank});
    } else {
        require(type == "vanilla", "pydflash.markov_head_type '", type, "' is not supported");
    }
    if (file.number("dflash.has_confidence_head", file.has_tensor("conf_proj.weight")) == 0) return;
    const bool with_token = file.tensor("conf_proj.weight", {1, kAny}).shape[1] != hidden;
    markov.confidence_weight = file.tensor("conf_proj.weight", {1, hidden + with_token * rank});
    markov.confidence_bias = file.tensor("conf_proj.bias", {1});
}

void DraftFile::read_arctic(GgufFile& file) {
    kind = "arctic";
    const std::string method = file.text("pydflash.arctic.method");
    require(method == "mlp" || method == "lstm", "pydflash.arctic.method '", method, "' is not supported");
    arctic_options = {method == "lstm", file.integer("pydflash.arctic.n_predict", 1, kMaxBlock),
                      file.number("pydflash.arctic.scale_input", 0) != 0};
    for (const std::string& name : file.tensor_names()) {
        arctic[name] = name.find("ln.") == std::string::npos ? file.tensor(name, {kAny, kAny})
                                                             : file.tensor(name, {kAny});
    }
    ArcticSpeculator::check(arctic, arctic_options);
    hidden = arctic.at("proj.0.weight").shape[1];
    tokens = arctic.at("head.0.weight").shape[0];
}

void DraftFile::check_fit(int64_t target_hidden, int64_t target_tokens, int layers) const {
    const auto same = [&](const char* what, int64_t ours, int64_t theirs, int64_t more = 0) {
        require<ModelError>(ours >= theirs && ours <= theirs + more, path, " does not fit the target: its ",
                            what, " is ", ours, ", and the target's is ", theirs);
    };
    same("hidden size", hidden, target_hidden);
    if (tokens) same("vocabulary size", tokens, target_tokens);
    if (target_layers && layers) same("target layer count", target_layers, layers);
    if (!backbone) return;
    for (const Array* table : {&selector.predecessor_codebook, &markov.w1, &backbone->embedding}) {
        if (*table) same("vocabulary size", table->shape[0], target_tokens, kMaxPadding);
    }
    if (own_head && !selector.target_ids)
        same("vocabulary size", own_head.shape[0], target_tokens, kMaxPadding);
    const int deepest = std::ranges::max(backbone->target_layers);
    require<ModelError>(!layers || deepest <= layers, path,
                        " does not fit the target: it reads the output of layer ", deepest - 1,
                        ", and the target has ", layers, " layers");
}

std::pair<Selector::Weights, Selector::Options> DraftFile::fitted(const Array& target_head,
                                                                  float target_scale) const {
    Selector::Weights weights = selector;
    weights.lm_head = own_head ? own_head : target_head;
    for (Array* table : {&weights.lm_head, &weights.predecessor_codebook, &weights.successor_codebook})
        *table = trimmed(*table, target_head);
    Selector::Options options = selector_options;
    if (!own_head) options.output_multiplier *= target_scale;
    return {weights, options};
}

std::unique_ptr<Head> DraftFile::make_head(const Array& target_head, float target_scale, bool screen,
                                           const Placement& placement) const {
    if (!backbone) {
        require(!screen, "an Arctic drafter has no screen");
        return std::make_unique<ArcticSpeculator>(arctic, arctic_options, placement);
    }
    auto [shared, options] = fitted(target_head, target_scale);
    options.screen = screen;
    if (kind == "dflash2") return std::make_unique<Selector>(shared, options, placement);
    if (kind == "dspark") {
        require(own_head || target_scale == 1,
                "a DSpark drafter cannot share an lm_head that has a scale tensor");
        MarkovChain::Weights weights = markov;
        weights.w1 = trimmed(markov.w1, target_head);
        weights.lm_head = shared.lm_head;
        return std::make_unique<MarkovChain>(weights, MarkovChain::Options{options, {}, screen}, placement);
    }
    return std::make_unique<PlainHead>(
        shared.lm_head, Vocabulary::Options{options, target_head.shape[0], selector.target_ids, {}, screen},
        placement);
}

std::unique_ptr<Selector> load_selector(const std::string& target, const std::string& draft,
                                        Selector::Options options, const Placement& placement) {
    DraftFile file(draft);
    require<ModelError>(file.kind == "dflash2", draft, " is a ", file.kind,
                        " drafter, which has no selector");
    const MappedHead head = blaming(target, [&] { return map_lm_head(target); });
    file.check_fit(head.weights.shape[1], head.weights.shape[0], 0);
    auto [weights, own] = file.fitted(head.weights, head.scale);
    static_cast<LogitScale&>(options) = own;
    if (!options.top_k) options.top_k = own.top_k;
    if (const auto& shard = placement.shard;
        shard && shard->start >= 0 && shard->start <= weights.lm_head.shape[0]) {
        weights.lm_head = weights.lm_head.slice(0, shard->start, weights.lm_head.shape[0] - shard->start);
    }
    return std::make_unique<Selector>(weights, options, placement);
}

std::unique_ptr<ArcticSpeculator> load_arctic(const std::string& path,
                                              const ArcticSpeculator::Options& options,
                                              const Placement& placement) {
    DraftFile file(path);
    require<ModelError>(file.kind == "arctic", path, " is a ", file.kind,
                        " drafter, not an Arctic speculator");
    file.arctic_options.head_type = options.head_type;
    file.arctic_options.always_quantized = options.always_quantized;
    return std::make_unique<ArcticSpeculator>(file.arctic, file.arctic_options, placement);
}

void check_draft(const std::string& path) {
    const DraftFile file(path);
}

}  // namespace pydflash
