// The module, its errors and its devices.
#include <filesystem>

#include "bindings/bindings.h"
#include "pydflash/device.h"
#include "pydflash/error.h"

namespace pydflash {
namespace {

// A message may quote bytes from a broken file.
void set_error(nb::handle type, const std::exception& error) {
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "replace"));
    PyErr_SetObject(type.ptr(), message.ptr());
}

nb::object own_error(const char* name) {
    return nb::module_::import_("pydflash.errors").attr(name);
}

void translate(const std::exception_ptr& thrown, void*) {
    try {
        std::rethrow_exception(thrown);
    } catch (const ModelError& error) {
        set_error(own_error("ModelError"), error);
    } catch (const TypeError& error) {
        set_error(own_error("BadTypeError"), error);
    } catch (const std::invalid_argument& error) {
        set_error(own_error("BadValueError"), error);
    } catch (const OutOfMemory& error) {
        set_error(PyExc_MemoryError, error);
    } catch (const std::filesystem::filesystem_error& error) {
        errno = error.code().value();
        PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
    }
}

}  // namespace

std::string from_path(nb::handle path) {
    return from_bytes(nb::cast<nb::bytes>(nb::module_::import_("os").attr("fsencode")(path)));
}

}  // namespace pydflash

NB_MODULE(_native, m) {
    using namespace pydflash;
    nb::set_leak_warnings(false);
    nb::register_exception_translator(translate);
    finish_calls_before_exit();

    nb::class_<Device>(m, "Device")
        .def_ro("name", &Device::name)
        .def_ro("description", &Device::description)
        .def_ro("fused", &Device::fused)
        .def("free_and_total_memory", &Device::free_and_total_memory, WithoutGil());
    m.def("devices", &devices, nb::rv_policy::copy, WithoutGil());
    m.def("find_device", &find_device, "name"_a, nb::rv_policy::copy, WithoutGil());
    m.def("gpu_problem", &gpu_problem, WithoutGil());
    m.def("build_info", &build_info);

    bind_arrays(m);
    bind_trees(m);
    bind_heads(m);
    bind_generator(m);
    bind_grammar(m);
    bind_chat(m);
    bind_models(m);
    bind_features(m);
}
