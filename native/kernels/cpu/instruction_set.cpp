#include "kernels/cpu/instruction_set.h"

#include <strings.h>

#include <cstdlib>
#include <iterator>

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr const char* kNames[] = {"base", "avx2", "avx-vnni", "avx512", "avx512-vnni"};

bool runs(InstructionSet set) {
    using enum InstructionSet;
    switch (set) {
        case kBase: return true;
#ifdef __x86_64__
        case kAvx2: return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
        case kAvxVnni: return runs(kAvx2) && __builtin_cpu_supports("avxvnni");
        case kAvx512: return __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
        case kAvx512Vnni: return runs(kAvx512) && __builtin_cpu_supports("avx512vnni");
#endif
        default: return false;
    }
}

InstructionSet choose() {
    int index = std::size(kNames) - 1;
    if (const char* limit = getenv("PYDFLASH_CPU_KERNELS"); limit && *limit) {
        while (index >= 0 && strcasecmp(limit, kNames[index])) index--;
        require(index >= 0, "PYDFLASH_CPU_KERNELS must be base, avx2, avx-vnni, avx512 or avx512-vnni, not '",
                limit, "'");
    }
    while (!runs(static_cast<InstructionSet>(index))) index--;
    return static_cast<InstructionSet>(index);
}

}  // namespace

InstructionSet instruction_set() {
    static const InstructionSet chosen = choose();
    return chosen;
}

const char* instruction_set_name() {
    return kNames[static_cast<int>(instruction_set())];
}

}  // namespace pydflash
