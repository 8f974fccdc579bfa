#include "target/fused_verifier.h"

#include <llama.h>

#include <numeric>
#include <utility>

#include "core/checks.h"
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
    // Going layer by layer keeps the tracer's recursion shallow.
    for (int layer = 0; layer <= model.layers(); layer++) tracer.value(source.feature(layer));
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
    pass_.emplace(model.executor(), std::move(graph), rows);
}

std::vector<int> FusedVerifier::plan(std::vector<LaneDraft>& drafts) {
    std::vector<int> passes;
    int rows = 0;
    for (LaneDraft& draft : drafts) {
        const int size = draft.width = draft.tree.size();
        if (passes.empty() || rows + size > context_.max_rows) passes.push_back(rows = 0);
        rows += size, passes.back()++;
    }
    return passes;
}

void FusedVerifier::add_lane(int index, int length, std::vector<int32_t> tokens,
                             std::vector<int32_t> depths) {
    Pass::Lane& lane =
        lanes_.emplace_back(index, length, memory_.state_of(index), std::move(tokens), std::move(depths));
    for (size_t cache = 0; cache < memory_.tables.size(); cache++) {
        lane.cells[cache] = memory_.tables[cache].reserve(index, lane.tokens.size());
        lane.oldest[cache] = memory_.tables[cache].oldest(index);
    }
}

void FusedVerifier::verify(std::span<const LaneDraft> drafts, int best) {
    lanes_.clear(), rows_.clear();
    int row = 0;
    for (const LaneDraft& draft : drafts) {
        std::vector<int32_t> tokens, depths;
        std::vector<int>& rows = rows_.emplace_back(draft.tree.size());
        for (int node : depth_first(draft.tree)) {
            tokens.push_back(draft.tree.tokens[node]), depths.push_back(draft.tree.depths[node]);
            rows[node] = row++;
        }
        add_lane(draft.lane, draft.length, std::move(tokens), std::move(depths));
    }
    pass_->run(lanes_, /*prefill=*/false);
    best_ = executor_.best(static_cast<float*>(logits_.get()), row, model_.vocab_size(),
                           std::min(best, model_.vocab_size()));
    best_count_ = best_.size() / row;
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

void FusedVerifier::commit(std::span<const LaneDraft>, const std::vector<std::vector<int>>& paths) {
    std::vector<std::vector<int>> rows = paths;
    for (size_t i = 0; i < paths.size(); i++) {
        for (int& node : rows[i]) node = rows_[i][node] - rows_[i][0];
    }
    commit_rows(rows);
}

void FusedVerifier::commit_rows(const std::vector<std::vector<int>>& paths) {
    pass_->replay(lanes_, paths);
    for (size_t i = 0; i < lanes_.size(); i++) {
        const Pass::Lane& lane = lanes_[i];
        for (size_t cache = 0; cache < memory_.tables.size(); cache++)
            memory_.tables[cache].commit(lane.lane, lane.length, lane.cells[cache], paths[i]);
        memory_.set_length(lane.lane, lane.length + paths[i].size());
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
        lanes_.clear();
        add_lane(lane, length + first, {piece.begin(), piece.end()}, chain);
        pass_->run(lanes_, /*prefill=*/true);
        commit_rows({chain});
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
