#include "core/test_hooks.h"

namespace pydflash {

TestHooks& test_hooks() {
    static TestHooks hooks;
    return hooks;
}

}  // namespace pydflash
