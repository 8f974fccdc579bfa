#include "kernels/cpu/instruction_set.h"

#include <cstdlib>
#include <string_view>

namespace pydflash {

InstructionSet instruction_set() {
    using enum InstructionSet;
#ifdef __x86_64__
    static const InstructionSet best = [] {
        const std::string_view limit = getenv("PYDFLASH_CPU_KERNELS") ? getenv("PYDFLASH_CPU_KERNELS") : "";
        if (limit == "base" || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
            return kBase;
        if (limit == "avx2") return kAvx2;
        if (limit != "avx-vnni" && __builtin_cpu_supports("avx512vnni") &&
            __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
            return kAvx512;
        return __builtin_cpu_supports("avxvnni") ? kAvxVnni : kAvx2;
    }();
    return best;
#else
    return kBase;
#endif
}

const char* instruction_set_name() {
    constexpr const char* kNames[] = {"base", "avx2", "avx-vnni", "avx512"};
    return kNames[static_cast<int>(instruction_set())];
}

}  // namespace pydflash
