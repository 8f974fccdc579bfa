#include "llama/chat/interrupts.h"

#include <jinja/parser.h>
#include <jinja/runtime.h>

#include <utility>

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr int kIterationsPerCheck = 8192;  // some tens of milliseconds
constexpr int kMaxRange = 1'000'000;

thread_local const InterruptCheck* current_check = nullptr;
thread_local int iterations = 0;

// It is no std::exception, because llama.cpp catches those and throws their text.
struct Interrupted {
    std::exception_ptr cause;
};

struct CheckStatement final : jinja::statement {
    jinja::value execute_impl(jinja::context&) const override {
        if (current_check && ++iterations >= kIterationsPerCheck) {
            iterations = 0;
            try {
                (*current_check)();
            } catch (const std::exception&) {
                throw Interrupted{std::current_exception()};
            }
        }
        return jinja::mk_val<jinja::value_undefined>();
    }
};

jinja::value limited_range(const jinja::func_args& args) {
    const auto argument = [&](size_t place, double absent) {
        return place < args.count() ? static_cast<double>(args.get_pos(place)->as_int()) : absent;
    };
    const double span = args.count() == 1 ? argument(0, 0) : argument(1, 0) - argument(0, 0);
    const double step = argument(2, 1);
    require(step == 0 || span / step <= kMaxRange, "range() may have at most ", kMaxRange, " items");
    return jinja::global_builtins().at("range")(args);
}

struct LimitRangeStatement final : jinja::statement {
    jinja::value execute_impl(jinja::context& context) const override {
        if (context.get_val("range")->is_undefined())
            context.set_val("range", jinja::mk_val<jinja::value_func>("range", limited_range));
        return jinja::mk_val<jinja::value_undefined>();
    }
};

template <class Statement>
void prepend(jinja::statements& body) {
    body.insert(body.begin(), std::make_unique<Statement>());
}

void add_checks(jinja::program& program) {
    jinja::context context;
    context.visitor = [&](bool, const jinja::statement* node,
                          const std::vector<jinja::visitor_pair>& groups) {
        for (const auto& [label, children] : groups) {
            for (const jinja::statement* child : children) {
                if (child) child->visit(context);
            }
        }
        auto* own = const_cast<jinja::statement*>(node);
        if (auto* loop = dynamic_cast<jinja::for_statement*>(own)) prepend<CheckStatement>(loop->body);
        if (auto* macro = dynamic_cast<jinja::macro_statement*>(own)) prepend<CheckStatement>(macro->body);
    };
    for (const jinja::statement_ptr& statement : program.body) statement->visit(context);
}

}  // namespace

// The linker's --wrap, in native/CMakeLists.txt, sends the calls of jinja::parse_from_tokens here.
jinja::program parse_plainly(const jinja::lexer_result& tokens) asm("__real_" PYDFLASH_JINJA_PARSER);
[[gnu::visibility("hidden")]] jinja::program parse_with_checks(const jinja::lexer_result& tokens) asm(
    "__wrap_" PYDFLASH_JINJA_PARSER);

jinja::program parse_with_checks(const jinja::lexer_result& tokens) {
    jinja::program program = parse_plainly(tokens);
    add_checks(program);
    prepend<LimitRangeStatement>(program.body);
    return program;
}

void run_interruptibly(const InterruptCheck& check, const std::function<void()>& render) {
    struct Scope {
        const InterruptCheck* outer;
        ~Scope() { current_check = outer; }
    } scope{std::exchange(current_check, check ? &check : nullptr)};
    try {
        render();
    } catch (const Interrupted& interrupted) {
        std::rethrow_exception(interrupted.cause);
    }
}

}  // namespace pydflash
