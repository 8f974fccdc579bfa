// Without arguments, lists the name of each type, and whether ggml and we decode it. Given a name and an
// offset from an aligned address, reads one row from standard input and writes it as floats twice: by ggml,
// then by us.
#include "kernels/any_type.h"

#include <cstdio>
#include <cstdlib>

int main(int argc, char** argv) {
    for (int id = 0; id < GGML_TYPE_COUNT; id++) {
        const auto type = static_cast<ggml_type>(id);
        const ggml_type_traits& traits = *ggml_get_type_traits(type);
        if (!traits.blck_size) continue;
        if (argc == 1) {
            printf("%s %d %d\n", traits.type_name, traits.to_float || type == GGML_TYPE_F32,
                   pydflash::decodes(type));
        } else if (!strcmp(argv[1], traits.type_name)) {
            constexpr int kWeights = 1 << 16;
            alignas(16) static uint8_t bytes[4 * kWeights + 16];
            static float out[2][kWeights];
            uint8_t* row = bytes + atoi(argv[2]);
            if (fread(row, ggml_row_size(type, kWeights), 1, stdin) != 1) return 1;
            if (type == GGML_TYPE_F32)
                memcpy(out[0], row, sizeof(out[0]));
            else
                traits.to_float(row, out[0], kWeights);
            for (int first = 0; first < kWeights; first += 8)
                pydflash::decode_eight(type, row, first, out[1] + first);
            fwrite(out, sizeof(out), 1, stdout);
        }
    }
}
