#include "bindings/bindings.h"
#include "chat/format.h"

namespace pydflash {

void bind_chat(nb::module_& m) {
    nb::class_<ChatTurn>(m, "ChatTurn")
        .def("description", &ChatTurn::description, WithoutGil())
        .def("grammar", &ChatTurn::grammar, "lazy"_a, "replacements"_a, WithoutGil())
        .def("parse", &ChatTurn::parse, "reply"_a, "partial"_a, WithoutGil());
    nb::class_<ChatFormat>(m, "ChatFormat")
        .def(nb::init<const std::string&, const std::string&, const std::string&>(), "source"_a, "bos"_a,
             "eos"_a)
        .def("capabilities", &ChatFormat::capabilities)
        .def("apply", &ChatFormat::apply, "request"_a, WithoutGil());
}

}  // namespace pydflash
