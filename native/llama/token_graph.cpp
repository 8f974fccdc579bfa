#include "llama/token_graph.h"

#include <ggml-cpp.h>
#include <llama-adapter.h>
#include <llama-batch.h>
#include <llama-context.h>
#include <llama-graph.h>
#include <llama-memory.h>
#include <llama-model.h>

#include <algorithm>
#include <numeric>
#include <typeinfo>

#include "llama/llama_context.h"

namespace pydflash {
namespace {

const llm_graph_input_attn_k_dsa* indexer_input(const llm_graph_input_i* input) {
    if (const auto* with_window = dynamic_cast<const llm_graph_input_attn_k_dsa_iswa*>(input))
        return with_window->get_dsa();
    return dynamic_cast<const llm_graph_input_attn_k_dsa*>(input);
}

}  // namespace

const ggml_tensor* feature_tensor(const llm_graph_result& graph, int layer, int layers) {
    if (layer == Features::kMtpState) return graph.get_h_nextn();
    return layer == layers ? graph.get_embd() : graph.get_layer_inp(layer);
}

TokenGraph::TokenGraph(const LlamaContext& context)
    : layers_(context.get()->get_model().hparams.n_layer()),
      slots_(context.settings().n_seq_max),
      result_(std::make_unique<llm_graph_result>(context.get()->graph_max_nodes())) {
    const llama_model& model = context.get()->get_model();

    // The graph's views of the cache come from a token that the first slot takes in, and then gives back.
    llama_batch_ext batch(context.get());
    batch.tokens.push_back({.id = 0, .output = true, .seq_ids = {0}});
    llama_batch_allocr splitter(model.hparams.n_pos_per_embd());
    splitter.init(batch, model.vocab, true);
    const llama_memory_context_ptr memory = context.memory()->init_batch(splitter, 1, false);
    memory->apply();

    const llama_adapter_cvec no_control_vector;
    llama_adapter_loras adapters;
    for (const TargetModel::Adapter& adapter : context.model().adapters())
        adapters[adapter.weights] = adapter.scale;
    llm_graph_params params{.model = &model, .cparams = context.settings(), .ubatch = memory->get_ubatch()};
    params.cparams.flash_attn = true;  // which shows attention as one op, whether or not ggml can run that
    // Hyper-connections then show as the simple ops that they are made of.
    params.cparams.fused_dsv4_hc_pre = params.cparams.fused_dsv4_hc_comb = params.cparams.fused_dsv4_hc_post =
        false;
    params.cparams.fused_top_k_mask = true;  // and an indexer's choice shows as one op
    // With several slots in one stream, llama.cpp would leave this model's sparse attention out.
    if (model.arch == LLM_ARCH_MINIMAX_M3) params.cparams.n_seq_max = 1;
    // Gemma 4 drops the rows without logits before its layers that share a cache, unless their input is
    // wanted.
    if (model.arch == LLM_ARCH_GEMMA4) params.cparams.embeddings_layer_inp[layers_ - 1] = true;
    params.gtype = params.cparams.ctx_type == LLAMA_CONTEXT_TYPE_MTP ? LLM_GRAPH_TYPE_DECODER_MTP
                                                                     : LLM_GRAPH_TYPE_DEFAULT;
    params.cvec = &no_control_vector, params.loras = &adapters;
    params.mctx = memory.get();
    params.n_outputs = 1;
    params.res = result_.get();
    params.cb = [&](const llama_ubatch&, ggml_tensor* tensor, const char* name, int layer) {
        if (std::string_view(name) == "l_out") layer_outputs_[layer] = tensor;
    };
    model.build_graph(params);
    if (const ggml_tensor* rows = result_->t_inp_embd; rows && rows->op != GGML_OP_NONE)
        input_embeddings_ = model.hparams.n_embd_inp() == model.hparams.n_embd ? rows : rows->src[0];
    context.memory()->seq_rm(0, -1, -1);
}

TokenGraph::~TokenGraph() = default;

ggml_cgraph* TokenGraph::graph() const {
    return result_->get_gf();
}

const ggml_tensor* TokenGraph::logits() const {
    return result_->get_logits();
}

const ggml_tensor* TokenGraph::feature(int layer) const {
    return feature_tensor(*result_, layer, layers_);
}

const ggml_tensor* TokenGraph::layer_input(int layer) const {
    if (feature(layer)) return feature(layer);
    const auto found = layer_outputs_.find(layer - 1);
    return found == layer_outputs_.end() ? nullptr : found->second;
}

TokenGraph::Input TokenGraph::input(const ggml_tensor* tensor) const {
    for (const llm_graph_input_ptr& input : result_->inputs) {
        if (const auto* embedding = dynamic_cast<const llm_graph_input_embd*>(input.get())) {
            if (tensor == embedding->tokens) return Input::kToken;
            if (tensor == embedding->scale_rows) return Input::kEmbeddingScale;
        } else if (const auto* mtp = dynamic_cast<const llm_graph_input_embd_h*>(input.get())) {
            if (tensor == mtp->tokens) return Input::kToken;
            if (tensor == mtp->h) return Input::kMtpState;
        } else if (const auto* positions = dynamic_cast<const llm_graph_input_pos*>(input.get())) {
            // A subclass fills in other numbers.
            if (tensor == positions->pos && typeid(*positions) == typeid(llm_graph_input_pos))
                return Input::kPosition;
        } else if (const auto* outputs = dynamic_cast<const llm_graph_input_out_ids*>(input.get())) {
            if (tensor == outputs->out_ids) return Input::kOutputRows;
        } else if (const auto* temperature = dynamic_cast<const llm_graph_input_attn_temp*>(input.get())) {
            if (tensor == temperature->attn_scale) return Input::kAttentionTemperature;
        } else if (const llm_graph_input_attn_k_dsa* indexer = indexer_input(input.get())) {
            if (std::ranges::count(indexer->self_k_rot_lid, tensor)) return Input::kHadamardMatrix;
        }
    }
    return Input::kUnknown;
}

float TokenGraph::embedding_scale() const {
    for (const llm_graph_input_ptr& input : result_->inputs) {
        const auto* embedding = dynamic_cast<const llm_graph_input_embd*>(input.get());
        if (embedding && embedding->scale_rows) return embedding->scale_tok;
    }
    return 1;
}

// llama.cpp's own code fills them in, as for a batch that has every position.
std::vector<float> TokenGraph::attention_temperatures(int positions) const {
    const ggml_context_ptr context(ggml_init({ggml_tensor_overhead(), nullptr, /*no_alloc=*/true}));
    ggml_tensor* table = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, positions);
    const ggml_backend_buffer_ptr buffer(
        ggml_backend_alloc_ctx_tensors_from_buft(context.get(), ggml_backend_cpu_buffer_type()));
    if (!buffer) throw std::bad_alloc();
    std::vector<llama_pos> all(positions);
    std::iota(all.begin(), all.end(), 0);
    llama_ubatch batch{};
    batch.n_tokens = positions;
    batch.pos = all.data();
    for (const llm_graph_input_ptr& input : result_->inputs) {
        if (const auto* original = dynamic_cast<const llm_graph_input_attn_temp*>(input.get())) {
            llm_graph_input_attn_temp copy = *original;
            copy.attn_scale = table;
            copy.set_input(&batch);
        }
    }
    const float* values = static_cast<const float*>(table->data);
    return {values, values + positions};
}

}  // namespace pydflash
