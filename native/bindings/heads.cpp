#include "bindings/bindings.h"
#include "speculation/backbone/array_backbone.h"
#include "speculation/drafters/draft_file.h"

namespace pydflash {
namespace {

using A = const Array&;
using Type = const std::optional<std::string>&;

void bind_common(nb::module_& m) {
    m.attr("MAX_CACHED_GRAPHS") = kMaxCachedGraphs;
    nb::enum_<Placement::Path>(m, "Path")
        .value("auto", Placement::kAuto)
        .value("fused", Placement::kFused)
        .value("ggml", Placement::kGgml);
    nb::class_<Shard>(m, "Shard")
        .def(
            "__init__",
            [](Shard* self, int start, int stop,
               nb::typed<nb::callable, void(Array, Array, Array)> exchange) {
                new (self) Shard{start, stop, Callback<void>(exchange)};
            },
            "start"_a, "stop"_a, "exchange"_a);
    nb::class_<Placement>(m, "Placement")
        .def(nb::init<std::string, Placement::Path, int, std::optional<Shard>>(), "device"_a, "path"_a,
             "n_threads"_a, "shard"_a.none());
    nb::class_<LogitScale>(m, "LogitScale")
        .def(nb::init<float, std::optional<float>>(), "output_multiplier"_a, "soft_cap"_a.none());
    nb::class_<Stream>(m, "Stream")
        .def(
            "__init__",
            [](Stream* self, uintptr_t handle, bool check_ids) {
                new (self) Stream{reinterpret_cast<void*>(handle), nullptr, check_ids};
            },
            "handle"_a, "check_ids"_a);

    nb::class_<Head>(m, "Head")
        .def("device", [](const Head& self) { return self.device().name; })
        .def("fused", &Head::fused)
        .def("screen_bytes", &Head::screen_bytes)
        .def("weight_bytes", &Head::weight_bytes, WithoutGil())
        .def("scratch_bytes", &Head::scratch_bytes, WithoutGil())
        .def("cached_graphs", &Head::cached_graphs, WithoutGil())
        .def("generation", &Head::generation, WithoutGil())
        .def("parked", &Head::parked, WithoutGil())
        .def("invalidate", &Head::invalidate, WithoutGil())
        .def("park", &Head::park, WithoutGil())
        .def("unpark", &Head::unpark, WithoutGil());
}

void bind_selector(nb::module_& m) {
    nb::class_<Selector, Head> selector(m, "Selector");
    nb::class_<Selector::Weights>(selector, "Weights").def(nb::init<A, A, A, A>());
    nb::class_<Selector::Options>(selector, "Options")
        .def(
            "__init__",
            [](Selector::Options* self, const LogitScale& scale, int top_k, Type head, Type codebook,
               bool screen) {
                new (self) Selector::Options{scale, top_k, parse_optional_type(head),
                                             parse_optional_type(codebook), screen};
            },
            "scale"_a, "top_k"_a, "head_type"_a.none(), "codebook_type"_a.none(), "screen"_a);
    nb::class_<Selector::Inputs>(selector, "Inputs").def(nb::init<A, A, A, A, A, A>());
    nb::class_<Selector::Chains>(selector, "Chains").def(nb::init<A, A, A>());
    nb::class_<Selector::Candidates>(selector, "Candidates").def(nb::init<A, A, A, A, A>());
    selector
        .def(nb::init<const Selector::Weights&, const Selector::Options&, const Placement&>(), WithoutGil())
        .def_static("load",
                    [](nb::handle target, nb::handle draft, const Selector::Options& options,
                       const Placement& placement) {
                        const std::string paths[] = {from_path(target), from_path(draft)};
                        const GilReleased released;
                        return load_selector(paths[0], paths[1], options, placement);
                    })
        .def_static(
            "load_with_head",
            [](A lm_head, nb::handle draft, const Selector::Options& options, const Placement& placement) {
                const std::string path = from_path(draft);
                const GilReleased released;
                return load_selector(lm_head, path, options, placement);
            })
        .def_prop_ro("top_k", &Selector::top_k)
        .def_prop_ro("rank", &Selector::rank)
        .def_prop_ro("hidden_size", &Selector::hidden_size)
        .def_prop_ro("vocab_size", &Selector::vocab_size)
        .def_prop_ro("head_type",
                     [](const Selector& self) {
                         return self.head_type() ? std::optional(type_name(*self.head_type())) : std::nullopt;
                     })
        .def("select_chains", &Selector::select_chains, WithoutGil())
        .def("score_candidates", &Selector::score_candidates, WithoutGil())
        .def("read_codebook", &Selector::read_codebook, WithoutGil());
}

void bind_markov(nb::module_& m) {
    nb::class_<MarkovChain, Head> markov(m, "MarkovChain");
    nb::class_<MarkovChain::Weights>(markov, "Weights").def(nb::init<A, A, A, A, A, A, A>());
    nb::class_<MarkovChain::Inputs>(markov, "Inputs").def(nb::init<A, A, A, A, A, A, A, A, A, int>());
    nb::class_<MarkovChain::Steps>(markov, "Steps").def(nb::init<A, A>());
    markov
        .def(
            "__init__",
            [](MarkovChain* self, const MarkovChain::Weights& weights, const LogitScale& scale, Type w2_type,
               const Placement& placement) {
                new (self) MarkovChain(weights, {scale, parse_optional_type(w2_type)}, placement);
            },
            "weights"_a, "scale"_a, "w2_type"_a.none(), "placement"_a, WithoutGil())
        .def_static(
            "load",
            [](nb::handle draft, Type w2_type, const Placement& placement) {
                const std::string path = from_path(draft);
                const GilReleased released;
                return load_markov(path, parse_optional_type(w2_type), placement);
            },
            "draft"_a, "w2_type"_a.none(), "placement"_a)
        .def_prop_ro("rank", &MarkovChain::rank)
        .def("run", &MarkovChain::run, WithoutGil())
        .def("score_candidates", &MarkovChain::score_candidates, WithoutGil());
}

void bind_arctic(nb::module_& m) {
    using Arctic = ArcticSpeculator;
    nb::class_<Arctic, Head> arctic(m, "ArcticSpeculator");
    nb::class_<Arctic::Options>(arctic, "Options")
        .def(
            "__init__",
            [](Arctic::Options* self, Type head, bool always, bool lstm, int n_predict, bool scale_input) {
                new (self) Arctic::Options{lstm, n_predict, scale_input, parse_optional_type(head), always};
            },
            "head_type"_a.none(), "always_quantized"_a, "lstm"_a = false, "n_predict"_a = 1,
            "scale_input"_a = false);
    arctic.def(nb::init<const Arctic::Weights&, const Arctic::Options&, const Placement&>(), WithoutGil())
        .def_static("load",
                    [](nb::handle path, const Arctic::Options& options, const Placement& placement) {
                        const std::string name = from_path(path);
                        const GilReleased released;
                        return load_arctic(name, options, placement);
                    })
        .def_prop_ro("n_predict", &Arctic::n_predict)
        .def_prop_ro("hidden_size", &Arctic::hidden_size)
        .def_prop_ro("vocab_size", &Arctic::vocab_size)
        .def("propose", &Arctic::propose, WithoutGil());
}

void bind_backbone(nb::module_& m) {
    using B = ArrayBackbone;
    nb::class_<B>(m, "Backbone")
        .def("__init__",
             [](B* self, nb::handle path, A embedding, const std::string& device, int n_ctx, int slots) {
                 const DraftFile file(from_path(path));
                 require<ModelError>(file.backbone.has_value(), file.path, " has no backbone");
                 new (self) B(*file.backbone, file.path, embedding, find_device(device), n_ctx, slots);
             })
        .def_prop_ro("device", [](const B& self) { return self.device().name; })
        .def_prop_ro("cache_bytes", &B::cache_bytes)
        .def_prop_ro("block_size", [](const B& self) { return self.model().block; })
        .def_prop_ro("hidden_size", [](const B& self) { return self.model().hidden; })
        .def_prop_ro("feature_layers", [](const B& self) { return self.model().target_layers; })
        .def_prop_ro("sample_from_anchor", [](const B& self) { return self.model().sample_from_anchor; })
        .def("length", &B::length, WithoutGil())
        .def("append", &B::append, WithoutGil())
        .def("rewind", &B::rewind, WithoutGil())
        .def("blocks", &B::blocks, WithoutGil());
}

}  // namespace

void bind_heads(nb::module_& m) {
    bind_common(m);
    bind_selector(m);
    bind_markov(m);
    bind_arctic(m);
    bind_backbone(m);
}

}  // namespace pydflash
