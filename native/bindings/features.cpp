#include "bindings/bindings.h"
#include "engine/feature_reader.h"

namespace pydflash {

void bind_features(nb::module_& m) {
    using F = FeatureReader;
    nb::class_<F>(m, "FeatureReader")
        .def(
            "__init__",
            [](F* self, nb::handle target, const TargetOptions& options, const std::vector<int>& layers,
               bool dry_run) {
                const std::string path = from_path(target);
                const GilReleased released;
                new (self) F(path, options, layers, dry_run);
            },
            "target"_a, "options"_a, "layers"_a, "dry_run"_a = false)
        .def_prop_ro("layers", [](const F& self) { return self.model().layers(); })
        .def_prop_ro("hidden_size", [](const F& self) { return self.model().hidden_size(); })
        .def_prop_ro("vocab_size", [](const F& self) { return self.model().vocab_size(); })
        .def_prop_ro("trained_context", [](const F& self) { return self.model().trained_context(); })
        .def_prop_ro("embedding_scale", [](const F& self) { return self.model().embedding_scale(); })
        .def_prop_ro("device_bytes", &F::device_bytes)
        .def_prop_ro("on_host", &F::on_host)
        .def("read", &F::read, "texts"_a, "out"_a, WithoutGil())
        .def("logits_after", &F::logits_after, "token"_a, WithoutGil());
}

}  // namespace pydflash
