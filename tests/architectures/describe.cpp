// Asks llama.cpp what a tiny model of each architecture looks like.
//
//   describe keys FOLDER   writes a GGUF file of keys alone for each model of llama.cpp's own tests
//   describe tensors FILE CPU_BACKEND
//                          prints the name and the shape of each tensor that such keys call for
#include <gguf.h>
#include <llama-cpp.h>
#include <llama-ext.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "ggml-cpp.h"
#include "test_models.h"  // which models.py cuts out of llama.cpp's tests

static void write_keys(const std::string& folder) {
    for (llm_arch arch : llama_arch_all()) {
        for (bool moe : {false, true}) {
            if (arch == LLM_ARCH_UNKNOWN || (moe ? !moe_implemented(arch) : moe_mandatory(arch))) continue;
            const std::string path = folder + "/" + llama_arch_name(arch) + (moe ? "+moe" : "") + ".gguf";
            const gguf_context_ptr keys(gguf_init_empty());
            gguf_set_kv(keys.get(), get_gguf_ctx(arch, moe).get());
            gguf_write_to_file(keys.get(), path.c_str(), /*only_meta=*/true);
        }
    }
}

static void print_tensor(ggml_tensor* tensor, void*) {
    printf("%s", tensor->name);
    for (int axis = ggml_n_dims(tensor) - 1; axis >= 0; axis--) printf(" %ld", long{tensor->ne[axis]});
    printf("\n");
}

int main(int, char** argv) {
    if (std::string(argv[1]) == "keys") {
        write_keys(argv[2]);
        return 0;
    }
    ggml_backend_load(argv[3]);
    llama_model_params params = llama_model_default_params();
    params.use_extra_bufts = false;
    params.load_mtp = true;
    const gguf_context_ptr keys(gguf_init_from_file(argv[2], {}));
    return !llama_model_ptr(llama_model_init_from_user(keys.get(), print_tensor, nullptr, params));
}
