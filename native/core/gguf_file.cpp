#include "core/gguf_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <filesystem>
#include <map>

#include "core/checks.h"
#include "core/ggml_log.h"

namespace pydflash {
namespace {

template <class T>
double read(const void* data, size_t i) {
    T value;
    std::memcpy(&value, static_cast<const T*>(data) + i, sizeof(T));
    return static_cast<double>(value);
}

double read_number(const std::string& key, gguf_type type, const void* data, size_t i) {
    switch (type) {
        case GGUF_TYPE_BOOL:
        case GGUF_TYPE_UINT8: return read<uint8_t>(data, i);
        case GGUF_TYPE_INT8: return read<int8_t>(data, i);
        case GGUF_TYPE_UINT16: return read<uint16_t>(data, i);
        case GGUF_TYPE_INT16: return read<int16_t>(data, i);
        case GGUF_TYPE_UINT32: return read<uint32_t>(data, i);
        case GGUF_TYPE_INT32: return read<int32_t>(data, i);
        case GGUF_TYPE_UINT64: return read<uint64_t>(data, i);
        case GGUF_TYPE_INT64: return read<int64_t>(data, i);
        case GGUF_TYPE_FLOAT32: return read<float>(data, i);
        case GGUF_TYPE_FLOAT64: return read<double>(data, i);
        default: throw ModelError(concat(key, " must hold numbers"));
    }
}

}  // namespace

GgufFile::GgufFile(const std::string& path) {
    ggml_log_set(capture_log, nullptr);
    size_ = std::filesystem::file_size(path);
    take_logged_errors();
    header_.reset(gguf_init_from_file(path.c_str(), {true, nullptr}));
    if (!header_) throw ModelError("this is no readable GGUF file: " + take_logged_errors());

    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* data = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file, 0);
    const int error = errno;
    close(file);
    require<OutOfMemory>(data != MAP_FAILED, "could not map the ", size_ >> 20, " MiB of ", path, ": ",
                         strerror(error));
    mapping_.reset(data, [size = size_](void* p) { munmap(p, size); });
}

bool GgufFile::has(const std::string& key) const {
    return gguf_find_key(header_.get(), key.c_str()) >= 0;
}

int64_t GgufFile::find(const std::string& key) const {
    require<ModelError>(has(key), "the key ", key, " is missing");
    return gguf_find_key(header_.get(), key.c_str());
}

std::vector<double> GgufFile::numbers(const std::string& key) const {
    const gguf_context* header = header_.get();
    const int64_t id = find(key);
    const bool list = gguf_get_kv_type(header, id) == GGUF_TYPE_ARRAY;
    const gguf_type type = list ? gguf_get_arr_type(header, id) : gguf_get_kv_type(header, id);
    require<ModelError>(type != GGUF_TYPE_STRING, key, " must hold numbers");
    std::vector<double> values(list ? gguf_get_arr_n(header, id) : 1);
    for (size_t i = 0; i < values.size(); i++) {
        values[i] =
            read_number(key, type, list ? gguf_get_arr_data(header, id) : gguf_get_val_data(header, id), i);
    }
    return values;
}

double GgufFile::number(const std::string& key, std::optional<double> fallback) const {
    if (fallback && !has(key)) return *fallback;
    const std::vector<double> values = numbers(key);
    require<ModelError>(values.size() == 1, key, " must be one number");
    return values[0];
}

int GgufFile::integer(const std::string& key, int low, int high, std::optional<int> fallback) const {
    if (fallback && !has(key)) return *fallback;
    const double value = in_range<ModelError>(key, number(key), low, high);
    require<ModelError>(value == std::floor(value), key, " must be a whole number, not ", value);
    return static_cast<int>(value);
}

float GgufFile::positive(const std::string& key, std::optional<float> fallback) const {
    return in_range<ModelError>(key, number(key, fallback), 1e-20, 1e20);
}

std::string GgufFile::text(const std::string& key, std::optional<std::string> fallback) const {
    if (fallback && !has(key)) return *fallback;
    require<ModelError>(gguf_get_kv_type(header_.get(), find(key)) == GGUF_TYPE_STRING, key,
                        " must be a string");
    return gguf_get_val_str(header_.get(), find(key));
}

bool GgufFile::has_tensor(const std::string& name) const {
    return gguf_find_tensor(header_.get(), name.c_str()) >= 0;
}

std::vector<std::string> GgufFile::tensor_names() const {
    std::vector<std::string> names;
    for (int64_t i = 0; i < gguf_get_n_tensors(header_.get()); i++)
        names.push_back(gguf_get_tensor_name(header_.get(), i));
    return names;
}

Array GgufFile::tensor(const std::string& name, const std::vector<int64_t>& shape) {
    require<ModelError>(has_tensor(name), "tensor ", name, " is missing");
    const gguf_context* header = header_.get();
    const int64_t id = gguf_find_tensor(header, name.c_str());
    const size_t offset = gguf_get_data_offset(header) + gguf_get_tensor_offset(header, id);
    require<ModelError>(offset <= size_ && gguf_get_tensor_size(header, id) <= size_ - offset,
                        "the file ends inside tensor ", name);

    // GGUF lists the fastest axis first, and pads the shape with axes of 1.
    const int64_t* sizes = gguf_get_tensor_ne(header, id);
    size_t axes = GGML_MAX_DIMS;
    while (axes > shape.size() && sizes[axes - 1] == 1) axes--;
    Array array(static_cast<const uint8_t*>(mapping_.get()) + offset, gguf_get_tensor_type(header, id),
                {std::reverse_iterator(sizes + axes), std::reverse_iterator(sizes)});
    array.owner = mapping_;
    require<ModelError>(array.size() > 0, "tensor ", name, " is empty");
    try {
        expect(array, "tensor " + name, name == "d2t" ? Elements::kIntegers : Elements::kWeights, shape);
    } catch (const std::invalid_argument& error) {
        throw ModelError(error.what());
    }
    taken_.insert(name);
    return array;
}

Array GgufFile::optional_tensor(const std::string& name, const std::vector<int64_t>& shape) {
    return has_tensor(name) ? tensor(name, shape) : Array();
}

void GgufFile::refuse_rest() const {
    for (const std::string& name : tensor_names()) {
        require<ModelError>(taken_.contains(name), "tensor ", name,
                            " is unknown, or the file's keys have no place for it");
    }
}

TargetHead map_lm_head(const std::string& path) {
    std::map<std::string, GgufFile> files;  // a header holds the whole tokenizer, so each is read once
    const auto opened = [&](const std::string& part) -> GgufFile& {
        return files.try_emplace(part, part).first->second;
    };
    const int parts = opened(path).integer("split.count", 0, 99999, 1);
    const auto find = [&](const char* name, const std::vector<int64_t>& shape) {
        for (int part = 1; part <= std::max(1, parts); part++) {
            std::string own = path;
            if (const size_t at = path.rfind("-00001-of-"); parts > 1 && at != std::string::npos) {
                const std::string five_digits = std::to_string(100000 + part).substr(1);
                own.replace(at + 1, 5, five_digits);
            }
            if (GgufFile& file = opened(own); file.has_tensor(name)) return file.tensor(name, shape);
        }
        return Array();
    };
    Array weights = find("output.weight", {kAny, kAny});
    if (!weights) weights = find("token_embd.weight", {kAny, kAny});
    require<ModelError>(static_cast<bool>(weights),
                        "the target has neither output.weight nor token_embd.weight");

    // llama.cpp reads a scale for this type alone.
    const Array scale = weights.type == GGML_TYPE_NVFP4 ? find("output.scale", {1}) : Array();
    require<ModelError>(!scale || scale.type == GGML_TYPE_F32, "lm_head's scale is not one float32");
    return {weights, scale ? *scale.as<float>() : 1};
}

}  // namespace pydflash
