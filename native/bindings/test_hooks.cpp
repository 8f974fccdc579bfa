// For the tests alone. They set hooks while no generator runs, and take them off before Python exits.
#include "core/test_hooks.h"

#include "bindings/bindings.h"

namespace pydflash {

void bind_test_hooks(nb::module_& m) {
    using Hook = std::optional<nb::callable>;
    m.def(
        "_set_test_hooks",
        [](const Hook& clock, bool fixed_shapes, std::optional<bool> tiles, const Hook& on_logits) {
            TestHooks& hooks = test_hooks() = {.fixed_shapes = fixed_shapes, .tiles = tiles};
            if (clock) hooks.clock = Callback<double>(*clock);
            if (on_logits) hooks.on_logits = Callback<void>(*on_logits);
        },
        nb::kw_only(), "clock"_a = nb::none(), "fixed_shapes"_a = false, "tiles"_a = nb::none(),
        "on_logits"_a = nb::none());
}

}  // namespace pydflash
