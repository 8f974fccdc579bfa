#include "llama/fused_verifier.h"

#include <numeric>
#include <utility>

#include "core/checks.h"
#include "core/test_hooks.h"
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

// A SlotState's data is a SlotState of each stage.
const std::vector<SlotState>& states_of_stages(const SlotState& state) {
    return *static_cast<const std::vector<SlotState>*>(state.data.get());
}

SlotState joined(std::vector<SlotState> of_stages) {
    SlotState state = of_stages[0];
    for (const SlotState& later : std::span(of_stages).subspan(1)) state.bytes += later.bytes;
    state.data = std::make_shared<const std::vector<SlotState>>(std::move(of_stages));
    return state;
}

}  // namespace

FusedVerifier::FusedVerifier(const TargetModel& model, LlamaContext& context, const TargetOptions& options)
    : model_(model),
      context_(context),
      executor_(*model.executor()),
      prompt_rows_(std::min({options.n_batch, executor_.prompt_rows(), context.n_ctx})) {
    for (const LayerRange& layers : model.layer_ranges()) stages_.emplace_back(context, layers);
    prompt_rows_ = std::min<int64_t>(prompt_rows_, int64_t{memory().room()} * options.n_parallel);
    const int rows = std::max({context.max_rows, prompt_rows_, context.bidirectional_rows});

    const TokenGraph source(context);
    context.keep_only_cache();
    std::set<const ggml_tensor*> left_to_ggml;
    for (const Stage* before = nullptr; Stage& stage : stages_) {
        stage.compile(context, source, options, rows, std::exchange(before, &stage));
        left_to_ggml.merge(stage.left_to_ggml);
    }
    require<Unsupported>(std::ranges::any_of(stages_, &Stage::recurrent) == model.recurrent(),
                         "its recurrent layers are of another kind");
    require_known_parameters(source.graph(), left_to_ggml);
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
// the i-th after those, whichever pass runs it. `chunk` is the slot's own in this pass, if it has one. Its
// keys are yet to be written, so they count as ancestors and not as committed text.
void FusedVerifier::add_subtree(const SlotDraft& draft, std::span<const int> nodes,
                                const Pass::Sequence* chunk) {
    const Tree& tree = draft.tree;
    const int run_up = draft.run_up.size(), top = tree.depths[nodes[0]];
    const int unwritten = chunk ? draft.length - chunk->length : 0;
    Pass::Sequence& sequence =
        sequences_.emplace_back(Pass::Sequence{draft.slot, draft.length - run_up - unwritten, draft.slot});
    sequence.ancestors.resize(unwritten + top);
    for (int i = 0; i < run_up; i++) add_row(draft.run_up[i], i, -1);
    for (int node : nodes) {
        rows_.back().nodes[node] = row_count_;
        add_row(tree.tokens[node], run_up + tree.depths[node] - top, node);
    }
    for (size_t cache = 0; cache < memory().tables.size(); cache++) {
        std::vector<int32_t> cells;
        for (Stage& stage : stages_)
            cells = stage.memory.tables[cache].reserve(draft.slot, run_up + tree.size());
        sequence.cells[cache].assign(cells.begin(), cells.begin() + run_up);
        for (int node : nodes) sequence.cells[cache].push_back(cells[run_up + node]);
        for (int i = 0; i < unwritten; i++) sequence.ancestors[i][cache] = chunk->cells[cache][i];
        for (int node = tree.parents[nodes[0]]; node >= 0; node = tree.parents[node])
            sequence.ancestors[unwritten + tree.depths[node]][cache] = cells[node];
        sequence.oldest[cache] = memory().tables[cache].oldest(draft.slot);
    }
    add_images({});
}

// To the last sequence.
void FusedVerifier::add_images(std::span<const float* const> embeddings) {
    Pass::Sequence& sequence = sequences_.back();
    for (Stage& stage : stages_) {
        if (stage.image_rows) stage.image_rows->add(sequence, context_.images[sequence.slot], embeddings);
    }
}

// No row of a chunk is ever rejected, so its cells are committed at once.
Pass::Sequence FusedVerifier::place_chunk(const PromptChunk& chunk) {
    Pass::Sequence sequence{.slot = chunk.slot, .length = chunk.length, .state = chunk.slot, .prompt = true};
    for (size_t cache = 0; cache < memory().tables.size(); cache++) {
        for (Stage& stage : stages_)
            sequence.cells[cache] = stage.memory.tables[cache].append(chunk.slot, chunk.tokens.size());
        sequence.oldest[cache] = memory().tables[cache].oldest(chunk.slot);
    }
    return sequence;
}

void FusedVerifier::add_chunk(const PromptChunk& chunk, Pass::Sequence placed) {
    sequences_.push_back(std::move(placed));
    for (int i = 0; i < std::ssize(chunk.tokens); i++) add_row(chunk.tokens[i], i, -1);
    add_images(chunk.embeddings);
}

// States that follow each other on the device take one copy, and so do neighbouring rows from the host.
void FusedVerifier::copy_mtp_inputs() {
    const size_t width = model_.hidden_size();
    for (size_t row = 0; row < inputs_.size();) {
        const Features::MtpInput first = inputs_[row];
        float* to = stages_.back().mtp_inputs + row * width;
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
    for (Stage& stage : stages_) {
        if (stage.image_rows) stage.image_rows->begin_pass();
    }
    std::vector<Pass::Sequence> placed;
    for (const PromptChunk& chunk : chunks) placed.push_back(place_chunk(chunk));
    for (const SlotDraft& draft : drafts) {
        const auto own = std::ranges::find(placed, draft.slot, &Pass::Sequence::slot);
        rows_.push_back(
            {row_count_, static_cast<int>(draft.run_up.size()), std::vector<int>(draft.tree.size())});
        if (!draft.known) add_subtree(draft, depth_first(draft.tree), own == placed.end() ? nullptr : &*own);
        for (int node = draft.known; draft.known && node < draft.tree.size(); node++)
            add_subtree(draft, {&node, 1}, nullptr);
    }
    draft_rows_ = row_count_;
    for (size_t i = 0; i < chunks.size(); i++) add_chunk(chunks[i], std::move(placed[i]));
    copy_mtp_inputs();
}

void FusedVerifier::run_stages() {
    for (size_t i = 0; i < stages_.size(); i++) {
        if (i > 0) stages_[i - 1].hand_over(stages_[i], row_count_);
        stages_[i].pass->run(sequences_);
    }
}

void FusedVerifier::verify(std::span<const SlotDraft> drafts, int best, std::span<const PromptChunk> chunks) {
    lay_out(drafts, chunks);
    run_stages();
    best_ = executor_.best(stages_.back().logits, draft_rows_, model_.vocab_size(),
                           std::min(best, model_.vocab_size()));
    best_count_ = best_.size() / draft_rows_;
}

Logits FusedVerifier::logits(int draft, int node) {
    const size_t row = rows_[draft].nodes[node], vocab = model_.vocab_size();
    const float* values = stages_.back().logits + row * vocab;
    return {best_.subspan(row * best_count_, best_count_),
            [this, values, vocab, fetched = static_cast<const float*>(nullptr)]() mutable {
                return fetched ? fetched : fetched = executor_.fetch(values, vocab);
            }};
}

FeatureRows FusedVerifier::features(int draft, std::span<const int> nodes) {
    FeatureRows result{stages_.back().features, executor_.on_host()};
    const DraftRows& own = rows_[draft];
    for (int i = 0; i < own.run_up; i++) result.rows.push_back(own.first + i);
    for (int node : nodes) result.rows.push_back(own.nodes[node]);
    return result;
}

void FusedVerifier::commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths) {
    std::vector<std::vector<int>> replayed;
    std::vector<CellTable::Path> kept;
    for (size_t i = 0; i < drafts.size(); i++) {
        const int run_up = drafts[i].run_up.size();
        std::vector<int> cells(run_up);
        std::iota(cells.begin(), cells.end(), 0);
        if (model_.recurrent()) {
            std::vector<int>& rows = replayed.emplace_back(cells);
            for (int node : paths[i]) rows.push_back(rows_[i].nodes[node] - rows_[i].first);
        }
        for (int node : paths[i]) cells.push_back(run_up + node);
        kept.push_back({drafts[i].slot, std::move(cells)});
    }
    for (Stage& stage : stages_) {
        for (CellTable& table : stage.memory.tables) table.commit(kept);
        stage.pass->replay(std::span(sequences_).first(drafts.size()), replayed);
    }
}

void FusedVerifier::prefill(std::span<const PromptChunk> chunks, const Observe& observe) {
    lay_out({}, chunks);
    run_stages();
    observe_chunks(chunks, observe);
}

void FusedVerifier::begin_prefill(std::span<const PromptChunk> chunks) {
    lay_out({}, chunks);
    if (stages_.size() == 1) stages_[0].pass->begin(sequences_);
}

// Only GPUs have several stages, and those do not pause.
bool FusedVerifier::resume_prefill(const std::function<bool()>& pause) {
    if (stages_.size() == 1) return stages_[0].pass->resume(pause);
    run_stages();
    return true;
}

void FusedVerifier::observe_chunks(std::span<const PromptChunk> chunks, const Observe& observe) {
    const Features& wanted = context_.wanted_features();
    if (wanted.layers.empty() || wanted.newest_only) return;
    for (int first = draft_rows_; const PromptChunk& chunk : chunks) {
        std::vector<int> rows(chunk.tokens.size());
        std::iota(rows.begin(), rows.end(), first);
        first += rows.size();
        observe(chunk.slot, {stages_.back().features, executor_.on_host(), std::move(rows)});
    }
}

void FusedVerifier::rewind(int slot, int kept) {
    for (Stage& stage : stages_) stage.memory.rewind(slot, kept);
}

size_t FusedVerifier::state_bytes(int slot) {
    size_t total = 0;
    for (const Stage& stage : stages_) total += stage.memory.state_bytes(slot);
    return total;
}

SlotState FusedVerifier::save(int slot, int length, SlotState::Extent extent) {
    std::vector<SlotState> states;
    for (Stage& stage : stages_) states.push_back(stage.memory.save(slot, length, extent));
    return joined(std::move(states));
}

void FusedVerifier::restore(int slot, const SlotState& state, const RestoredPart& part) {
    for (size_t i = 0; i < stages_.size(); i++)
        stages_[i].memory.restore(slot, states_of_stages(state)[i], part);
}

void FusedVerifier::store(const SlotState& state, StoredState& stored) {
    for (size_t i = 0; i < stages_.size(); i++)
        stored.add(stages_[i].memory.to_blob(states_of_stages(state)[i]));
}

void FusedVerifier::load(StateReader& reader, SlotState& state) {
    std::vector<SlotState> states;
    for (Stage& stage : stages_) stage.memory.from_blob(reader, states.emplace_back(state));
    state = joined(std::move(states));
}

void FusedVerifier::clone(int slot, int source, int) {
    for (Stage& stage : stages_) stage.memory.clone(slot, source);
}

}  // namespace pydflash
