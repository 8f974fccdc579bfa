#include "pydflash/models.h"

#include <nanobind/stl/string_view.h>

#include "bindings/bindings.h"
#include "speculation/drafters/drafter.h"
#include "speculation/drafters/kind.h"

namespace pydflash {

void bind_models(nb::module_& m) {
    nb::class_<DrafterKind>(m, "DrafterKind")
        .def_ro("name", &DrafterKind::name)
        .def_ro("architecture", &DrafterKind::architecture)
        .def_ro("spec_type", &DrafterKind::spec_type);
    m.def("drafter_kinds", [] {
        std::vector<DrafterKind> kinds;
        for (const DrafterKind* kind : drafter_kinds()) kinds.push_back(*kind);
        return kinds;
    });

    nb::class_<DraftDescription>(m, "DraftDescription")
        .def_ro("kind", &DraftDescription::kind)
        .def_ro("layers", &DraftDescription::layers)
        .def_ro("hidden_size", &DraftDescription::hidden_size)
        .def_ro("vocab_size", &DraftDescription::vocab_size);
    m.def("describe_draft", [](nb::handle path) { return describe_draft(from_path(path)); }, "path"_a);
    m.def("check_target", [](nb::handle path) { check_target(from_path(path)); }, "path"_a);

    m.def("host_memory", &host_memory);
    m.def(
        "drafts_with_own_mtp",
        [](nb::handle target, const TargetOptions& options) {
            DraftOptions draft;
            choose_own_mtp(from_path(target), draft, options);
            return !draft.path.empty();
        },
        "target"_a, "options"_a);
    m.def(
        "fitted",
        [](nb::handle target, nb::handle draft, const TargetOptions& options) {
            return fitted(from_path(target), {from_path(draft)}, options);
        },
        "target"_a, "draft"_a, "options"_a);

    // A problem may quote a path, so it crosses as bytes.
    nb::class_<DryRun>(m, "DryRun")
        .def_prop_ro("problems",
                     [](const DryRun& self) {
                         std::vector<nb::bytes> problems;
                         for (const std::string& problem : self.problems)
                             problems.push_back(to_bytes(problem));
                         return problems;
                     })
        .def_ro("n_ctx", &DryRun::n_ctx)
        .def_ro("n_ctx_pool", &DryRun::n_ctx_pool)
        .def_ro("target_cache_bytes", &DryRun::target_cache_bytes)
        .def_ro("draft_cache_bytes", &DryRun::draft_cache_bytes)
        .def_ro("scratch_bytes", &DryRun::scratch_bytes)
        .def_ro("kernels", &DryRun::kernels)
        .def_ro("inexact_reason", &DryRun::inexact_reason);
    m.def(
        "dry_run",
        [](nb::handle target, nb::handle draft, const TargetOptions& options) {
            const std::string target_path = from_path(target), draft_path = from_path(draft);
            const GilReleased released;
            return dry_run(target_path, draft_path, options);
        },
        "target"_a, "draft"_a, "options"_a);
}

}  // namespace pydflash
