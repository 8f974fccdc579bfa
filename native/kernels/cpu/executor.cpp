#include "kernels/cpu/executor.h"

#include <algorithm>

namespace pydflash {

// calloc() leaves the pages that no pass reaches untouched.
Memory CpuExecutor::allocate(size_t bytes) {
    const Memory block(std::calloc(bytes + 64, 1), std::free);
    if (!block) throw OutOfMemory("could not allocate " + std::to_string(bytes >> 20) + " MiB on the host");
    return {block, reinterpret_cast<void*>(GGML_PAD(reinterpret_cast<uintptr_t>(block.get()), 64))};
}

void CpuExecutor::upload(void* to, const void* from, size_t bytes) {
    std::copy_n(static_cast<const uint8_t*>(from), bytes, static_cast<uint8_t*>(to));
}

void CpuExecutor::copy_rows(float* to, const float* from, int width, std::span<const RowCopy> copies) {
    const size_t stride = width;
    for (const RowCopy& copy : copies) std::copy_n(from + copy.from * stride, width, to + copy.to * stride);
}

std::function<double()> CpuExecutor::timed(const std::function<void()>& work) {
    work();
    return nullptr;
}

int cpu_activation_format(ggml_type type, CpuTraits traits) {
    if (type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16 || type == GGML_TYPE_F8_E4M3)
        return kFloatActivations;
    if (type == kScreenType) return kByteActivations;
    const ggml_type rounded = traits(type)->vec_dot_type;
#ifndef __x86_64__
    // Only ggml has kernels with this CPU's integer dot products. But its Q8_1 keeps sums in float16, which
    // overflow.
    if (rounded != GGML_TYPE_Q8_1) return kGgmlActivations + rounded;
#endif
    return best_kernels().multiplies_bytes(type) ? kByteActivations : kGgmlActivations + rounded;
}

}  // namespace pydflash
