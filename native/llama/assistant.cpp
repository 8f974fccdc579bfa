#include "llama/assistant.h"

#include <llama-context.h>
#include <llama-model.h>

#include "compile/schedule.h"
#include "core/checks.h"
#include "llama/importer.h"
#include "llama/op_parameters.h"

namespace pydflash {

// llama.cpp gives its sliding layers the cache of the target's last layer but one, and the others the last's.
void AssistantPass::check_fit(const TargetModel& model, const TargetModel& target) {
    const auto expect = [&](bool fits, const auto&... problem) {
        require<ModelError>(fits, model.path(), " does not fit the target: ", problem...);
    };
    const llama_hparams &own = model.get()->hparams, &other = target.get()->hparams;
    expect(target.get()->arch == LLM_ARCH_GEMMA4, "it is an assistant for gemma4, but the target is ",
           target.get()->arch_name());
    expect(model.hidden_size() == target.hidden_size(), "it is for a hidden size of ", model.hidden_size(),
           ", but the target's is ", target.hidden_size());
    expect(model.window() == target.window(), "its sliding window is ", model.window(),
           ", but the target's is ", target.window());
    for (uint32_t layer = 0; layer < own.n_layer_nextn; layer++) {
        const int read = target.layers() - (own.is_swa(layer) ? 2 : 1);
        expect(own.is_swa(layer) == other.is_swa(read) && own.n_head_kv(layer) == other.n_head_kv(read) &&
                   own.n_embd_head_k(layer) == other.n_embd_head_k(read),
               "its layer ", layer, " has other keys than the target's layer ", read, ", which it reads");
    }
}

AssistantPass::AssistantPass(const TargetModel& model, const TargetModel& target_model,
                             const TargetContext& target, int max_rows)
    : model_(model),
      target_(target),
      executor_(target_model.executor()),
      width_(model.hidden_size()),
      max_rows_(std::min(max_rows, kMaxPassRows)) {
    const llama_context_params& params = target.llama_context().params;
    TargetOptions options{.n_ctx = target.n_ctx(),
                          .n_parallel = static_cast<int>(params.n_seq_max),
                          .max_tree_budget = 0,
                          .n_batch = max_rows_,
                          .cache_type_k = params.type_k,
                          .cache_type_v = params.type_v,
                          .kv_offload = params.offload_kqv};
    if (fused()) {
        try {
            compile(target_model, options);
        } catch (const Unsupported& reason) {
            throw ModelError(
                concat(model.path(), " cannot draft beside the target's kernels, since ", reason.what()));
        }
        return;
    }
    const Features features{
        .layers = {Features::kMtpState}, .newest_only = true, .mtp_input = [this](int, int, int row) {
            return Features::MtpInput{rows_[row].state};
        }};
    context_.emplace(model, options, features, LlamaContext::kFallback, &target.llama_context());
    for (const auto& [buffer_type, parts] : context_->get()->memory_breakdown())
        scratch_bytes_ += parts.compute;
}

// llama.cpp describes this model only beside a context of the target's, so a small one is made for that.
void AssistantPass::compile(const TargetModel& target_model, TargetOptions options) {
    options.n_ctx = 2;
    options.n_parallel = 1;
    const LlamaContext stand_in(target_model, options, {}, LlamaContext::kFused);
    const LlamaContext context(model_, options, {}, LlamaContext::kFused, &stand_in);
    const TokenGraph source(context);
    const MemoryParts described(context, *executor_);
    const auto floats = [&](size_t width) {
        scratch_bytes_ += sizeof(float) * max_rows_ * width;
        return executor_->allocate(model_.dry_run() ? 0 : sizeof(float) * max_rows_ * width);
    };
    inputs_ = floats(width_);
    outputs_ = floats(width_);
    logits_ = floats(model_.vocab_size());

    RowGraph graph(*executor_, target_.n_ctx());
    Importer importer(model_, model_.layer_ranges().at(0), source, described, graph);
    importer.mtp_state = graph.input(static_cast<float*>(inputs_.get()), width_);
    importer.borrowed = target_.memory();
    graph.output(importer.value(source.logits()), static_cast<float*>(logits_.get()), model_.vocab_size(),
                 false);
    graph.output(importer.value(source.feature(Features::kMtpState)), static_cast<float*>(outputs_.get()),
                 width_, false);
    require_known_parameters(source.graph());
    if (model_.dry_run()) {
        scratch_bytes_ += scratch_bytes_of(std::move(graph), max_rows_, max_rows_);
        return;
    }
    pass_.emplace(executor_, schedule(std::move(graph), max_rows_, max_rows_));
    scratch_bytes_ += pass_->scheduled().scratch_bytes;
}

void AssistantPass::run(std::span<const Row> rows, int best) {
    rows_ = rows;
    if (fused()) return run_fused(rows, best);
    std::vector<LlamaContext::Row> batch;
    std::vector<int> places;
    for (const Row& row : rows) {
        places.push_back(batch.size());
        batch.push_back(
            {row.token, static_cast<int>(target_.tokens(row.slot).size()), row.slot, places.back()});
    }
    context_->decode(batch, /*with_logits=*/true);
    const float* states = context_->features(places).data;
    states_.assign(states, states + rows.size() * width_);
}

void AssistantPass::run_fused(std::span<const Row> rows, int best) {
    std::vector<Pass::Sequence> sequences;
    std::vector<float> inputs;
    for (const Row& row : rows) {
        const int length = target_.tokens(row.slot).size();
        Pass::Sequence& sequence =
            sequences.emplace_back(Pass::Sequence{row.slot, length, row.slot, {row.token}, {0}});
        sequence.inputs = {{.rope = {length}, .visible_end = {length, length}}};
        for (int cache = 0; cache < kMaxCaches; cache++)
            sequence.oldest[cache] = target_.memory()->tables[cache].oldest(row.slot);
        inputs.insert(inputs.end(), row.state, row.state + width_);
    }
    executor_->upload(inputs_.get(), inputs.data(), inputs.size() * sizeof(float));
    pass_->run(sequences);
    best_ = executor_->best(static_cast<float*>(logits_.get()), rows.size(), model_.vocab_size(),
                            std::min(best, model_.vocab_size()));
    const float* states = executor_->fetch(static_cast<float*>(outputs_.get()), inputs.size());
    states_.assign(states, states + inputs.size());
}

Logits AssistantPass::logits(int row) const {
    if (!fused()) return {{}, [this, row] { return context_->logits(row); }};
    const size_t vocab = model_.vocab_size(), count = best_.size() / rows_.size();
    return {best_.subspan(row * count, count),
            [=, this] { return executor_->fetch(static_cast<float*>(logits_.get()) + row * vocab, vocab); }};
}

}  // namespace pydflash
