#include "bindings/bindings.h"
#include "pydflash/tree.h"

namespace pydflash {

void bind_trees(nb::module_& m) {
    using Floats = std::vector<float>;
    using Tokens = std::vector<int32_t>;

    nb::class_<TreeScores::Child>(m, "Child")
        .def_ro("logprob", &TreeScores::Child::logprob)
        .def_ro("token", &TreeScores::Child::token);
    nb::class_<TreeScores>(m, "TreeScores")
        .def(nb::init<int32_t, int, const Tokens&, const Floats&, const Floats&>(), "anchor"_a, "k"_a,
             "ids"_a, "logits"_a, "pairs"_a)
        .def_ro("anchor", &TreeScores::anchor)
        .def_ro("positions", &TreeScores::positions)
        .def_ro("k", &TreeScores::k)
        .def_ro("ids", &TreeScores::ids)
        .def_rw("normalized", &TreeScores::normalized)
        .def(
            "topk",
            [](const TreeScores& self, const Tokens& prefix, int depth) { return self.topk(prefix, depth); },
            "prefix"_a, "next_depth"_a);

    nb::class_<Tree>(m, "Tree")
        .def(nb::init<int32_t>(), "anchor"_a)
        .def_ro("tokens", &Tree::tokens)
        .def_ro("parents", &Tree::parents)
        .def_ro("depths", &Tree::depths)
        .def_ro("logprobs", &Tree::logprobs)
        .def("add", &Tree::add, "parent"_a, "token"_a, "logprob"_a = 0.0f)
        .def("mask", [](const Tree& self) {
            const std::vector<uint8_t> cells = self.mask();
            return nb::bytes(cells.data(), cells.size());
        });

    m.def(
        "build_tree",
        [](const TreeScores& scores, int budget, bool chain_seed, float threshold) {
            return build_tree(scores, {budget, chain_seed, threshold});
        },
        "scores"_a, "budget"_a, "chain_seed"_a, "threshold"_a, WithoutGil());
    m.def("sample_token", &sample_token, "logits"_a, "temperature"_a, "seed"_a, "position"_a, WithoutGil());
    m.def(
        "reconstruct_indices_from_tree_mask",
        [](const Array& mask, const Array& lengths, const std::vector<Array>& out, uintptr_t stream) {
            reconstruct_indices_from_tree_mask(mask, lengths, {out.at(0), out.at(1), out.at(2), out.at(3)},
                                               reinterpret_cast<void*>(stream));
        },
        "mask"_a, "verified_seq_len"_a, "out"_a, "stream"_a, WithoutGil());
}

}  // namespace pydflash
