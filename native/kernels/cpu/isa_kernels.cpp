#include "kernels/cpu/isa_kernels.h"

#include <strings.h>

#include <cstdlib>
#include <vector>

#include "core/checks.h"

namespace pydflash {
namespace {

struct InstructionSet {
    const char* name;
    const IsaKernels* kernels;  // null if this CPU cannot run them
};

// The best comes last.
std::vector<InstructionSet> instruction_sets() {
#ifdef __x86_64__
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
    return {{"base", &base::kernels},
            {"avx2", has_avx2 ? &avx2::kernels : nullptr},
            {"avx-vnni", has_avx2 && __builtin_cpu_supports("avxvnni") ? &avx_vnni::kernels : nullptr},
            {"avx512", has_avx512 ? &avx512::kernels : nullptr},
            {"avx512-vnni",
             has_avx512 && __builtin_cpu_supports("avx512vnni") ? &avx512_vnni::kernels : nullptr}};
#else
    return {{"base", &base::kernels}, {"avx2"}, {"avx-vnni"}, {"avx512"}, {"avx512-vnni"}};
#endif
}

InstructionSet choose() {
    std::vector<InstructionSet> sets = instruction_sets();
    if (const char* limit = getenv("PYDFLASH_CPU_KERNELS"); limit && *limit) {
        while (!sets.empty() && strcasecmp(limit, sets.back().name)) sets.pop_back();
        require(!sets.empty(),
                "PYDFLASH_CPU_KERNELS must be base, avx2, avx-vnni, avx512 or avx512-vnni, not '", limit,
                "'");
    }
    while (!sets.back().kernels) sets.pop_back();
    return sets.back();
}

const InstructionSet& instruction_set() {
    static const InstructionSet chosen = choose();
    return chosen;
}

}  // namespace

const IsaKernels& best_kernels() {
    return *instruction_set().kernels;
}

const char* instruction_set_name() {
    return instruction_set().name;
}

}  // namespace pydflash
