#include "target/fused_verifier.h"

#include <llama.h>

#include <numeric>
#include <utility>

#include "core/checks.h"
#include "core/test_hooks.h"
#include "target/trace.h"

namespace pydflash {
namespace {

// On a GPU, ggml's kernels for wide batches prefill any piece of a prompt that is longer than this.
constexpr int kMaxOwnPrefill = 256;

// Rows in a pass of our own prefill. A recurrent layer keeps the inputs of each.
constexpr int kPrefillRows = 128, kRecurrentPrefillRows = 64;

// The nodes in depth-first order, with each node's children in their own order.
std::vector<int> depth_first(const Tree& tree) {
    std::vector<int> sizes(tree.size(), 1), next(tree.size(), 1), order(tree.size());
    for (int node = tree.size() - 1; node > 0; node--) sizes[tree.parents[node]] += sizes[node];
    for (int node = 1; node < tree.size(); node++) {
        const int place = std::exchange(next[tree.parents[node]], next[tree.parents[node]] + sizes[node]);
        order[place] = node, next[node] = place + 1;
    }
    return order;
}

}  // namespace

FusedVerifier::FusedVerifier(const TargetModel& model, LlamaContext& context, int lanes)
    : model_(model),
      context_(context),
      executor_(*model.executor()),
      memory_(context.memory(), executor_, lanes, model.trial() ? 1 : context.n_ctx) {
    int rows = std::max(context.max_rows, model.recurrent() ? kRecurrentPrefillRows : kPrefillRows);
    if (model.window()) rows = std::min<int>(rows, llama_n_ubatch(context.get()));
    const std::vector<int>& layers = context.wanted_features().layers;
    const int hidden = model.hidden_size(), feature_width = layers.size() * hidden,
              vocab = model.vocab_size();

    const TokenGraph source(context.get());
    RowGraph graph(executor_, context.n_ctx);
    Tracer tracer(model, source, memory_, graph);
    if (model.is_mtp()) {
        mtp_inputs_ = executor_.allocate(sizeof(float) * rows * hidden);
        tracer.mtp_state = graph.input(static_cast<float*>(mtp_inputs_.get()), hidden);
    }
    // Going layer by layer keeps the tracer's recursion shallow.
    for (int layer = 0; layer <= model.layers() && !model.is_mtp(); layer++)
        tracer.value(source.feature(layer));
    const Value logits = tracer.value(source.logits());
    require<Unsupported>(logits.size() == vocab, "its head has ", logits.size(), " rows for ", vocab,
                         " tokens");
    require<Unsupported>(graph.recurrent() == model.recurrent(), "its recurrent layers are of another kind");
    if (model.trial()) return;

    logits_ = executor_.allocate(sizeof(float) * context.max_rows * vocab);
    features_ = executor_.allocate(sizeof(float) * rows * feature_width);
    graph.output(logits, static_cast<float*>(logits_.get()), vocab, /*needed_by_prefill=*/false);
    for (size_t i = 0; i < layers.size(); i++) {
        graph.output(tracer.value(source.feature(layers[i])),
                     static_cast<float*>(features_.get()) + i * hidden, feature_width,
                     !context.wanted_features().newest_only);
    }
    pass_.emplace(model.executor(), std::move(graph), context.max_rows, rows);
}

Pricing FusedVerifier::pricing() const {
    const bool tiles = test_hooks().tiles < 0 ? !executor_.on_host() : test_hooks().tiles;
    return tiles ? Pricing::kByTile : Pricing::kByRow;
}

std::vector<int> FusedVerifier::plan(std::vector<LaneDraft>& drafts) {
    std::vector<int> passes;
    int rows = 0;
    for (LaneDraft& draft : drafts) {
        const int size = draft.width = draft.tree.size() - draft.known;
        if (passes.empty() || rows + size > context_.max_rows) passes.push_back(rows = 0);
        rows += size, passes.back()++;
    }
    return passes;
}

// `nodes` are a subtree in depth-first order. Node i has the lane's free cell i, whichever pass runs it.
void FusedVerifier::add_lane(const LaneDraft& draft, std::span<const int> nodes, bool prefill) {
    const Tree& tree = draft.tree;
    Pass::Lane& lane = lanes_.emplace_back(draft.lane, draft.length, memory_.state_of(draft.lane));
    lane.prompt = prefill;
    lane.ancestors.resize(tree.depths[nodes[0]]);
    for (int node : nodes) {
        lane.tokens.push_back(tree.tokens[node]);
        lane.depths.push_back(tree.depths[node] - tree.depths[nodes[0]]);
        rows_.back()[node] = row_count_++;
        if (!model_.is_mtp()) continue;
        const float* state = context_.wanted_features().mtp_input(
            draft.lane, draft.length + tree.depths[node], prefill ? -1 : node);
        staged_inputs_.insert(staged_inputs_.end(), state, state + model_.hidden_size());
    }
    for (size_t cache = 0; cache < memory_.tables.size(); cache++) {
        const std::vector<int32_t> cells = memory_.tables[cache].reserve(draft.lane, tree.size());
        for (int node : nodes) lane.cells[cache].push_back(cells[node]);
        for (int node = tree.parents[nodes[0]]; node >= 0; node = tree.parents[node])
            lane.ancestors[tree.depths[node]][cache] = cells[node];
        lane.oldest[cache] = memory_.tables[cache].oldest(draft.lane);
    }
}

void FusedVerifier::run(std::span<const LaneDraft> drafts, bool prefill) {
    lanes_.clear(), rows_.clear(), staged_inputs_.clear(), row_count_ = 0;
    for (const LaneDraft& draft : drafts) {
        rows_.emplace_back(draft.tree.size());
        if (!draft.known) add_lane(draft, depth_first(draft.tree), prefill);
        for (int node = draft.known; draft.known && node < draft.tree.size(); node++)
            add_lane(draft, {&node, 1}, prefill);
    }
    executor_.upload(mtp_inputs_.get(), staged_inputs_.data(), staged_inputs_.size() * sizeof(float));
    pass_->run(lanes_);
}

void FusedVerifier::verify(std::span<const LaneDraft> drafts, int best) {
    run(drafts, /*prefill=*/false);
    best_ = executor_.best(static_cast<float*>(logits_.get()), row_count_, model_.vocab_size(),
                           std::min(best, model_.vocab_size()));
    best_count_ = best_.size() / row_count_;
}

Logits FusedVerifier::logits(int draft, int node) {
    const size_t row = rows_[draft][node], vocab = model_.vocab_size();
    const float* values = static_cast<float*>(logits_.get()) + row * vocab;
    return {best_.subspan(row * best_count_, best_count_),
            [this, values, vocab, fetched = static_cast<const float*>(nullptr)]() mutable {
                return fetched ? fetched : fetched = executor_.fetch(values, vocab);
            }};
}

FeatureRows FusedVerifier::features(int draft, std::span<const int> nodes) {
    FeatureRows result{static_cast<float*>(features_.get()), executor_.on_host()};
    for (int node : nodes) result.rows.push_back(rows_[draft][node]);
    return result;
}

void FusedVerifier::commit(std::span<const LaneDraft> drafts, const std::vector<std::vector<int>>& paths) {
    if (model_.recurrent() && !lanes_[0].prompt) {
        std::vector<std::vector<int>> rows = paths;
        for (size_t i = 0; i < paths.size(); i++) {
            for (int& node : rows[i]) node = rows_[i][node] - rows_[i][0];
        }
        pass_->replay(lanes_, rows);
    }
    for (size_t i = 0; i < drafts.size(); i++) {
        const LaneDraft& draft = drafts[i];
        for (CellTable& table : memory_.tables)
            table.commit(draft.lane, draft.length, table.reserve(draft.lane, draft.tree.size()), paths[i]);
        memory_.set_length(draft.lane, draft.length + paths[i].size());
    }
}

void FusedVerifier::prefill(int lane, int length, std::span<const int32_t> tokens, const Observe& observe) {
    // How many micro-batches a piece has depends on the other lanes, so that must not decide who reads it.
    if (!executor_.on_host() &&
        std::min<size_t>(tokens.size(), llama_n_ubatch(context_.get())) > kMaxOwnPrefill) {
        before_cache_use(lane, false);
        context_.prefill(lane, length, tokens,
                         [&](const FeatureRows& rows) { observe(rows), executor_.wait(); });
        return after_cache_use(lane, false);
    }
    const Features& wanted = context_.wanted_features();
    for (size_t first = 0; first < tokens.size(); first += pass_->max_rows()) {
        const auto piece = tokens.subspan(first, std::min<size_t>(pass_->max_rows(), tokens.size() - first));
        std::vector<int> chain(piece.size());
        std::iota(chain.begin(), chain.end(), 0);
        LaneDraft draft{lane, static_cast<int>(length + first), Tree(piece[0])};
        for (int32_t token : piece.subspan(1)) draft.tree.add(draft.tree.size() - 1, token);
        run({&draft, 1}, /*prefill=*/true);
        commit({&draft, 1}, {chain});
        if (!wanted.layers.empty() && !wanted.newest_only)
            observe({static_cast<float*>(features_.get()), executor_.on_host(), chain});
    }
    executor_.wait();  // so that the time counts as the prompt's
}

void FusedVerifier::after_cache_use(int lane, bool emptied) {
    for (CellTable& table : memory_.tables) {
        if (emptied) table.restart(lane);
        table.invalidate(lane);
    }
}

}  // namespace pydflash
