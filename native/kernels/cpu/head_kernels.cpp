// The heads' kernels on the CPU: one threaded pass over a matrix serves all rows.
#include <algorithm>

#include "core/threads.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/products.h"
#include "kernels/cpu/top_k.h"

namespace pydflash {
namespace {

constexpr int kMargin = 16;  // runners-up that are scored again when x was rounded to bytes

// Each thread reduces a stretch of tiles, whose products `fill(first, count, scratch, out)` gives.
template <class Fill>
std::vector<Best> scan(const TopK& args, int k, int threads, Fill fill) {
    const int rows = args.rows(), tiles = (args.vocab + kTile - 1) / kTile;
    std::vector<std::vector<Best>> parts(threads, std::vector<Best>(rows, Best(k)));
    parallel_for(threads, threads, [&](int part) {
        std::vector<float> products(rows * kTile), scratch;
        for (int64_t tile = int64_t{tiles} * part / threads; tile < int64_t{tiles} * (part + 1) / threads;
             tile++) {
            const int first = tile * kTile, count = std::min(kTile, args.vocab - first);
            fill(first, count, scratch, products.data());
            for (int row = 0; row < rows; row++) {
                parts[part][row].reduce(args, row, &products[row * kTile], first, count);
            }
        }
    });
    for (int part = 1; part < threads; part++) {
        for (int row = 0; row < rows; row++) parts[0][row].merge(parts[part][row]);
    }
    return std::move(parts[0]);
}

Best rescored(const TopK& args, const Products& products, int row, const Best& rough) {
    Best exact(args.k);
    exact.sum = rough.sum;
    ExpSum added;
    std::vector<float> scratch;
    for (Key key : rough.keys) {
        if (!key) break;
        const Scored scored =
            score_token(args, row, key_id(key), products.exact_product(args.head, key_id(key), row, scratch));
        exact.offer(scored.key);
        if (!args.log_sums) continue;
        exact.sum.remove(args.final_value(key) / args.temperature);
        added.add(scored.logit / args.temperature);
    }
    if (args.vocab <= static_cast<int>(rough.keys.size())) exact.sum = {};
    exact.sum.add(added);
    return exact;
}

struct OneThread {
    int first = 0, step = 1;

    float sum(float x) const { return x; }

    float load(const uint8_t* row, ggml_type type, int i) const {
        float value;
        read_floats(row + i * ggml_type_size(type), type, 1, &value);
        return value;
    }
};

}  // namespace

void CpuExecutor::top_k(const TopK& args) {
    if (args.lookup.table.data) gather(args.lookup);
    if (args.projection.data) project(args.projection, args.x, args.projected);
    if (!args.head.data) return select(args, nullptr, 0);

    const bool screened = args.screen.data,
               rounded = !screened && !args.cache.data && ggml_is_quantized(args.head.type);
    const Products products(screened ? args.screen : args.head, args.x,
                            screened || rounded ? traits_ : nullptr, args.mean);
    const int k = products.exact() ? args.k : screened ? kShortlist : args.k + kMargin;
    const int threads = threads_for(1.0 * args.vocab * args.x.cols * args.x.count);
    const std::vector<Best> best = scan(
        args, k, threads,
        [&](int first, int count, auto& scratch, float* out) { products.tile(first, count, scratch, out); });
    parallel_for(args.x.count, products.exact() ? 1 : threads, [&](int row) {
        (products.exact() ? best[row] : rescored(args, products, row, best[row])).write(args, row);
    });
}

void CpuExecutor::select(const TopK& args, const float* products, size_t stride) {
    const int rows = args.rows(), threads = threads_for(16.0 * args.vocab * rows);
    const std::vector<Best> best = scan(args, args.k, threads, [&](int first, int count, auto&, float* out) {
        for (int row = 0; row < rows; row++, out += kTile) {
            products ? std::copy_n(products + row * stride + first, count, out)
                     : std::fill_n(out, count, 0.0f);
        }
    });
    for (int row = 0; row < rows; row++) best[row].write(args, row);
}

void CpuExecutor::project(const Matrix& matrix, const Rows& x, float* out) {
    const Products products(matrix, x);
    const int threads = threads_for(0.2 * matrix.rows * x.cols * x.count);
    parallel_ranges((matrix.rows + kTile - 1) / kTile, threads, [&](int first_tile, int end_tile, int) {
        std::vector<float> tile(x.count * kTile), scratch;
        for (int first = first_tile * kTile; first < end_tile * kTile; first += kTile) {
            const int count = std::min(kTile, matrix.rows - first);
            products.tile(first, count, scratch, tile.data());
            for (size_t row = 0; row < static_cast<size_t>(x.count); row++) {
                std::copy_n(&tile[row * kTile], count, out + row * matrix.rows + first);
            }
        }
    });
}

void CpuExecutor::lattice(const Lattice& args) {
    const int k = args.k, rank = args.successor.cols;
    const int threads = threads_for(1.0 * (args.sequences - 1) * args.positions * k * rank * 16);
    parallel_for(args.sequences, threads, [&](int sequence) {
        std::vector<float> before(rank), after(static_cast<size_t>(k) * rank);
        const auto fill = [&](int row, int p) {
            for (int c = 0; c < k && (args.tokens || p == 0); c++) {
                best_kernels().widen(args.successor.row(args.ids[row * k + c]), args.successor.type, rank,
                                     &after[c * rank]);
            }
            if (args.predecessor.data) {
                const int token = std::max(0, args.previous_token(row, p));
                best_kernels().widen(args.predecessor.row(token), args.predecessor.type, rank, before.data());
            } else {
                std::ranges::fill(before, 1.0f);
            }
            for (int r = 0; r < rank && args.query; r++)
                before[r] *= args.query[static_cast<size_t>(row) * rank + r];
            multiply_floats(float_matrix(after.data(), k, rank), before.data(), 1,
                            args.pairs + (static_cast<size_t>(row) * k + p) * k);
        };
        if (args.tokens) {
            walk(args, sequence, fill);
        } else {
            for (int i = 0; i < args.positions * k; i++) fill(sequence * args.positions + i / k, i % k);
        }
    });
}

void CpuExecutor::gather(const Gather& args) {
    for (int row = 0; row < args.out.count; row++) {
        float* to = reinterpret_cast<float*>(args.out.row(row));
        if (const int64_t id = args.id(row); id >= 0 && id < args.table.rows) {
            best_kernels().widen(args.table.row(id), args.table.type, args.table.cols, to);
        } else {
            std::fill_n(to, args.table.cols, 0.0f);
        }
    }
}

void CpuExecutor::take(const Take& args) {
    for (int i = 0; i < args.count; i++) args.apply(i);
}

void CpuExecutor::activate(const Activation& args) {
    parallel_for(args.out.count, threads_for(20.0 * (args.out.count - 1) * args.out.cols),
                 [&](int row) { args.apply(row, OneThread{}); });
}

void cpu_tree_indices(const TreeIndices& args, int n_threads) {
    const int64_t n = args.nodes;
    parallel_for(args.trees, (args.trees - 1) * n * n > 200000 ? n_threads : 1, [&](int tree) {
        int64_t* first_child = args.next_token + tree * n;
        std::fill_n(first_child, n, -1);
        for (int node = args.nodes - 1; node >= 0; node--) {
            const int64_t flat = tree * n + node;
            const uint8_t* row = args.mask + flat * n;
            int ancestors = 0, parent = -1;
            for (int i = 0; i < node; i++) {
                ancestors += row[i] != 0;
                parent = std::max(parent, row[i] ? i : -1);
            }
            args.positions[flat] = args.lengths[tree] + ancestors;
            args.index[flat] = flat;
            args.next_sibling[flat] = parent < 0 ? -1 : first_child[parent];
            if (parent >= 0) first_child[parent] = node;
        }
    });
}

}  // namespace pydflash
