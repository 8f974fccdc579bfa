// Sparse attention. llama.cpp makes a mask of what an indexer chooses, and we make a list of cells.
//
// An indexer's keys lie in a cache of llama.cpp's that has as many cells as full attention's. We give a token
// the same cell in both, so to the cache's books they are only further tensors.
#include <llama-kv-cache.h>
#include <llama-model.h>

#include "llama/importer.h"
#include "llama/importer_helpers.h"
#include "llama/projector.h"

namespace pydflash {

using namespace importing;

namespace {

constexpr int kFullAttention = 0;  // its place among the caches

}  // namespace

// MiniMax-M3 gathers the chosen keys and values from the cache. All others hand attention the whole cache.
Value Importer::sparse_attention(Tensor t, Tensor k, Tensor v) {
    const Tensor mask = t->src[3];
    const bool gathered = model_.get()->arch == LLM_ARCH_MINIMAX_M3;
    expect_plain(!borrowed && !parameter(t, 1) && !parameter(t, 2) &&
                     (gathered || viewed(mask)->op == GGML_OP_TOP_K_MASK),
                 t);
    const int key_heads = k->ne[gathered ? 3 : 2], head_axis = gathered ? 1 : 2;
    if (gathered) {
        k = input_of(k, GGML_OP_GET_ROWS);
        v = input_of(v, GGML_OP_GET_ROWS);
    }
    const llama_kv_cache& cache = memory_.tables.at(kFullAttention).cache();
    const auto has_keys = [&](int layer) { return cache.get_k_storage(layer) == viewed(k); };
    expect_plain(std::ranges::any_of(cache.get_layer_ids(), has_keys), t);

    const Value choices = gathered ? block_maximum_indexer(mask) : lightning_indexer(viewed(mask));
    const Value queries = value(t->src[0]);
    const int value_columns = v->ne[0] * key_heads;
    const bool latent = viewed(k) == viewed(v);  // then the values are the start of the keys
    const Value keys = stored(viewed(k), kFullAttention, latent ? value_columns : 0);
    const Value values = stored(viewed(v), kFullAttention, value_columns);
    const SparseAttentionLaunch launch{.keys = heads_of(k, head_axis, t),
                                       .values = heads_of(v, head_axis, t),
                                       .key_heads = key_heads,
                                       .scale = parameter(t, 0)};
    return graph_.sparse_attention(launch, queries, choices, keys, values, value(t->src[4]));
}

// `keys` is a view of an indexer's cache.
IndexerLaunch Importer::indexer_on(Tensor keys, IndexerLaunch::Kind kind) const {
    const AttentionCache& table = memory_.tables.at(kFullAttention);
    const Tensor cache = viewed(keys);
    const Tensor beside = table.cache().get_k_storage(table.cache().get_layer_ids().at(0));
    require<Unsupported>(
        cache->op == GGML_OP_NONE && ggml_nrows(cache) == ggml_nrows(beside) && table.mask() == Mask{},
        "it has a kind of sparse attention that pydflash's kernels lack");
    require<Unsupported>(!model_.projector() || !model_.projector()->bidirectional_rows(),
                         "it has sparse attention, and images whose rows see each other");
    require<Unsupported>(holds(cache), kOnAnotherDevice);
    const int width = keys->ne[0];
    return {.kind = kind,
            .keys = {cache->data, cache->type, 0, width, ggml_row_size(cache->type, width)},
            .cache = kFullAttention,
            .cells = table.map()};
}

// Layers may share one choice.
Value Importer::lightning_indexer(Tensor mask) {
    const Tensor top = nearest(mask->src[1], GGML_OP_TOP_K), scores = top->src[0];
    if (const auto known = values_.find(top); known != values_.end()) return known->second;
    const Tensor members = mask->src[3], newest = mask->src[4];
    const Tensor causal_mask = members ? nullptr : mask->src[0];
    expect_plain(scores->op == GGML_OP_LIGHTNING_INDEXER && !members == !newest &&
                     (!causal_mask || causal_mask->op == GGML_OP_NONE),
                 mask);
    const Tensor cached = members ? input_of(scores->src[1], GGML_OP_GET_ROWS) : scores->src[1];
    IndexerLaunch indexer = indexer_on(cached, IndexerLaunch::kLightning);
    indexer.block = members ? members->ne[0] : 1;
    // The graph asks for no more than the few cells that it was built for.
    indexer.top = model_.get()->hparams.indexer_top_k / indexer.block;
    expect_plain(top->ne[0] == std::min<int64_t>(indexer.top, scores->ne[0]) &&
                     (members || indexer.keys.stride == viewed(cached)->nb[1]),
                 top);

    const Value keys =
        members ? pooled_keys(viewed(cached), indexer.keys) : stored(viewed(cached), kFullAttention, 0);
    const Value queries = value(scores->src[0]);
    return values_[top] = graph_.indexer(indexer, queries, value(scores->src[2]), keys);
}

// MiniMax-M3's. A bias puts the `local` newest blocks, of which the last may be incomplete, above all others.
Value Importer::block_maximum_indexer(Tensor mask) {
    const llama_hparams& settings = model_.get()->hparams;
    const Tensor top = nearest(nearest(mask, GGML_OP_GET_ROWS)->src[1], GGML_OP_TOP_K);
    const Tensor maxima = nearest(top, GGML_OP_POOL_2D), products = nearest(maxima, GGML_OP_MUL_MAT);
    const Tensor cached = input_of(products->src[0], GGML_OP_GET_ROWS);
    const int local = settings.indexer_local_blocks, blocks = settings.indexer_top_k;
    IndexerLaunch indexer = indexer_on(cached, IndexerLaunch::kBlockMaximum);
    indexer.block = ggml_get_op_params_i32(maxima, 1);
    indexer.top = blocks - local;
    indexer.newest = (local - 1) * indexer.block + 1;
    expect_plain(ggml_get_op_params_i32(maxima, 0) == GGML_OP_POOL_MAX && local >= 1 && local <= blocks &&
                     top->ne[0] == std::min<int64_t>(blocks, maxima->ne[0]) &&
                     indexer.keys.stride == viewed(cached)->nb[1],
                 top);
    const Value keys = stored(viewed(cached), kFullAttention, 0);
    return graph_.indexer(indexer, value(products->src[1]), {}, keys);
}

// llama.cpp writes such a cache twice: with each token's own key, and with the pooled key of a block that the
// token completes. Here every row pools the block that ends with it, and stores only that, in `cells`.
Value Importer::pooled_keys(Tensor cache_tensor, const Matrix& cells) {
    const auto writes = cache_writes_.find(cache_tensor);
    require<Unsupported>(writes != cache_writes_.end() && writes->second.size() == 2,
                         "it has a kind of sparse attention that pydflash's kernels lack");
    const Tensor pooled = writes->second[1]->src[0];
    expect_plain(ggml_nelements(pooled) == cells.cols, writes->second[1]);
    if (viewed(pooled)->op == GGML_OP_ROPE) block_position_ = viewed(pooled)->src[1];
    return graph_.store_in_cache(value(pooled), cells, kFullAttention, 0);
}

// The rows that llama.cpp reads back from that cache: the keys of a block's tokens, oldest first. We keep the
// last few in a recurrent state instead.
Value Importer::members_of_block(Tensor t) {
    const std::vector<Tensor>& writes = cache_writes_.at(viewed(t->src[0]));
    const int block = model_.get()->hparams.indexer_kpool;
    const Tensor with_blank = viewed(writes[0]->src[0]);
    expect_plain(writes.size() == 2 && ggml_nrows(t) == block && !t->src[0]->view_offs &&
                     with_blank->op == GGML_OP_CONCAT && ggml_nelements(with_blank->src[0]) == t->ne[0],
                 t);
    std::vector<int> lags;
    for (int lag = block - 1; lag >= 0; lag--) lags.push_back(lag);
    return graph_.earlier(value(with_blank->src[0]), lags, source_.slots());
}

// After an image, a row's own positions do not say what those of an earlier row were.
Value Importer::angles_of_first_member(Value angles) {
    Value& known = block_angles_[angles.node];
    const int block = model_.get()->hparams.indexer_kpool;
    if (!known) known = graph_.earlier(angles, {block - 1}, source_.slots());
    return known;
}

}  // namespace pydflash
