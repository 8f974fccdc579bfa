#pragma once

#include <chrono>

#include "core/test_hooks.h"

namespace pydflash {

class Stopwatch {
public:
    double seconds() const { return now() - start_; }

private:
    static double now() {
        if (test_hooks().clock) return test_hooks().clock();
        return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
    }

    double start_ = now();
};

}  // namespace pydflash
