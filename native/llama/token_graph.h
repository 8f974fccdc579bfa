// llama.cpp's graph of the target for a single token, which is never run.
#pragma once

#include <ggml.h>

#include <map>
#include <memory>
#include <vector>

class llm_graph_result;

namespace pydflash {

class LlamaContext;

// The input of a layer, or after the last layer the final hidden state; see Features. Null if there is none.
const ggml_tensor* feature_tensor(const llm_graph_result& graph, int layer, int layers);

class TokenGraph {
public:
    explicit TokenGraph(const LlamaContext& context);
    ~TokenGraph();

    ggml_cgraph* graph() const;
    const ggml_tensor* logits() const;

    const ggml_tensor* feature(int layer) const;
    const ggml_tensor* layer_input(int layer) const;  // also of most models that give no features
    int slots() const { return slots_; }              // of the context

    // The token's embedding, whose place an image's row would take. Null if the graph has no such place.
    const ggml_tensor* input_embeddings() const { return input_embeddings_; }

    // What one of the graph's inputs holds.
    enum class Input {
        kUnknown,
        kToken,
        kPosition,
        kOutputRows,
        kEmbeddingScale,
        kMtpState,
        kAttentionTemperature,
        kHadamardMatrix
    };
    Input input(const ggml_tensor* tensor) const;
    float embedding_scale() const;
    std::vector<float> attention_temperatures(int positions) const;  // the queries' factor at each one

private:
    const int layers_, slots_;
    std::unique_ptr<llm_graph_result> result_;
    std::map<int, const ggml_tensor*> layer_outputs_;
    const ggml_tensor* input_embeddings_ = nullptr;
};

}  // namespace pydflash
