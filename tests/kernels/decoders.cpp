// Without arguments, lists the types that ggml decodes, with the bytes of 256 weights and whether the GPU's
// matmul has a decoder. Given a name, reads one row from standard input and writes it as floats twice: by
// ggml, then by that decoder.
#include <cstdio>
#include <vector>

#include "kernels/cuda/quants/all.cuh"

using namespace pydflash::cuda;

constexpr int kWeights = 1 << 15;

template <class D>
void decode_row(const uint8_t* row, float* out) {
    uint8_t* table = shared_memory + 48;
    if constexpr (table_bytes<D>() > 0) {
        for (int thread = 0; thread < 96; thread++) D::fill_table(table, thread, 96);
    }
    for (int chunk = 0; chunk < kWeights / 256; chunk++, row += 4 / D::kBlockSlabs * D::kBlockBytes) {
        float unit = 1;
        if constexpr (requires { D::unit(row); }) unit = D::unit(row);
        for (int piece = 0; piece < 16; piece++) {
            const int slab = piece / 4, t = piece % 4, inner = slab % D::kBlockSlabs;
            Pairs w;
            decode_slab<D>(row, slab, t, w, table);
            for (int i = 0; i < 16; i++) {
                const uint16_t bits = w[i / 2] >> 16 * (i % 2);
                const float value =
                    D::kType == GGML_TYPE_BF16 ? ggml_bf16_to_fp32({bits}) : ggml_fp16_to_fp32(bits);
                const int run = 256 * chunk + kSlab * (slab - inner) + D::run(inner, t, i / 8);
                out[run + place_in_run<D>(i % 8)] = value * unit;
            }
        }
    }
}

int main(int argc, char** argv) {
    for (int id = 0; id < GGML_TYPE_COUNT; id++) {
        const auto type = static_cast<ggml_type>(id);
        const ggml_type_traits& traits = *ggml_get_type_traits(type);
        if (!traits.to_float) continue;
        if (argc == 1) {
            bool found = false;
            with_matmul_decoder(type, [&](auto decoder) { found = decltype(decoder)::kType == type; });
            printf("%s %zu %d\n", traits.type_name, ggml_row_size(type, 256), found);
        } else if (!strcmp(argv[1], traits.type_name)) {
            with_matmul_decoder(type, [&](auto decoder) {
                using D = decltype(decoder);
                alignas(32) static uint8_t bytes[2 * kWeights + 32];
                uint8_t* row = bytes + D::kAlign;  // no better aligned than it must be
                if (fread(row, ggml_row_size(type, kWeights), 1, stdin) != 1) exit(1);
                std::vector<float> out(2 * kWeights, NAN);
                traits.to_float(row, out.data(), kWeights);
                decode_row<D>(row, out.data() + kWeights);
                fwrite(out.data(), sizeof(float), out.size(), stdout);
            });
        }
    }
}
