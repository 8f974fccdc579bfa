#include "runtime/ggml_executor.h"

#include <span>

#include "kernels/cpu/products.h"
#include "kernels/cpu/top_k.h"
#include "runtime/ggml_graph.h"

namespace pydflash {
namespace {

int64_t cache_key(const Matrix& matrix) {
    return reinterpret_cast<intptr_t>(matrix.tensor);
}

// The largest absolute value, or NaN if there is one. It compares bit patterns, which have the same order as
// the magnitudes, because the compiler vectorises an integer max and not a float one.
float largest_magnitude(std::span<const float> values) {
    int32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < values.size(); i++) {
        const int32_t magnitude = std::bit_cast<int32_t>(values[i]) & INT32_MAX;
        largest = magnitude > largest ? magnitude : largest;
    }
    return std::bit_cast<float>(largest);
}

// matrix * x. ggml may round x to float16, so each row comes scaled by a power of two, which `scales` undoes.
struct Matmul : Graph {
    ggml_tensor *x, *scales, *products;

    Matmul(ggml_backend_t backend, const Matrix& matrix, int rows)
        : Graph(backend, 64),
          x(input(GGML_TYPE_F32, matrix.cols, rows)),
          scales(input(GGML_TYPE_F32, 1, rows)) {
        products = times(matrix);
    }

    ggml_tensor* times(const Matrix& matrix) {
        ggml_tensor* product = ggml_mul_mat(*this, matrix.tensor, x);
        // bfloat16 is summed in float32 anyway, and asking for it has CUDA widen the whole matrix first.
        if (matrix.type != GGML_TYPE_BF16) ggml_prec_set_acc(product, GGML_PREC_F32);
        return ggml_mul(*this, product, scales);
    }

    void run(const Rows& rows) {
        values_.resize(static_cast<size_t>(rows.count) * rows.cols);
        scales_.resize(rows.count);
        for (int i = 0; i < rows.count; i++) {
            const std::span<float> row(&values_[static_cast<size_t>(i) * rows.cols], rows.cols);
            best_kernels().widen(rows.row(i), rows.type, rows.cols, row.data());
            const float largest = largest_magnitude(row);
            const bool finite = std::isfinite(largest);
            // Brings the largest value to between 16 and 32.
            const int exponent = largest > 0 && finite ? std::max(std::ilogb(largest) - 4, -100) : 0;
            const float shrink = std::ldexp(1.0f, -exponent);
#pragma omp simd
            for (int j = 0; j < rows.cols; j++) row[j] *= shrink;
            if (!finite) std::ranges::fill(row, 0.0f);
            scales_[i] = finite ? std::ldexp(1.0f, exponent) : NAN;
        }
        set(x, values_.data());
        set(scales, scales_.data());
        Graph::run();
    }

private:
    std::vector<float> values_, scales_;
};

struct AllProducts : Matmul {
    AllProducts(ggml_backend_t backend, const Matrix& matrix, int rows) : Matmul(backend, matrix, rows) {
        output(products);
        allocate();
    }
};

// The top k + 1 logits, in any order. The extra one reveals a tie for the last place, which ggml would not
// break by the lower id.
struct BestProducts : Matmul {
    ggml_tensor *ids, *values, *probabilities = nullptr, *projected = nullptr, *inverse_temperature = nullptr;

    BestProducts(ggml_backend_t backend, const TopK& args) : Matmul(backend, args.head, args.x.count) {
        ggml_context* g = *this;
        const int rows = args.x.count;
        ggml_tensor* logits =
            ggml_clamp(g, ggml_scale(g, products, args.transform.multiplier), -kHuge, kHuge);
        ids = output(ggml_top_k(g, logits, args.k + 1));
        const auto at_ids = [&](ggml_tensor* all) {
            return output(ggml_get_rows(g, ggml_reshape_3d(g, all, 1, args.vocab, rows), ids));
        };
        values = at_ids(logits);
        if (args.log_sums) {
            const float cap = args.transform.cap;
            if (cap > 0) logits = ggml_scale(g, ggml_tanh(g, ggml_scale(g, logits, 1 / cap)), cap);
            inverse_temperature = input(GGML_TYPE_F32, 1);
            probabilities = at_ids(ggml_soft_max(g, ggml_mul(g, logits, inverse_temperature)));
        }
        if (args.projection.data) projected = output(times(args.projection));
        allocate();
    }
};

struct TableRows : Graph {
    ggml_tensor *ids, *rows;

    TableRows(ggml_backend_t backend, const Matrix& table, int count)
        : Graph(backend, 8),
          ids(input(GGML_TYPE_I32, count)),
          rows(output(ggml_get_rows(*this, table.tensor, ids))) {
        allocate();
    }
};

struct PairScores : Graph {
    ggml_tensor *predecessor_ids = nullptr, *successor_ids, *query = nullptr, *pairs;

    PairScores(ggml_backend_t backend, const Lattice& args) : Graph(backend, 32) {
        ggml_context* g = *this;
        const int rows = args.sequences * args.positions, rank = args.successor.cols;
        const auto read = [&](const Matrix& table, ggml_tensor*& ids) {
            ids = input(GGML_TYPE_I32, rows * args.k);
            return ggml_reshape_3d(g, ggml_get_rows(g, table.tensor, ids), rank, args.k, rows);
        };
        ggml_tensor* successors = read(args.successor, successor_ids);
        ggml_tensor* factors = args.predecessor.data ? read(args.predecessor, predecessor_ids) : nullptr;
        if (args.query) {
            query = input(GGML_TYPE_F32, rank, rows);
            ggml_tensor* spread = ggml_reshape_3d(g, query, rank, 1, rows);
            factors = factors ? ggml_mul(g, factors, spread) : ggml_repeat(g, spread, successors);
        }
        pairs = output(ggml_mul_mat(g, successors, factors));
        ggml_prec_set_acc(pairs, GGML_PREC_F32);
        allocate();
    }
};

class GgmlExecutor final : public CpuExecutor {
public:
    GgmlExecutor(const Device& device, int n_threads, CpuTraits traits)
        : CpuExecutor(n_threads, traits), backend_(start_backend(device, n_threads)) {}

    size_t scratch_bytes() const override {
        return all_.bytes() + best_.bytes() + tables_.bytes() + pairs_.bytes();
    }
    size_t cached_graphs() const override {
        return all_.size() + best_.size() + tables_.size() + pairs_.size();
    }

    void top_k(const TopK& args) override {
        if (args.lookup.table.data) gather(args.lookup);
        if (select_in_graph(args)) return;
        if (args.projection.data) project(args.projection, args.x, args.projected);
        std::vector<float> products(args.head.data ? static_cast<size_t>(args.x.count) * args.head.rows : 0);
        if (args.head.data) project(args.head, args.x, products.data());
        select(args, args.head.data ? products.data() : nullptr, args.head.rows);
    }

    void project(const Matrix& matrix, const Rows& x, float* out) override {
        AllProducts& graph = all_.get({cache_key(matrix), x.count}, backend_.get(), matrix, x.count);
        graph.run(x);
        graph.get(graph.products, out);
        graph.wait();
    }

    void gather(const Gather& args) override {
        const int count = args.out.count, cols = args.table.cols;
        const auto inside = [&](int i) { return args.id(i) >= 0 && args.id(i) < args.table.rows; };
        std::vector<int32_t> ids(count);
        for (int i = 0; i < count; i++) ids[i] = inside(i) ? args.id(i) : 0;
        std::vector<float> rows(static_cast<size_t>(count) * cols);
        const TableRows& graph =
            tables_.get({cache_key(args.table), count}, backend_.get(), args.table, count);
        graph.set(graph.ids, ids.data());
        graph.run();
        graph.get(graph.rows, rows.data());
        graph.wait();
        for (int i = 0; i < count; i++) {
            float* to = reinterpret_cast<float*>(args.out.row(i));
            if (inside(i)) {
                std::copy_n(&rows[static_cast<size_t>(i) * cols], cols, to);
            } else {
                std::fill_n(to, cols, 0.0f);
            }
        }
    }

    void lattice(const Lattice& args) override {
        const int rows = args.sequences * args.positions;
        std::vector<int32_t> predecessor_ids(rows * args.k);
        for (int i = 0; i < rows * args.k; i++)
            predecessor_ids[i] = std::max(0, args.previous_token(i / args.k, i % args.k));
        const PairScores& graph =
            pairs_.get({cache_key(args.predecessor), cache_key(args.successor), !args.query, rows, args.k},
                       backend_.get(), args);
        if (graph.predecessor_ids) graph.set(graph.predecessor_ids, predecessor_ids.data());
        if (graph.query) graph.set(graph.query, args.query);
        graph.set(graph.successor_ids, args.ids);
        graph.run();
        graph.get(graph.pairs, args.pairs);
        graph.wait();
        for (int sequence = 0; sequence < args.sequences && args.tokens; sequence++)
            walk(args, sequence, [](int, int) {});
    }

private:
    // Does the top-k on the device. Returns false, and the host must do it, if ggml's ops cannot express the
    // request or the result has a tie or an overflow.
    bool select_in_graph(const TopK& args) {
        if (!args.head.data || args.base.data || args.cache.data || args.sampling.temperatures) return false;
        if (args.vocab <= args.k || args.vocab != args.head.rows) return false;
        const int rows = args.x.count, k = args.k + 1;
        const GraphCache<BestProducts, 0>::Key key = {cache_key(args.head),
                                                      cache_key(args.projection),
                                                      rows,
                                                      k,
                                                      !args.log_sums,
                                                      std::bit_cast<int32_t>(args.transform.multiplier)};
        BestProducts& graph = best_.get(key, backend_.get(), args);
        std::vector<int32_t> ids(rows * k);
        std::vector<float> values(rows * k), probabilities(rows * k);
        const float inverse = 1 / args.temperature;
        if (args.log_sums) graph.set(graph.inverse_temperature, &inverse);
        graph.run(args.x);
        graph.get(graph.ids, ids.data());
        graph.get(graph.values, values.data());
        if (args.log_sums) graph.get(graph.probabilities, probabilities.data());
        if (graph.projected) graph.get(graph.projected, args.projected);
        graph.wait();

        for (int row = 0; row < rows; row++) {
            Best best(k);
            const int first = row * k;
            for (int i = first; i < first + k; i++) best.offer(make_key(values[i], ids[i]));
            const float top = key_value(best.keys[0]), cut = key_value(best.keys[k - 2]);
            if (top >= kHuge || cut == key_value(best.keys[k - 1])) return false;
            if (args.log_sums) {
                // The softmax's denominator, relative to the top logit, is 1 over the top probability.
                const float likeliest = *std::max_element(&probabilities[first], &probabilities[first] + k);
                best.sum = {args.transform.capped(top) * inverse, 1 / likeliest};
            }
            best.write(args, row);
        }
        return true;
    }

    ggml_backend_ptr backend_;
    GraphCache<BestProducts, 6> best_;
    GraphCache<AllProducts, 4> all_;
    GraphCache<PairScores, 4> pairs_;
    GraphCache<TableRows, 2> tables_;
    static_assert(6 + 4 + 4 + 2 == kMaxCachedGraphs);
};

}  // namespace

std::unique_ptr<Executor> ggml_executor(const Device& device, int n_threads, CpuTraits traits) {
    return std::make_unique<GgmlExecutor>(device, n_threads, traits);
}

}  // namespace pydflash
