// Letting go of the GIL, and calling back into Python, in threads that may outlive the interpreter.
//
// Once Python has begun to exit, it ends a daemon thread that asks for the GIL by unwinding its stack. That
// aborts the process when it meets C++ frames, so such a thread is put to sleep instead, as Python 3.14 does.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

namespace pydflash {

// Use this, and not nanobind's gil_scoped_release.
class GilReleased {
public:
    GilReleased();
    ~GilReleased();
    GilReleased(const GilReleased&) = delete;

private:
    PyThreadState* state_;
};

// Takes the GIL back for a while, inside a GilReleased.
class GilHeld {
public:
    GilHeld();
    ~GilHeld();
    GilHeld(const GilHeld&) = delete;

    nanobind::object call(nanobind::handle function, const nanobind::tuple& arguments) const;

private:
    PyGILState_STATE state_;
};

// A Python function that native code may copy and call inside a GilReleased.
template <class Result>
class Callback {
public:
    explicit Callback(nanobind::callable function)
        : function_(new nanobind::callable(std::move(function)), [](nanobind::callable* last) {
              const nanobind::gil_scoped_acquire held;
              delete last;
          }) {}

    template <class... Arguments>
    Result operator()(Arguments... arguments) const {
        const GilHeld held;
        const nanobind::object result = held.call(*function_, nanobind::make_tuple(std::move(arguments)...));
        if constexpr (std::is_same_v<Result, std::vector<uint8_t>>) {
            const auto bytes = nanobind::cast<nanobind::bytes>(result);
            const auto* data = static_cast<const uint8_t*>(bytes.data());
            return Result(data, data + bytes.size());
        } else if constexpr (!std::is_void_v<Result>) {
            return nanobind::cast<Result>(result);
        }
    }

private:
    std::shared_ptr<nanobind::callable> function_;
};

// Makes the interpreter's exit wait for native calls in daemon threads, which need the libraries' statics.
void finish_calls_before_exit();

}  // namespace pydflash
