// Usage: sparse DEVICE
//
// Runs indexers and sparse attention on a long text and then on a tree, beside plain arithmetic in float64. A
// line has a case, the largest difference, and whether the rows had the same bits in other passes.
//
// An indexer's inputs are small integers. So its scores are exact on every device, and many of them tie.
#include <cmath>
#include <cstdio>
#include <cstring>

#include "matmul_rig.h"

using namespace pydflash;

namespace {

using Floats = std::vector<float>;

constexpr int kLength = 700, kCells = 1024, kPromptRows = 300, kRoundRows = 70;
const std::vector<int32_t> kTreeDepths = {0, 1, 2, 3, 4, 5, 3, 4, 1, 2, 3, 4};  // in depth-first order

struct Shape {
    const char* name;
    IndexerLaunch::Kind kind;
    int indexer_heads, indexer_width, block, top, newest;
    int key_heads, group, key_width, value_width;
    ggml_type type;  // of attention's cache
    bool sinks;
};

// A token's inputs.
enum Part { kIndexerQuery, kIndexerWeights, kIndexerKey, kQuery, kKey, kValue, kParts };
using Token = std::array<Floats, kParts>;

std::array<int, kParts> sizes_of(const Shape& shape) {
    return {shape.indexer_heads * shape.indexer_width,
            shape.indexer_heads,
            shape.indexer_width,
            shape.key_heads * shape.group * shape.key_width,
            shape.key_heads * shape.key_width,
            shape.key_heads * shape.value_width};
}

Token random_token(const Shape& shape, std::mt19937& random) {
    Token token;
    for (int part = 0; part < kParts; part++) {
        token[part].resize(sizes_of(shape)[part]);
        for (float& value : token[part])
            value = part < kQuery ? int(random() % 3) - 1 : (int(random() % 513) - 256) / 128.f;
    }
    return token;
}

double dot(const float* a, const float* b, int count) {
    return std::inner_product(a, a + count, b, 0.0);
}

float sink_of(int head) {
    return head % 4;
}

// The positions that the last token of a text attends to.
std::vector<int> expected_choice(const Shape& shape, std::span<const Token* const> text, int key_head) {
    const Token& own = *text.back();
    const auto product = [&](int head, int position) {
        return dot(&own[kIndexerQuery][head * shape.indexer_width], (*text[position])[kIndexerKey].data(),
                   shape.indexer_width);
    };
    std::vector<std::pair<double, int>> ranked;  // the negated score, and the block's first position
    int first = 0;
    for (; first + shape.block + shape.newest <= std::ssize(text); first += shape.block) {
        double score = 0;
        if (shape.kind == IndexerLaunch::kLightning) {
            for (int head = 0; head < shape.indexer_heads; head++)
                score += own[kIndexerWeights][head] * std::max(0.0, product(head, first + shape.block - 1));
        } else {
            score = -INFINITY;
            for (int i = 0; i < shape.block; i++) score = std::max(score, product(key_head, first + i));
        }
        ranked.emplace_back(-score, first);
    }
    std::ranges::sort(ranked);
    ranked.resize(std::min<size_t>(ranked.size(), shape.top));
    std::vector<int> positions(text.size() - first);
    std::iota(positions.begin(), positions.end(), first);
    for (const auto& [score, start] : ranked) {
        for (int i = 0; i < shape.block; i++) positions.push_back(start + i);
    }
    return positions;
}

double largest_error(const Shape& shape, std::span<const Token* const> text, const Floats& found) {
    double error = 0;
    for (int key_head = 0; key_head < shape.key_heads; key_head++) {
        const std::vector<int> positions = expected_choice(shape, text, key_head);
        for (int head = key_head * shape.group; head < (key_head + 1) * shape.group; head++) {
            std::vector<double> sums(shape.value_width);
            double weights = shape.sinks ? std::exp(sink_of(head)) : 0;
            for (int position : positions) {
                const Token& other = *text[position];
                const double weight =
                    std::exp(dot(&(*text.back())[kQuery][head * shape.key_width],
                                 &other[kKey][key_head * shape.key_width], shape.key_width) /
                             std::sqrt(shape.key_width));
                weights += weight;
                for (int i = 0; i < shape.value_width; i++)
                    sums[i] += weight * other[kValue][key_head * shape.value_width + i];
            }
            for (int i = 0; i < shape.value_width; i++) {
                const double difference = std::abs(sums[i] / weights - found[head * shape.value_width + i]);
                error = std::max(error, std::isnan(difference) ? INFINITY : difference);
            }
        }
    }
    return error;
}

// One layer of sparse attention, for two slots with a ring of cells each.
class Layer {
public:
    Layer(std::shared_ptr<Executor> executor, const Shape& shape) : executor_(executor) {
        RowGraph graph(*executor, kCells);
        const auto allocate = [&](size_t bytes) {
            return graph.constants.emplace_back(executor->allocate(bytes)).get();
        };
        std::array<Value, kParts> in;
        for (int part = 0; part < kParts; part++) {
            inputs_[part] =
                static_cast<float*>(allocate(sizeof(float) * kPromptRows * sizes_of(shape)[part]));
            in[part] = graph.input(inputs_[part], sizes_of(shape)[part]);
        }
        const auto cached = [&](Part part, ggml_type type, int head_width) {
            const size_t stride = ggml_row_size(type, in[part].size());
            Matrix cells{allocate(2 * kCells * stride), type, 0, in[part].size(), stride};
            in[part] = graph.store_in_cache(in[part], cells, 0, part == kValue ? cells.cols : 0);
            cells.cols = head_width;
            return cells;
        };
        const IndexerLaunch indexer{.kind = shape.kind,
                                    .keys = cached(kIndexerKey, GGML_TYPE_F16, shape.indexer_width),
                                    .cells = kRings,
                                    .block = shape.block,
                                    .top = shape.top,
                                    .newest = shape.newest};
        const SparseAttentionLaunch attention{.keys = cached(kKey, shape.type, shape.key_width),
                                              .values = cached(kValue, shape.type, shape.value_width),
                                              .key_heads = shape.key_heads,
                                              .scale = 1 / std::sqrt(float(shape.key_width))};
        Floats sinks;
        for (int head = 0; head < shape.key_heads * shape.group; head++) sinks.push_back(sink_of(head));
        const Value choices = graph.indexer(indexer, in[kIndexerQuery], in[kIndexerWeights], in[kIndexerKey]);
        const Value out = graph.sparse_attention(attention, in[kQuery], choices, in[kKey], in[kValue],
                                                 shape.sinks ? graph.constant(sinks) : Value{});
        width_ = out.size();
        out_ = static_cast<float*>(allocate(sizeof(float) * kPromptRows * width_));
        graph.output(out, out_, width_, /*needed_by_prefill=*/true);
        pass_.emplace(executor, schedule(std::move(graph), kRoundRows, kPromptRows));
    }

    // Runs a tree after the slot's first `length` tokens, and gives each row's result.
    std::vector<Floats> run(int slot, int length, std::span<const Token* const> tokens,
                            std::vector<int32_t> depths) {
        Pass::Sequence sequence{.slot = slot, .length = length, .tokens = depths, .depths = depths};
        sequence.prompt = tokens.size() > kRoundRows;
        for (size_t row = 0; row < tokens.size(); row++) {
            sequence.cells[0].push_back(kRings(slot, length + row));
            for (int part = 0; part < kParts; part++) {
                const Floats& values = (*tokens[row])[part];
                executor_->upload(inputs_[part] + row * values.size(), values.data(),
                                  sizeof(float) * values.size());
            }
        }
        pass_->run({&sequence, 1});
        const float* found = executor_->fetch(out_, tokens.size() * width_);
        std::vector<Floats> rows;
        for (size_t row = 0; row < tokens.size(); row++)
            rows.emplace_back(found + row * width_, found + (row + 1) * width_);
        return rows;
    }

    // Reads a text from position `first` on, in chains of at most `chunk` rows.
    std::vector<Floats> read(int slot, std::span<const Token* const> text, size_t first, size_t chunk) {
        std::vector<Floats> rows;
        for (; first < text.size(); first += chunk) {
            std::vector<int32_t> depths(std::min(chunk, text.size() - first));
            std::iota(depths.begin(), depths.end(), 0);
            for (Floats& row : run(slot, first, text.subspan(first, depths.size()), depths))
                rows.push_back(std::move(row));
        }
        return rows;
    }

private:
    static constexpr CellMap kRings{.slot_stride = kCells, .ring_size = kCells};

    std::shared_ptr<Executor> executor_;
    std::array<float*, kParts> inputs_;
    float* out_;
    int width_;
    std::optional<Pass> pass_;
};

void check(std::shared_ptr<Executor> executor, const Shape& shape) {
    std::mt19937 random;
    std::vector<Token> tokens(kLength + kTreeDepths.size());
    std::vector<const Token*> text, nodes;
    for (Token& token : tokens)
        (text.size() < kLength ? text : nodes).push_back(&(token = random_token(shape, random)));

    Layer layer(executor, shape);
    const std::vector<Floats> rows = layer.read(0, text, 0, kPromptRows);
    bool same_bits = rows == layer.read(1, text, 0, kRoundRows - 3);
    double error = 0;
    for (int length = 1; length <= kLength; length += 1 + length / 4)
        error = std::max(error, largest_error(shape, std::span(text).first(length), rows[length - 1]));

    const std::vector<Floats> of_tree = layer.run(0, kLength, nodes, kTreeDepths);
    for (size_t node = 0; node < nodes.size(); node++) {
        text.resize(kLength + kTreeDepths[node]);
        text.push_back(nodes[node]);
        error = std::max(error, largest_error(shape, text, of_tree[node]));
        same_bits &= of_tree[node] == layer.read(1, text, text.size() - 1, 1)[0];
    }
    std::printf("%s\t%g\t%s\n", shape.name, error, same_bits ? "same bits" : "other bits");
}

}  // namespace

int main(int, char** argv) {
    const std::shared_ptr<Executor> executor = make_executor(find_device(argv[1]), 2);
    constexpr auto kLightning = IndexerLaunch::kLightning, kBlockMaximum = IndexerLaunch::kBlockMaximum;
    for (const Shape& shape : {
             Shape{"single keys and wide heads", kLightning, 6, 64, 1, 50, 0, 1, 3, 576, 512, GGML_TYPE_F16,
                   false},
             Shape{"blocks and sinks", kLightning, 4, 128, 4, 9, 0, 2, 6, 256, 256, GGML_TYPE_F16, true},
             Shape{"odd widths", kLightning, 3, 24, 3, 7, 0, 2, 1, 40, 24, GGML_TYPE_F32, false},
             Shape{"nothing left out", kLightning, 2, 32, 1, 1 << 20, 0, 1, 2, 32, 32, GGML_TYPE_BF16, false},
             Shape{"a choice for each head", kBlockMaximum, 2, 32, 20, 3, 21, 2, 5, 128, 128, GGML_TYPE_F16,
                   false},
             Shape{"only the newest keys", kBlockMaximum, 2, 32, 8, 0, 9, 2, 1, 32, 32, GGML_TYPE_F16, false},
             Shape{"a cache of bytes", kLightning, 2, 32, 2, 16, 0, 2, 2, 64, 64, GGML_TYPE_Q8_0, false},
         })
        check(executor, shape);
}
