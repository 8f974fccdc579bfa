#include "core/test_hooks.h"

namespace pydflash {

TestHooks pydflash_test_hooks;

}  // namespace pydflash
