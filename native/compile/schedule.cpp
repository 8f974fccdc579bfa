// Every node gets the earliest level that its inputs allow. Even levels hold fused kernels, which share a
// launch. Odd levels hold matmuls, attention and recurrences.
#include "compile/schedule.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "core/dump.h"
#include "graph/print.h"

namespace pydflash {
namespace {

constexpr int kForever = INT32_MAX;

// Fewer rows fill a GPU only if their attention is split into partitions, as a round's is.
constexpr int kShortPromptRows = 64;

// Hands out ranges of one allocation, and reuses those whose last reader has run.
class Scratch {
public:
    size_t take(size_t bytes, int first_level, int last_level) {
        bytes = GGML_PAD(bytes, 256);
        std::erase_if(taken_, [&](const auto& range) { return range.second.last_level < first_level; });
        size_t offset = 0;
        for (const auto& [start, range] : taken_) {
            if (start >= offset + bytes) break;
            offset = start + range.bytes;
        }
        taken_[offset] = {bytes, last_level};
        size = std::max(size, offset + bytes);
        return offset;
    }

    size_t size = 0;

private:
    struct Range {
        size_t bytes;
        int last_level;
    };

    std::map<size_t, Range> taken_;
};

// The tile that a step needs one thread block to hold, or 0 if any multiple of kChunk will do.
int tile_for(const Step& step) {
    if (step.op == Op::kStoreActivations)
        return step.activations.vectors > 1 && step.width % kChunk ? step.width : 0;
    if (!step.is(OpTraits::kVector)) return 0;
    return step.width >= 8 && step.width <= kChunk && std::has_single_bit<unsigned>(step.width) ? 0
                                                                                                : step.width;
}

// Whether a step can run in a fused kernel of `size` values that is cut into such tiles.
bool runs_in(const Step& step, int tile, int size) {
    if (const int own = tile_for(step)) return own == tile;
    if (tile == 0 || tile == size || tile % kChunk == 0) return true;
    if (step.op == Op::kStoreCache)
        return tile % std::max<int>(8, ggml_blck_size(step.store_cache.cells.type)) == 0;
    if (step.op == Op::kStoreActivations) return step.width == tile;
    return !step.is(OpTraits::kVector) || tile % step.width == 0;
}

class Scheduler {
public:
    Scheduler(RowGraph& graph, int round_rows, int max_rows) : graph_(graph), nodes_(graph.nodes) {
        program_.max_rows = max_rows;
        program_.round_rows = round_rows;
        program_.split_rows = graph.executor.queries_per_prompt_task()
                                  ? std::clamp(kShortPromptRows, round_rows, max_rows)
                                  : max_rows;
        program_.masks = graph.masks;
        program_.embeddings = graph.embeddings;
        result_.max_positions = graph.max_positions;
        result_.host_threads = graph.host_threads;
    }

    // Places the nodes and their results, and gives the bytes of scratch that those take.
    size_t plan() {
        for (size_t node = 0; node < nodes_.size(); node++) {
            place(node);
            if (nodes_[node].needed_by_prefill)
                prefill_level_ = std::max(prefill_level_, placed_[node].level);
        }
        for (Group& group : groups_) split_k(group);
        std::ranges::stable_sort(groups_, {}, &Group::level);
        allocate();
        return result_.scratch_bytes;
    }

    Scheduled run() {
        base_ = static_cast<uint8_t*>(result_.memory.emplace_back(graph_.executor.allocate(plan())).get());
        for (const Group& group : groups_) emit(group);
        result_.memory.insert(result_.memory.end(), graph_.constants.begin(), graph_.constants.end());
        return std::move(result_);
    }

private:
    using Node = RowGraph::Node;
    using MatmulNode = RowGraph::MatmulNode;

    // The nodes of one fused kernel, or of one launch of another kind.
    struct Group {
        int level;
        std::vector<int> nodes;
        int tile = 0, split = 1;
    };

    struct Placed {
        int level = 0, group = 0;
        bool continues = false;  // its first input is still in registers
        int last_read = -1;      // the level of the last reader of its result in memory
        int parts = 1;
        size_t offset = 0;
        size_t prompt_offset = 0;  // of what attention or a recurrence writes only for prompts
        size_t scores_offset = 0;  // of an indexer's scratch
        size_t kept_offset = 0;    // of a recurrence's kept inputs
        std::vector<size_t> store_offsets;
    };

    template <class Work>
    Work* as(int node) {
        return std::get_if<Work>(&nodes_[node].work);
    }

    int size(int node) const { return nodes_[node].width * nodes_[node].count; }
    int level(const Value& v) const { return v.node < 0 ? -1 : placed_[v.node].level; }

    int after_inputs(int node, int parity) const {
        int earliest = 0;
        for (const Value& input : nodes_[node].inputs) earliest = std::max(earliest, level(input) + 1);
        return earliest + (earliest + parity) % 2;
    }

    void join(int node, int group) {
        placed_[node].group = group, placed_[node].level = groups_[group].level;
        groups_[group].nodes.push_back(node);
    }

    void start_group(int node, int level, int tile = 0) {
        groups_.push_back({level, {}, tile});
        join(node, groups_.size() - 1);
    }

    void place(int node) {
        placed_.emplace_back();
        if (as<Step>(node)) return place_step(node);
        const int own_level = after_inputs(node, 1);
        for (int group = groups_.size() - 1; group >= 0 && as<MatmulNode>(node); group--) {
            if (groups_[group].level == own_level && shares_launch(node, groups_[group]))
                return join(node, group);
        }
        start_group(node, own_level);
    }

    bool runs_from_host(int node) {
        return as<MatmulNode>(node)->in_host_memory && !as<MatmulNode>(node)->experts;
    }

    int format(int node) {
        if (runs_from_host(node)) return kFloatActivations;
        return graph_.executor.activation_format(as<MatmulNode>(node)->matrix, as<MatmulNode>(node)->experts);
    }

    bool shares_launch(int node, const Group& group) {
        const int other = group.nodes[0];
        const auto same = [](const Value& a, const Value& b) {
            return a.node == b.node && a.size() == b.size();
        };
        return as<MatmulNode>(other) && group.nodes.size() < kMaxSegments &&
               as<MatmulNode>(node)->in_host_memory == as<MatmulNode>(other)->in_host_memory &&
               as<MatmulNode>(node)->fetch == as<MatmulNode>(other)->fetch &&
               std::ranges::equal(nodes_[node].inputs, nodes_[other].inputs, same) &&
               (format(node) == kFloatActivations) == (format(other) == kFloatActivations) &&
               nodes_[node].stores.empty() && nodes_[other].stores.empty();
    }

    // The tile with which these nodes and their stores make one fused kernel, if there is one.
    std::optional<int> common_tile(const std::vector<int>& members) {
        std::vector<const Step*> steps;
        int tile = 0;
        for (int node : members) {
            steps.push_back(as<Step>(node));
            for (const Step& store : nodes_[node].stores) steps.push_back(&store);
        }
        for (const Step* step : steps) tile = std::max(tile, tile_for(*step));
        const auto fits = [&](const Step* step) { return runs_in(*step, tile, size(members[0])); };
        // A load may come first, and a store after each node.
        if (steps.size() + members.size() + 1 > kMaxSteps || !std::ranges::all_of(steps, fits)) return {};
        return tile;
    }

    void place_step(int node) {
        std::vector<Value>& in = nodes_[node].inputs;
        if (op_traits(as<Step>(node)->op).commutes && in[0].size() == in[1].size() &&
            level(in[1]) > level(in[0]))
            std::swap(in[0], in[1]);

        if (graph_.is_whole(in[0]) && as<Step>(in[0].node) &&
            std::max(level(in[1]), level(in[2])) < level(in[0])) {
            const int group = placed_[in[0].node].group;
            std::vector<int> members = groups_[group].nodes;
            const bool at_end = members.back() == in[0].node;
            members.push_back(node);
            if (const std::optional<int> tile = common_tile(members); at_end && tile) {
                groups_[group].tile = *tile;
                placed_[node].continues = true;
                return join(node, group);
            }
        }
        const std::optional<int> tile = common_tile({node});
        if (!tile) throw Unsupported("it stores heads of an unusual width straight after a norm");
        start_group(node, after_inputs(node, 0), *tile);
    }

    MatmulLaunch matmul_shape(const Group& group) {
        const int first = group.nodes[0];
        MatmulLaunch matmul{
            .split = group.split, .experts = as<MatmulNode>(first)->experts, .used = nodes_[first].count};
        matmul.input_per_expert = nodes_[first].inputs[0].count > 1;
        for (int node : group.nodes) matmul.segments.push_back({as<MatmulNode>(node)->matrix, format(node)});
        return matmul;
    }

    void split_k(Group& group) {
        if (!as<MatmulNode>(group.nodes[0]) || !nodes_[group.nodes[0]].stores.empty()) return;
        if (runs_from_host(group.nodes[0])) return;
        // A guess must not change the split, and with it the bits, of the matmuls whose launch it shares.
        Group own = group;
        std::erase_if(own.nodes, [&](int node) {
            return node != group.nodes[0] && as<MatmulNode>(node)->makes_guesses;
        });
        group.split = graph_.executor.split_k(matmul_shape(own));
        for (int node : group.nodes) placed_[node].parts = group.split;
    }

    bool reads_from_memory(int node, int input) {
        if (as<Step>(node)) return input > 0 || !placed_[node].continues;
        if (as<MatmulNode>(node)) return input > 0 || format(node) == kFloatActivations;
        // These find their keys and values in the cache.
        if (as<IndexerLaunch>(node)) return input != 2;
        if (as<AttentionLaunch>(node) || as<SparseAttentionLaunch>(node)) return input != 1 && input != 2;
        return true;
    }

    // The guesses of a matmul, if they are ready before it.
    Value guesses(int node) {
        const MatmulNode* matmul = as<MatmulNode>(node);
        return matmul && level(matmul->guesses) < placed_[node].level ? matmul->guesses : Value{};
    }

    void allocate() {
        std::vector<int> last_matmul(nodes_.size());
        for (size_t node = 0; node < nodes_.size(); node++) {
            if (const Value ids = guesses(node)) placed_[ids.node].last_read = placed_[node].level;
            for (size_t i = 0; i < nodes_[node].inputs.size(); i++) {
                const int input = nodes_[node].inputs[i].node, reader = placed_[node].level;
                if (input < 0) continue;
                if (as<MatmulNode>(node)) last_matmul[input] = std::max(last_matmul[input], reader);
                if (!reads_from_memory(node, i)) continue;
                int& last_read = placed_[input].last_read;
                last_read = std::max(last_read, reader);
            }
        }
        Scratch scratch;
        for (const Group& group : groups_) {
            for (int node : group.nodes) {
                Placed& own = placed_[node];
                const auto take = [&](size_t rows, size_t floats, int last_level) {
                    return scratch.take(sizeof(float) * rows * floats, own.level,
                                        std::max(own.level, last_level));
                };
                if (const AttentionLaunch* attention = as<AttentionLaunch>(node)) {
                    const int width = nodes_[node].inputs[0].count * attention->values.cols;
                    own.offset = take(program_.split_rows, row_stride(node), own.last_read);
                    if (program_.split_rows < rows(node))
                        own.prompt_offset = take(rows(node), width, own.last_read);
                } else if (own.last_read >= 0 || (!as<Step>(node) && nodes_[node].stores.empty())) {
                    own.offset = take(std::max(rows(node), own.parts * part_rows(node)), row_stride(node),
                                      own.last_read);
                }
                if (const IndexerLaunch* indexer = as<IndexerLaunch>(node)) {
                    own.scores_offset =
                        take(std::min(rows(node), IndexerLaunch::kRowsAtOnce) * indexer->choices(),
                             std::max(1, indexer->max_blocks), own.level);
                }
                if (const DeltaLaunch* layer = as<DeltaLaunch>(node)) {
                    own.kept_offset = take(program_.round_rows, layer->input_width(), kForever);
                    own.prompt_offset = take(rows(node), layer->input_width(), own.level);
                    result_.replay_bytes += sizeof(float) * program_.round_rows * layer->input_width();
                }
                if (as<RecurrenceLaunch>(node)) {
                    size_t width = 0;
                    for (const Value& input : nodes_[node].inputs) width += input.size();
                    own.kept_offset = take(program_.round_rows, width, kForever);
                    result_.replay_bytes += sizeof(float) * program_.round_rows * width;
                }
                for (const Step& store : nodes_[node].stores) {
                    const bool activations = store.op == Op::kStoreActivations;
                    own.store_offsets.push_back(
                        activations ? scratch.take(graph_.executor.activation_bytes(
                                                       store.activations.format, store.width,
                                                       rows(node) * store.activations.vectors),
                                                   own.level, last_matmul[node])
                                    : 0);
                }
            }
        }
        result_.scratch_bytes = scratch.size;
    }

    // The most rows that a node is computed for, and the most for which it leaves partial sums.
    int rows(int node) const {
        return placed_[node].level > prefill_level_ ? program_.round_rows : program_.max_rows;
    }
    int part_rows(int node) const { return std::min(rows(node), kMaxPassRows); }

    float* floats_at(size_t offset) const { return reinterpret_cast<float*>(base_ + offset); }

    View merged(int attention) {
        const int width = as<AttentionLaunch>(attention)->values.cols;
        return {floats_at(placed_[attention].prompt_offset), nodes_[attention].inputs[0].count * width, width,
                width};
    }

    int64_t row_stride(int node) { return as<MatmulNode>(node) ? size(node) : GGML_PAD(size(node), 4); }

    View view(const Value& v) {
        if (!v) return {};
        const int stride = v.count > 1 ? v.stride : 0;
        if (v.node < 0) return {const_cast<float*>(v.weights) + v.offset, v.row_stride, v.width, stride};
        const bool in_output = as<MatmulNode>(v.node) && !nodes_[v.node].stores.empty();
        float* data = in_output ? nodes_[v.node].stores[0].x.data : floats_at(placed_[v.node].offset);
        return {data + v.offset,
                row_stride(v.node),
                v.width,
                stride,
                1,
                placed_[v.node].parts,
                part_rows(v.node) * row_stride(v.node)};
    }

    View result(int node) {
        return view({node, nullptr, 0, nodes_[node].width, nodes_[node].count, nodes_[node].width});
    }

    // An input that has one value for each vector of `node`, or one for all.
    View broadcast(const Value& v, int node) {
        View spread = view(v);
        if (v.width == 1 && nodes_[node].width > 1) spread.width = nodes_[node].width, spread.step = 0;
        return spread;
    }

    void add_steps(int node, std::vector<Step>& steps) {
        const std::vector<Value>& in = nodes_[node].inputs;
        if (in[0] && !placed_[node].continues) steps.push_back({.op = Op::kLoad, .x = view(in[0])});
        Step step = *as<Step>(node);
        step.x = op_traits(step.op).binary ? broadcast(in[1], node) : view(in[1]);
        step.y = view(in[2]);
        if (step.op == Op::kMergePartitions) {
            const View whole = merged(in[1].node);
            step.x.part_stride = in[1].count * in[1].stride;
            step.merge.merged = whole.data;
            step.merge.merged_stride = whole.row_stride;
        }
        steps.push_back(step);

        if (placed_[node].last_read >= 0) steps.push_back({.op = Op::kStore, .x = result(node)});
        for (size_t i = 0; i < nodes_[node].stores.size(); i++) {
            Step& store = steps.emplace_back(nodes_[node].stores[i]);
            if (store.op == Op::kStoreActivations)
                store.activations.data = base_ + placed_[node].store_offsets[i];
        }
    }

    MatmulLaunch matmul_launch(const Group& group) {
        MatmulLaunch matmul = matmul_shape(group);
        const std::vector<Value>& in = nodes_[group.nodes[0]].inputs;
        if (matmul.experts) matmul.ids = view(in[1]);
        const MatmulNode& first = *as<MatmulNode>(group.nodes[0]);
        matmul.in_host_memory = first.in_host_memory;
        program_.has_host_matmuls |= matmul.runs_from_host();
        if (first.fetch) matmul.places = first.fetch->places();
        if (first.fetch && fetched_.insert(first.fetch.get()).second) matmul.fetch = *first.fetch;
        if (const Value ids = guesses(group.nodes[0]); ids && matmul.fetch)
            matmul.prefetch = {*first.next_fetch, view(ids), ids.width};
        for (size_t i = 0; i < group.nodes.size(); i++) {
            Segment& segment = matmul.segments[i];
            segment.out = result(group.nodes[i]);
            segment.cached = as<MatmulNode>(group.nodes[i])->cached;
            if (segment.format == kFloatActivations) segment.x = view(in[0]);
            const std::vector<Step>& stores = nodes_[in[0].node].stores;
            for (size_t s = 0; s < stores.size(); s++) {
                if (stores[s].op == Op::kStoreActivations && stores[s].activations.format == segment.format &&
                    stores[s].width == in[0].width)
                    segment.activations = base_ + placed_[in[0].node].store_offsets[s];
            }
        }
        return matmul;
    }

    void emit(const Group& group) {
        std::vector<Launch>& launches = program_.launches;
        const int first = group.nodes[0];
        const std::vector<Value>& in = nodes_[first].inputs;
        if (as<Step>(first)) {
            if (std::exchange(row_level_, group.level) != group.level)
                launches.emplace_back(ElementwiseLaunch{});
            FusedKernel& fused =
                std::get<ElementwiseLaunch>(launches.back()).kernels.emplace_back(size(first), group.tile);
            for (int node : group.nodes) add_steps(node, fused.steps);
        } else if (as<MatmulNode>(first)) {
            launches.emplace_back(matmul_launch(group));
        } else if (AttentionLaunch* attention = as<AttentionLaunch>(first)) {
            attention->q = view(in[0]), attention->out = result(first);
            attention->out.part_stride = in[0].count * nodes_[first].width;
            attention->merged = merged(first);
            attention->sinks = view(in[3]);
            launches.emplace_back(*attention);
        } else if (IndexerLaunch* indexer = as<IndexerLaunch>(first)) {
            indexer->q = view(in[0]);
            indexer->weights = view(in[1]);
            indexer->scores = floats_at(placed_[first].scores_offset);
            indexer->out = result(first);
            launches.emplace_back(*indexer);
        } else if (SparseAttentionLaunch* sparse = as<SparseAttentionLaunch>(first)) {
            sparse->q = view(in[0]);
            sparse->sinks = view(in[3]);
            sparse->choices = view(in[4]);
            sparse->out = result(first);
            launches.emplace_back(*sparse);
        } else if (HostLaunch* op = as<HostLaunch>(first)) {
            for (const Value& input : in) op->inputs.push_back(view(input.in_vectors_of(input.size())));
            op->out = view({first, nullptr, 0, size(first)});
            launches.emplace_back(*op);
        } else if (RecurrenceLaunch* recurrence = as<RecurrenceLaunch>(first)) {
            for (const Value& input : in)
                recurrence->inputs.push_back(view(input.in_vectors_of(input.size())));
            recurrence->out = result(first);
            recurrence->kept = floats_at(placed_[first].kept_offset);
            launches.emplace_back(*recurrence);
            program_.recurrent = true;
        } else {
            DeltaLaunch& layer = *as<DeltaLaunch>(first);
            layer.mixed = view(in[0]), layer.log_decay = view(in[1]), layer.beta = view(in[2]);
            layer.out = result(first);
            layer.kept = floats_at(placed_[first].kept_offset);
            layer.prepared = floats_at(placed_[first].prompt_offset);
            launches.emplace_back(layer);
            program_.recurrent = true;
        }
        if (group.level <= prefill_level_) program_.prefill_launches = launches.size();
    }

    RowGraph& graph_;
    std::vector<Node>& nodes_;
    int prefill_level_ = -1;  // the last that a prompt needs
    std::vector<Placed> placed_;
    std::vector<Group> groups_;
    std::set<const ExpertFetch*> fetched_;  // of the layers whose first matmul has been emitted
    uint8_t* base_ = nullptr;
    int row_level_ = -1;  // of the last launch of fused kernels
    Scheduled result_;
    Program& program_ = result_.program;
};

}  // namespace

Scheduled schedule(RowGraph graph, int round_rows, int max_rows) {
    if (dumps("graph")) std::fputs(to_string(graph).c_str(), stderr);
    Scheduled scheduled = Scheduler(graph, round_rows, std::max(round_rows, max_rows)).run();
    if (dumps("program")) std::fputs(to_string(scheduled.program).c_str(), stderr);
    return scheduled;
}

size_t scratch_bytes_of(RowGraph graph, int round_rows, int max_rows) {
    return Scheduler(graph, round_rows, max_rows).plan();
}

}  // namespace pydflash
