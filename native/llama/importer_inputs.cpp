// The first layer's input, which is a token's embedding or an image's.
#include "llama/importer.h"
#include "llama/importer_helpers.h"

namespace pydflash {

using namespace importing;

// One value for tokens and another for an image's rows.
Value Importer::by_kind_of_row(float token, float image) {
    if (!image_rows.rows) return graph_.constant({token});
    std::vector<float> table(image_rows.rows, image);
    table[0] = token;
    const Matrix rows{graph_.constant(table).weights, GGML_TYPE_F32, image_rows.rows, 1, sizeof(float)};
    return graph_.embedding(rows, /*on_host=*/false, EmbeddingIndex::kImageRow);
}

// An image's row holds a hidden state for the first layer, and may hold more that are added to later layers.
// For a token, all are zeros.
Value Importer::image_embedding(int offset) {
    if (!image_rows.rows) return graph_.constant(std::vector<float>(model_.hidden_size()));
    Matrix part = image_rows;
    part.data = static_cast<const float*>(part.data) + offset;
    part.cols = model_.hidden_size();
    return graph_.embedding(part, /*on_host=*/false, EmbeddingIndex::kImageRow);
}

Value Importer::token_or_image(Value token) {
    if (!image_rows.rows) return token;
    const Value kept = graph_.apply(ops::multiply(), token, by_kind_of_row(1, 0));
    return graph_.apply(ops::add(), kept, image_embedding(0));
}

// Where an image's rows are wider than a hidden state (DeepStack), llama.cpp pads a token's embedding to
// match.
Value Importer::part_of_padded_embedding(Tensor t) {
    const Tensor padded = viewed(t);
    const int offset = offset_in_viewed(t), hidden = model_.hidden_size();
    expect_plain(t->ne[0] == hidden && ggml_nrows(t) == 1 && offset % hidden == 0, padded);
    return offset ? image_embedding(offset) : token_or_image(value(padded->src[0]));
}

}  // namespace pydflash
