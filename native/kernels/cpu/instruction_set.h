#pragma once

namespace pydflash {

enum class InstructionSet { kBase, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni };

// The best that this CPU runs. PYDFLASH_CPU_KERNELS may name a lesser one.
InstructionSet instruction_set();
const char* instruction_set_name();

}  // namespace pydflash
