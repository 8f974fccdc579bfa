// Qwen3.8-Flash-Next's n-gram embeddings: hashes of a token and those before it name rows of a table. That is
// too large for a GPU, and may be read from the disk on demand, so the host looks the rows up.
#include <llama-impl.h>
#include <llama-model.h>

#include <numeric>

#include "kernels/cpu/rows.h"
#include "llama/importer.h"
#include "llama/importer_helpers.h"

namespace pydflash {

using namespace importing;

namespace {

// `recent` holds a row's token and then the earlier ones, each plus 1, and 0 before the text's start.
void add_ngram_rows(const llama_hparams& settings, const float* recent, std::vector<int32_t>& rows) {
    const uint64_t end_of_text = settings.ple_eos_token_id;
    uint64_t hash = static_cast<uint64_t>(recent[0] - 1) * settings.ple_layer_multipliers[0];
    bool ended = false;  // an n-gram does not reach back past the end of another text
    for (uint32_t back = 1, head = 0; back < settings.ple_ngram_size; back++) {
        ended |= recent[back] == 0 || recent[back] - 1 == end_of_text;
        const uint64_t token = ended ? end_of_text : static_cast<uint64_t>(recent[back] - 1);
        hash ^= token * settings.ple_layer_multipliers[back];
        for (; head < back * settings.ple_heads_per_ngram; head++)
            rows.push_back(settings.ple_head_offsets[head] + hash % settings.ple_head_vocab_sizes[head]);
    }
}

}  // namespace

Value Importer::ngram_embedding(Tensor t) {
    const llama_model& model = *model_.get();
    const Tensor table = t->src[0];
    const int heads = model.hparams.ple_n_heads, width = table->ne[0];
    require<Unsupported>(table->buffer && ggml_backend_buffer_is_host(table->buffer),
                         "its n-gram embeddings are not in host memory");
    expect_plain(ggml_nrows(t) == heads &&
                     (table->type == GGML_TYPE_F32 || ggml_get_type_traits(table->type)->to_float),
                 t);

    // An image's row counts as one token of the model's choice.
    std::vector<float> numbers(model_.vocab_size());
    std::iota(numbers.begin(), numbers.end(), 1);
    const Matrix by_token{graph_.constant(numbers).weights, GGML_TYPE_F32, model_.vocab_size(), 1,
                          sizeof(float)};
    Value token = graph_.embedding(by_token, /*on_host=*/false, EmbeddingIndex::kToken);
    if (image_rows.rows) {
        token = graph_.apply(ops::multiply(), token, by_kind_of_row(1, 0));
        token = graph_.apply(ops::add(), token, by_kind_of_row(0, model.hparams.ple_embd_token + 1));
    }
    std::vector<int> lags(model.hparams.ple_ngram_size);
    std::iota(lags.begin(), lags.end(), 0);

    const auto look_up = [&model, table, heads, width](std::span<const BatchRow> rows,
                                                       std::span<const View> inputs, const View& out) {
        std::vector<int32_t> ids;
        for (int row = 0; row < std::ssize(rows); row++)
            add_ngram_rows(model.hparams, inputs[0].at(row, 0), ids);
        if (model.can_prefetch.contains(table)) llama_prefetch_rows(table, ids.data(), ids.size());
        for (int i = 0; i < std::ssize(ids); i++) {
            read_floats(static_cast<const uint8_t*>(table->data) + ids[i] * table->nb[1], table->type, width,
                        out.at(i / heads, i % heads * width));
        }
    };
    return graph_.host_op({"ngram_embedding", look_up}, {graph_.earlier(token, lags, source_.slots())}, width,
                          heads);
}

}  // namespace pydflash
