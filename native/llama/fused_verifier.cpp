#include "llama/fused_verifier.h"

#include <numeric>
#include <utility>

#include "core/checks.h"
#include "core/test_hooks.h"
#include "llama/importer.h"
#include "llama/op_parameters.h"

namespace pydflash {
namespace {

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

FusedVerifier::FusedVerifier(const TargetModel& model, LlamaContext& context, const TargetOptions& options)
    : model_(model),
      context_(context),
      executor_(*model.executor()),
      memory_(context, executor_),
      prompt_rows_(std::min({options.n_batch, executor_.prompt_rows(), context.n_ctx})) {
    prompt_rows_ = std::min<int64_t>(prompt_rows_, int64_t{memory_.room()} * options.n_parallel);
    const int rows = std::max({context.max_rows, prompt_rows_, context.bidirectional_rows});
    const std::vector<int>& layers = context.wanted_features().layers;
    const int hidden = model.hidden_size(), feature_width = layers.size() * hidden,
              vocab = model.vocab_size();
    const auto floats = [&](size_t count, size_t width) {
        scratch_bytes_ += sizeof(float) * count * width;
        return executor_.allocate(model.dry_run() ? 0 : sizeof(float) * count * width);
    };

    const TokenGraph source(context);
    context.keep_only_cache();
    RowGraph graph(executor_, context.n_ctx);
    graph.max_rows = rows;
    graph.host_threads = model.n_threads();
    Importer importer(model, source, memory_, graph);
    if (!options.mmproj.empty()) {
        require<Unsupported>(source.input_embeddings(), "it takes an image's rows in a way of its own");
        importer.image_rows = image_rows_.emplace(model, rows).table();
        scratch_bytes_ += image_rows_->bytes();
    }
    if (model.is_mtp()) {
        mtp_inputs_ = floats(rows, hidden);
        importer.mtp_state = graph.input(static_cast<float*>(mtp_inputs_.get()), hidden);
    }
    // Going layer by layer keeps the importer's recursion shallow.
    for (int layer = 0; layer <= model.layers() && !model.is_mtp(); layer++)
        importer.value(source.feature(layer));
    const Value logits = importer.value(source.logits());
    require<Unsupported>(logits.size() == vocab, "its head has ", logits.size(), " rows for ", vocab,
                         " tokens");
    require<Unsupported>(graph.recurrent() == model.recurrent(), "its recurrent layers are of another kind");
    require_known_parameters(source.graph(), importer.left_to_ggml);
    memory_.find_tensors(graph);

    logits_ = floats(context.max_rows, vocab);
    features_ = floats(rows, feature_width);
    graph.output(logits, static_cast<float*>(logits_.get()), vocab, /*needed_by_prefill=*/false);
    for (size_t i = 0; i < layers.size(); i++) {
        graph.output(importer.value(source.feature(layers[i])),
                     static_cast<float*>(features_.get()) + i * hidden, feature_width,
                     !context.wanted_features().newest_only);
    }
    offload_bytes_ =
        plan_offload(graph, size_t{1 << 20} * std::max(0, options.moe_cache_mib), model.dry_run());
    scratch_bytes_ += memory_.table_bytes() + graph.constant_bytes;
    const bool checkpoints = options.ctx_checkpoints && (model.recurrent() || memory_.slides());
    if (checkpoints || options.cache_ram) scratch_bytes_ += memory_.staging_bytes();
    if (model.dry_run()) {
        scratch_bytes_ += scratch_bytes_of(std::move(graph), context.max_rows, rows);
        return;
    }
    pass_.emplace(model.executor(), schedule(std::move(graph), context.max_rows, rows));
    scratch_bytes_ += pass_->scheduled().scratch_bytes;
    if (checkpoints || options.cache_ram) memory_.expect_snapshots(options.cache_ram ? context.n_ctx : 0);
}

bool FusedVerifier::like_a_gpu() const {
    return test_hooks().tiles < 0 ? !executor_.on_host() : test_hooks().tiles;
}

std::vector<int> FusedVerifier::plan(std::vector<SlotDraft>& drafts) {
    std::vector<int> passes;
    int rows = 0;
    for (SlotDraft& draft : drafts) {
        const int size = draft.width = draft.run_up.size() + draft.tree.size() - draft.known;
        if (passes.empty() || rows + size > context_.max_rows) passes.push_back(rows = 0);
        rows += size, passes.back()++;
    }
    return passes;
}

// Adds a row to the last sequence. `node` is -1 for a token of the prompt.
void FusedVerifier::add_row(int32_t token, int depth, int node) {
    Pass::Sequence& sequence = sequences_.back();
    sequence.tokens.push_back(token);
    sequence.depths.push_back(depth);
    row_count_++;
    if (!model_.is_mtp()) return;
    const int position = sequence.length + sequence.ancestors.size() + depth;
    inputs_.push_back(context_.wanted_features().mtp_input(sequence.slot, position, node));
}

// `nodes` are a subtree in depth-first order. The run-up takes the first reserved cells, and node i has
// the i-th after those, whichever pass runs it.
void FusedVerifier::add_subtree(const SlotDraft& draft, std::span<const int> nodes) {
    const Tree& tree = draft.tree;
    const int run_up = draft.run_up.size(), top = tree.depths[nodes[0]];
    Pass::Sequence& sequence =
        sequences_.emplace_back(Pass::Sequence{draft.slot, draft.length - run_up, draft.slot});
    sequence.ancestors.resize(top);
    for (int i = 0; i < run_up; i++) add_row(draft.run_up[i], i, -1);
    for (int node : nodes) {
        rows_.back().nodes[node] = row_count_;
        add_row(tree.tokens[node], run_up + tree.depths[node] - top, node);
    }
    for (size_t cache = 0; cache < memory_.tables.size(); cache++) {
        const std::vector<int32_t> cells = memory_.tables[cache].reserve(draft.slot, run_up + tree.size());
        sequence.cells[cache].assign(cells.begin(), cells.begin() + run_up);
        for (int node : nodes) sequence.cells[cache].push_back(cells[run_up + node]);
        for (int node = tree.parents[nodes[0]]; node >= 0; node = tree.parents[node])
            sequence.ancestors[tree.depths[node]][cache] = cells[node];
        sequence.oldest[cache] = memory_.tables[cache].oldest(draft.slot);
    }
    if (image_rows_) image_rows_->add(sequence, context_.images[draft.slot], {});
}

// No row of a chunk is ever rejected, so its cells are committed at once.
void FusedVerifier::add_chunk(const PromptChunk& chunk) {
    Pass::Sequence& sequence = sequences_.emplace_back(Pass::Sequence{chunk.slot, chunk.length, chunk.slot});
    sequence.prompt = true;
    for (int i = 0; i < std::ssize(chunk.tokens); i++) add_row(chunk.tokens[i], i, -1);
    if (image_rows_) image_rows_->add(sequence, context_.images[chunk.slot], chunk.embeddings);
    for (size_t cache = 0; cache < memory_.tables.size(); cache++) {
        CellTable& table = memory_.tables[cache];
        sequence.cells[cache] = table.append(chunk.slot, chunk.tokens.size());
        sequence.oldest[cache] = table.oldest(chunk.slot);
    }
}

// States that follow each other on the device take one copy, and so do neighbouring rows from the host.
void FusedVerifier::copy_mtp_inputs() {
    const size_t width = model_.hidden_size();
    for (size_t row = 0; row < inputs_.size();) {
        const Features::MtpInput first = inputs_[row];
        float* to = static_cast<float*>(mtp_inputs_.get()) + row * width;
        if (first.on_device) {
            std::vector<RowCopy> copies;
            for (int i = 0; row < inputs_.size() && inputs_[row].state == first.state + i * width; i++, row++)
                copies.push_back({i, i});
            executor_.copy_rows(to, first.state, width, copies);
        } else {
            std::vector<float> states;
            for (; row < inputs_.size() && !inputs_[row].on_device; row++)
                states.insert(states.end(), inputs_[row].state, inputs_[row].state + width);
            executor_.upload(to, states.data(), states.size() * sizeof(float));
        }
    }
}

void FusedVerifier::lay_out(std::span<const SlotDraft> drafts, std::span<const PromptChunk> chunks) {
    sequences_.clear();
    rows_.clear();
    inputs_.clear();
    row_count_ = 0;
    if (image_rows_) image_rows_->begin_pass();
    for (const SlotDraft& draft : drafts) {
        rows_.push_back(
            {row_count_, static_cast<int>(draft.run_up.size()), std::vector<int>(draft.tree.size())});
        if (!draft.known) add_subtree(draft, depth_first(draft.tree));
        for (int node = draft.known; draft.known && node < draft.tree.size(); node++)
            add_subtree(draft, {&node, 1});
    }
    draft_rows_ = row_count_;
    for (const PromptChunk& chunk : chunks) add_chunk(chunk);
    copy_mtp_inputs();
}

void FusedVerifier::verify(std::span<const SlotDraft> drafts, int best, std::span<const PromptChunk> chunks) {
    lay_out(drafts, chunks);
    pass_->run(sequences_);
    best_ = executor_.best(static_cast<float*>(logits_.get()), draft_rows_, model_.vocab_size(),
                           std::min(best, model_.vocab_size()));
    best_count_ = best_.size() / draft_rows_;
}

Logits FusedVerifier::logits(int draft, int node) {
    const size_t row = rows_[draft].nodes[node], vocab = model_.vocab_size();
    const float* values = static_cast<float*>(logits_.get()) + row * vocab;
    return {best_.subspan(row * best_count_, best_count_),
            [this, values, vocab, fetched = static_cast<const float*>(nullptr)]() mutable {
                return fetched ? fetched : fetched = executor_.fetch(values, vocab);
            }};
}

FeatureRows FusedVerifier::features(int draft, std::span<const int> nodes) {
    FeatureRows result{static_cast<float*>(features_.get()), executor_.on_host()};
    const DraftRows& own = rows_[draft];
    for (int i = 0; i < own.run_up; i++) result.rows.push_back(own.first + i);
    for (int node : nodes) result.rows.push_back(own.nodes[node]);
    return result;
}

void FusedVerifier::commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths) {
    std::vector<std::vector<int>> replayed;
    for (size_t i = 0; i < drafts.size(); i++) {
        const int run_up = drafts[i].run_up.size();
        std::vector<int> cells(run_up);
        std::iota(cells.begin(), cells.end(), 0);
        if (model_.recurrent()) {
            std::vector<int>& rows = replayed.emplace_back(cells);
            for (int node : paths[i]) rows.push_back(rows_[i].nodes[node] - rows_[i].first);
        }
        for (int node : paths[i]) cells.push_back(run_up + node);
        for (CellTable& table : memory_.tables) table.commit(drafts[i].slot, cells);
    }
    if (model_.recurrent()) pass_->replay(std::span(sequences_).first(drafts.size()), replayed);
}

void FusedVerifier::prefill(std::span<const PromptChunk> chunks, const Observe& observe) {
    lay_out({}, chunks);
    pass_->run(sequences_);
    observe_chunks(chunks, observe);
}

void FusedVerifier::begin_prefill(std::span<const PromptChunk> chunks) {
    lay_out({}, chunks);
    pass_->begin(sequences_);
}

void FusedVerifier::observe_chunks(std::span<const PromptChunk> chunks, const Observe& observe) {
    const Features& wanted = context_.wanted_features();
    if (wanted.layers.empty() || wanted.newest_only) return;
    for (int first = draft_rows_; const PromptChunk& chunk : chunks) {
        std::vector<int> rows(chunk.tokens.size());
        std::iota(rows.begin(), rows.end(), first);
        first += rows.size();
        observe(chunk.slot, {static_cast<float*>(features_.get()), executor_.on_host(), std::move(rows)});
    }
}

}  // namespace pydflash
