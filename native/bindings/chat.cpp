#include "bindings/bindings.h"
#include "llama/chat/renderer.h"

namespace pydflash {

void bind_chat(nb::module_& m) {
    using Check = nb::typed<nb::callable, void()>;

    nb::enum_<Continuation>(m, "Continuation")
        .value("auto", Continuation::kAuto)
        .value("none", Continuation::kNone)
        .value("message", Continuation::kMessage)
        .value("content", Continuation::kContent)
        .value("reasoning_content", Continuation::kReasoning);
    nb::class_<Chat>(m, "Chat").def(nb::init<std::string, std::string, std::string, bool, Continuation>(),
                                    "messages"_a, "tools"_a, "template_kwargs"_a, "add_generation_prompt"_a,
                                    "continuation"_a);
    nb::class_<ReplyShape>(m, "ReplyShape")
        .def(nb::init<std::optional<std::vector<int>>, bool, std::optional<bool>, bool>(), "tools"_a.none(),
             "must_call"_a, "parallel_calls"_a.none(), "extract_reasoning"_a);

    nb::class_<ChatTurn>(m, "ChatTurn")
        .def("description", &ChatTurn::description, WithoutGil())
        .def("grammar", &ChatTurn::grammar, "lazy"_a, "replacements"_a, WithoutGil())
        .def("parse", &ChatTurn::parse, "reply"_a, "partial"_a, WithoutGil());

    nb::class_<RenderedChat>(m, "RenderedChat")
        .def("text", [](const RenderedChat& self) { return to_bytes(self.text()); })
        .def("segments",
             [](const RenderedChat& self) {
                 std::vector<std::pair<nb::bytes, bool>> segments;
                 for (const auto& [text, special] : self.segments())
                     segments.emplace_back(to_bytes(text), special);
                 return segments;
             })
        .def("tokens", &RenderedChat::tokens, "tokenizer"_a, WithoutGil())
        .def_prop_ro("continues", &RenderedChat::continues)
        .def_prop_ro("parallel_calls", &RenderedChat::parallel_calls)
        .def_prop_ro("has_generic_calls", &RenderedChat::has_generic_calls)
        .def(
            "turn",
            [](const RenderedChat& self, const ReplyShape& shape, const Check& check) {
                const InterruptCheck native = Callback<void>(check);
                const GilReleased released;
                return self.turn(shape, native);
            },
            "shape"_a, "check"_a);

    nb::class_<ChatRenderer>(m, "ChatRenderer")
        .def(nb::init<const Tokenizer&, const std::string&, bool>(), "tokenizer"_a, "source"_a, "jinja"_a)
        .def(nb::init<const std::string&, const std::vector<std::string>&, const std::string&,
                      const std::string&>(),
             "source"_a, "special_tokens"_a, "bos"_a, "eos"_a)
        .def(
            "source",
            [](const ChatRenderer& self, bool with_tools) { return to_bytes(self.source(with_tools)); },
            "with_tools"_a)
        .def("capabilities", &ChatRenderer::capabilities, "with_tools"_a)
        .def(
            "render",
            [](const ChatRenderer& self, const Chat& chat, const ReplyShape& shape, const Check& check) {
                const InterruptCheck native = Callback<void>(check);
                const GilReleased released;
                return self.render(chat, shape, native);
            },
            "chat"_a, "shape"_a, "check"_a);
    m.def("builtin_chat_templates", &builtin_chat_templates);
}

}  // namespace pydflash
