#include "core/checks.h"
#include "core/threads.h"
#include "kernels/cpu/executor.h"
#include "pydflash/tree.h"
#include "runtime/backends.h"
#include "runtime/call.h"

namespace pydflash {

void reconstruct_indices_from_tree_mask(const Array& mask, const Array& verified_seq_len,
                                        const TreeLinks& out, void* stream) {
    expect_contiguous(mask, "mask", Elements::kBytes,
                      {kAny, kAny, mask.shape.size() == 3 ? mask.shape[1] : kAny});
    const int64_t trees = mask.shape[0],
                  nodes = in_range("the number of nodes", mask.shape[1], 1, kMaxTreeNodes);
    const auto check = [&](const Array& array, const char* name, Elements elements,
                           std::vector<int64_t> shape) {
        expect_contiguous(array, name, elements, shape);
        require(array.gpu == mask.gpu, name, " must be on the same device as mask");
        return array.as<int64_t>();
    };
    check(verified_seq_len, "verified_seq_len", Elements::kIntegers, {trees});
    const TreeIndices args{
        mask.as<uint8_t>(),
        ints_of(verified_seq_len),
        static_cast<int>(trees),
        static_cast<int>(nodes),
        check(out.positions, "positions", Elements::kInt64, {trees, nodes}),
        check(out.retrive_index, "retrive_index", Elements::kInt64, {trees, nodes}),
        check(out.retrive_next_token, "retrive_next_token", Elements::kInt64, {trees, nodes}),
        check(out.retrive_next_sibling, "retrive_next_sibling", Elements::kInt64, {trees, nodes})};
    if (trees == 0) return;
    if (mask.gpu == Array::kHost) return cpu_tree_indices(args, default_threads());
    const Device& device = find_device(concat("cuda:", mask.gpu));
    cuda_library().tree_indices(device.cuda, args, stream);
}

}  // namespace pydflash
