#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/gil.h"
#include "pydflash/array.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace pydflash {

using WithoutGil = nb::call_guard<GilReleased>;

inline std::optional<ggml_type> parse_optional_type(const std::optional<std::string>& name) {
    return name ? std::optional(parse_type(*name)) : std::nullopt;
}

// Text and paths cross as bytes, since neither has to be UTF-8.
inline std::string from_bytes(const nb::bytes& bytes) {
    return {bytes.c_str(), bytes.size()};
}

inline nb::bytes to_bytes(const std::string& text) {
    return nb::bytes(text.data(), text.size());
}

std::string from_path(nb::handle path);

// A type that Python sets and reads by its name.
template <class Class, class Owner>
void def_type(Class& bound, const char* name, std::optional<ggml_type> Owner::* member) {
    bound.def_prop_rw(
        name,
        [member](const Owner& self) {
            return self.*member ? std::optional(type_name(*(self.*member))) : std::nullopt;
        },
        [member](Owner& self, const std::optional<std::string>& type) {
            self.*member = parse_optional_type(type);
        });
}

void bind_arrays(nb::module_& m);
void bind_trees(nb::module_& m);
void bind_heads(nb::module_& m);
void bind_generator(nb::module_& m);
void bind_grammar(nb::module_& m);
void bind_chat(nb::module_& m);
void bind_models(nb::module_& m);
void bind_features(nb::module_& m);

}  // namespace pydflash
