// What tests change so that a generator does not depend on the machine. Generators read it when they load.
#pragma once

#include <functional>

namespace pydflash {

struct TestHooks {
    std::function<double()> clock;  // seconds, in place of the steady clock
    bool fixed_shapes = false;      // pads stock passes on the CPU as on a GPU
};

inline TestHooks& test_hooks() {
    static TestHooks hooks;
    return hooks;
}

}  // namespace pydflash
