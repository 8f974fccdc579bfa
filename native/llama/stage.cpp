#include "llama/stage.h"

#include "core/checks.h"
#include "llama/importer.h"

namespace pydflash {

Stage::Stage(const LlamaContext& context, const LayerRange& layers)
    : layers(layers), executor(*layers.executor), memory(context, executor), model_(context.model()) {}

float* Stage::floats(size_t rows, size_t width) {
    scratch_bytes += sizeof(float) * rows * width;
    return static_cast<float*>(
        buffers_.emplace_back(executor.allocate(model_.dry_run() ? 0 : sizeof(float) * rows * width)).get());
}

void Stage::compile(const LlamaContext& context, const TokenGraph& source, const TargetOptions& options,
                    int rows, const Stage* before) {
    RowGraph graph(executor, context.n_ctx);
    graph.max_rows = rows;
    graph.host_threads = model_.n_threads();
    Importer importer(model_, layers, source, memory, graph);
    if (!options.mmproj.empty()) {
        require<Unsupported>(source.input_embeddings(), "it takes an image's rows in a way of its own");
        importer.image_rows = image_rows.emplace(model_, executor, rows).table();
        scratch_bytes += image_rows->bytes();
    }
    if (model_.is_mtp()) {
        mtp_inputs = floats(rows, model_.hidden_size());
        importer.mtp_state = graph.input(mtp_inputs, model_.hidden_size());
    }
    if (before) take_inputs(*before, importer, rows);
    // Going layer by layer keeps the importer's recursion shallow.
    for (int layer = layers.first; layer <= layers.end && !model_.is_mtp(); layer++)
        importer.value(source.feature(layer));
    if (layers.end < model_.layers()) {
        give_outputs(source, context.wanted_features().layers, importer, graph);
    } else {
        give_results(context, source, importer, graph);
    }
    recurrent = graph.recurrent();
    left_to_ggml = importer.left_to_ggml;
    memory.find_tensors(graph);

    offload_bytes =
        plan_offload(graph, size_t{1 << 20} * std::max(0, options.moe_cache_mib), model_.dry_run());
    scratch_bytes += memory.table_bytes() + graph.constant_bytes;
    const bool snapshots =
        options.cache_ram || (options.ctx_checkpoints && (model_.recurrent() || memory.slides()));
    if (snapshots) scratch_bytes += memory.staging_bytes();
    if (model_.dry_run()) {
        scratch_bytes += scratch_bytes_of(std::move(graph), context.max_rows, rows);
        return;
    }
    pass.emplace(layers.executor, schedule(std::move(graph), context.max_rows, rows));
    scratch_bytes += pass->scheduled().scratch_bytes;
    if (snapshots) memory.expect_snapshots(options.cache_ram ? context.n_ctx : 0);
}

void Stage::take_inputs(const Stage& before, Importer& importer, int rows) {
    inputs_ = floats(rows, before.output_width_);
    for (const auto& [tensor, offset, width, count] : before.handed_)
        importer.assume(tensor, {-1, inputs_, offset, width, count, width, before.output_width_});
}

// The next layer's input goes on, and so do the features so far, since the drafter is on the last device. If
// a later layer needs more than that, its import comes upon weights that its device lacks.
void Stage::give_outputs(const TokenGraph& source, std::span<const int> feature_layers, Importer& importer,
                         RowGraph& graph) {
    require<Unsupported>(source.layer_input(layers.end),
                         "its graph cannot be cut between layers, for several GPUs");
    std::set<int> wanted = {layers.end};
    for (int layer : feature_layers) {
        if (layer != Features::kMtpState && layer < layers.end) wanted.insert(layer);
    }
    for (int layer : wanted) {
        const Value value = importer.value(source.layer_input(layer));
        handed_.push_back({source.layer_input(layer), output_width_, value.width, value.count});
        output_width_ += GGML_PAD(value.size(), 8);
    }
    outputs_ = floats(graph.max_rows, output_width_);
    if (!model_.dry_run())
        in_transit_ = executor.allocate_pinned(sizeof(float) * graph.max_rows * output_width_);
    for (const Handed& own : handed_)
        graph.output(importer.value(own.tensor), outputs_ + own.offset, output_width_,
                     /*needed_by_prefill=*/true);
}

void Stage::give_results(const LlamaContext& context, const TokenGraph& source, Importer& importer,
                         RowGraph& graph) {
    const Features& wanted = context.wanted_features();
    const int hidden = model_.hidden_size(), feature_width = wanted.layers.size() * hidden,
              vocab = model_.vocab_size();
    const Value result = importer.value(source.logits());
    require<Unsupported>(result.size() == vocab, "its head has ", result.size(), " rows for ", vocab,
                         " tokens");
    logits = floats(context.max_rows, vocab);
    features = floats(graph.max_rows, feature_width);
    graph.output(result, logits, vocab, /*needed_by_prefill=*/false);
    for (size_t i = 0; i < wanted.layers.size(); i++)
        graph.output(importer.value(source.feature(wanted.layers[i])), features + i * hidden, feature_width,
                     !wanted.newest_only);
}

// The next stage may still be at the chunk before this one, and reading `in_transit_`. This device works
// meanwhile.
void Stage::hand_over(Stage& next, int rows) {
    const size_t bytes = sizeof(float) * rows * output_width_;
    next.executor.wait();
    executor.download(in_transit_.get(), outputs_, bytes);
    executor.wait();
    next.executor.upload(next.inputs_, in_transit_.get(), bytes);
}

}  // namespace pydflash
