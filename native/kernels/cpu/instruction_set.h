#pragma once

namespace pydflash {

enum class InstructionSet { kBase, kAvx2, kAvxVnni, kAvx512 };

// The best that this CPU runs. PYDFLASH_CPU_KERNELS=base, avx2 or avx-vnni asks for less.
InstructionSet instruction_set();
const char* instruction_set_name();

}  // namespace pydflash
