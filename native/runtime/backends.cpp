#include "runtime/backends.h"

#include <dlfcn.h>
#include <pthread.h>
#include <strings.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/checks.h"
#include "core/forks.h"
#include "core/ggml_log.h"
#include "core/ggml_threads.h"
#include "pydflash/device.h"

namespace pydflash {
namespace {

namespace fs = std::filesystem;

// A backend must find our ggml even where the process has made another one global.
void* open_library(const fs::path& path) {
#if defined(RTLD_DEEPBIND) && !defined(__SANITIZE_ADDRESS__)
    const void* global = dlsym(dlopen(nullptr, RTLD_NOW), "ggml_init");
    if (global && global != reinterpret_cast<void*>(&ggml_init))
        return dlopen(path.c_str(), RTLD_NOW | RTLD_DEEPBIND);
#endif
    return dlopen(path.c_str(), RTLD_NOW);
}

// ggml builds a CPU backend for each instruction set, and each scores how well it suits this machine.
struct Cpu {
    void* library = nullptr;
    std::string variant;
    Device device;

    Cpu() {
        ggml_log_set(capture_log, nullptr);
        best_kernels();  // A bad PYDFLASH_CPU_KERNELS is refused here, and not inside a kernel.
        fs::path best;
        int best_score = 0;
        for (const fs::path& path : fs::directory_iterator(library_folder())) {
            if (!path.filename().string().starts_with("libpydflash-ggml-cpu")) continue;
            void* candidate = open_library(path);
            if (!candidate) continue;
            const auto rate = reinterpret_cast<int (*)()>(dlsym(candidate, "ggml_backend_score"));
            if (const int score = rate ? rate() : 1; score > best_score) {
                best = path;
                best_score = score;
                library = candidate;
            }
        }
        const ggml_backend_reg_t backend = library ? ggml_backend_load(best.c_str()) : nullptr;
        require<std::runtime_error>(backend, "no CPU backend in ", library_folder(),
                                    " loads; install pydflash again");
        install_thread_hooks(library);
        variant = best.stem().string().substr(std::size("libpydflash-ggml"));
        const ggml_backend_dev_t cpu = ggml_backend_reg_dev_get(backend, 0);
        device = {"cpu", ggml_backend_dev_description(cpu), cpu, -1, true};
    }
};

const Cpu& cpu() {
    static const Cpu loaded;
    return loaded;
}

// To load a model, even for the CPU, llama.cpp asks every device for its type, and CUDA's backend aborts if
// that happens in a forked child. So a child takes the GPUs' backends out of ggml's registry.
void unload_gpu_backends() {
    for (size_t i = ggml_backend_reg_count(); i--;) {
        const ggml_backend_reg_t backend = ggml_backend_reg_get(i);
        if (backend != ggml_backend_dev_backend_reg(cpu().device.ggml)) ggml_backend_unload(backend);
    }
}

struct Gpus {
    const CudaLibrary* kernels = nullptr;
    std::vector<Device> devices = {cpu().device};
    std::optional<std::string> problem;
    const int started_at = fork_depth();

    Gpus() {
        try {
            load_cuda();
        } catch (const std::exception& error) {
            problem = error.what();
        }
        if (const char* path = getenv("GGML_BACKEND_PATH")) load_other(path);
        pthread_atfork(nullptr, nullptr, unload_gpu_backends);
        if (kernels && devices.size() > 1) skip_exit_handlers_in_children();
    }

    void load_cuda() {
        const std::string rebuild =
            "; install pydflash again on this machine, with nvcc and PYDFLASH_CUDA=on";
        const fs::path kernels_path = library_folder() / "libpydflash-cuda.so";
        require(fs::exists(kernels_path), "this build has no CUDA", rebuild);
        void* library = open_library(kernels_path);
        if (!library) throw std::runtime_error(dlerror());
        kernels =
            reinterpret_cast<decltype(&pydflash_cuda_library)>(dlsym(library, "pydflash_cuda_library"))();
        const int count = kernels->device_count();
        require(count > 0, "CUDA finds no GPU");
        // The check starts CUDA on the card, which takes memory there. So it is made once for each model of
        // card.
        std::map<std::string, bool> has_code;
        std::vector<int> usable;
        std::string left_out;
        for (int i = 0; i < count; i++) {
            const std::string model = kernels->describe(i);
            if (!has_code.contains(model)) has_code[model] = kernels->has_code_for(i);
            if (has_code[model]) {
                usable.push_back(i);
            } else {
                left_out += concat(left_out.empty() ? "" : " or ", "cuda:", i, ", the ", model);
            }
        }
        if (!left_out.empty())
            problem =
                "this build has no code for " + left_out + "; for sm_75 and newer, " + rebuild.substr(2);
        if (usable.empty()) return;

        const fs::path backend_path = library_folder() / "libpydflash-ggml-cuda.so";
        ggml_backend_reg_t backend = nullptr;
        if (!fs::exists(backend_path)) {
            problem = "this build has CUDA kernels for the heads alone" + rebuild;
        } else if (!open_library(backend_path)) {
            problem = concat("ggml's CUDA backend does not load (", dlerror(), "); check LD_LIBRARY_PATH");
        } else {
            backend = ggml_backend_load(backend_path.c_str());
            if (!backend) problem = "ggml's CUDA backend does not start: " + take_logged_errors();
        }
        // GGML_CUDA_DEVICES makes ggml show more GPUs than there are, and deal them out over the cards.
        const int known = backend ? ggml_backend_reg_dev_count(backend) : 0;
        for (int i = 0; i < std::max(count, known); i++) {
            if (!std::ranges::count(usable, i % count)) continue;
            devices.push_back({concat("cuda:", i), kernels->describe(i % count),
                               i < known ? ggml_backend_reg_dev_get(backend, i) : nullptr, i % count, true});
        }
    }

    void load_other(const char* path) {
        const ggml_backend_reg_t backend = open_library(path) ? ggml_backend_load(path) : nullptr;
        if (!backend)
            problem = concat("GGML_BACKEND_PATH names ", path, ", which does not load as a ggml backend");
        for (size_t i = 0; backend && i < ggml_backend_reg_dev_count(backend); i++) {
            const ggml_backend_dev_t device = ggml_backend_reg_dev_get(backend, i);
            devices.push_back({ggml_backend_dev_name(device), ggml_backend_dev_description(device), device});
            problem.reset();
        }
    }
};

const Gpus& gpus() {
    static const Gpus loaded;
    if (loaded.devices.size() > 1) require_own_gpus(loaded.started_at);
    return loaded;
}

}  // namespace

void* cpu_symbol(const char* name) {
    return dlsym(cpu().library, name);
}

CpuTraits cpu_traits() {
    return reinterpret_cast<CpuTraits>(cpu_symbol("ggml_get_type_traits_cpu"));
}

bool kernels_enabled() {
    const char* value = getenv("PYDFLASH_KERNELS");
    if (!value || !*value || !strcasecmp(value, "on")) return true;
    require(!strcasecmp(value, "off"), "PYDFLASH_KERNELS must be on or off, not '", value, "'");
    return false;
}

const Device& device_of(ggml_backend_dev_t ggml) {
    const auto found = std::ranges::find(devices(), ggml, &Device::ggml);
    return found == devices().end() ? devices().front() : *found;
}

const CudaLibrary& cuda_library() {
    return *gpus().kernels;
}

// On a GPU that shares the host's memory, such as a DGX Spark's, CUDA takes the page cache for used. ggml
// does not.
std::pair<size_t, size_t> Device::free_and_total_memory() const {
    size_t free = 0, total = 0;
    const bool may_ask_ggml = cuda >= 0 && ggml && gpus().started_at == fork_depth();  // it aborts in a child
    if (cuda >= 0 && !(may_ask_ggml && ggml_backend_dev_type(ggml) == GGML_BACKEND_DEVICE_TYPE_IGPU)) {
        cuda_library().memory(cuda, &free, &total);
    } else {
        ggml_backend_dev_memory(ggml, &free, &total);
    }
    return {free, total};
}

const std::vector<Device>& devices() {
    return gpus().devices;
}

const Device& find_device(const std::string& name) {
    if (name == "cpu") return cpu().device;
    if (name == "auto") return devices()[devices().size() > 1 ? 1 : 0];
    const auto found = std::ranges::find_if(devices(), [&](const Device& device) {
        return name == "cuda" ? device.cuda >= 0 : device.name == name;
    });
    if (found != devices().end()) return *found;
    std::string known;
    for (const Device& device : devices()) known += ", " + device.name;
    const bool no_gpu = name.starts_with("cuda") && devices().size() == 1;
    if (name.starts_with("cuda") && gpu_problem()) known += " (" + *gpu_problem() + ")";
    throw std::invalid_argument(
        no_gpu ? concat("device '", name, "' needs a GPU, but ", gpu_problem().value_or("there is none"))
               : concat("there is no device '", name, "'; expected one of auto", known));
}

std::optional<std::string> gpu_problem() {
    return gpus().problem;
}

fs::path library_folder() {
    Dl_info info;
    dladdr(reinterpret_cast<void*>(&open_library), &info);
    return fs::absolute(info.dli_fname).parent_path();
}

std::map<std::string, std::string> build_info() {
    const bool cuda = fs::exists(library_folder() / "libpydflash-cuda.so");
    return {
        {"llama.cpp", PYDFLASH_LLAMA_PIN},
        {"ggml", ggml_version()},
        {"cpu", cpu().variant},
        {"kernels", kernels_enabled() ? instruction_set_name() + std::string(cuda ? ", cuda" : "") : "off"},
        {"cuda", cuda ? PYDFLASH_CUDA_BUILD : "no"}};
}

}  // namespace pydflash
