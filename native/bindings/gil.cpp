#include "bindings/gil.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace pydflash {
namespace {

// Threads that run native code without the GIL. It rises only with the GIL held, so never during the exit.
std::atomic<int> working = 0;

// Python's C functions throw nothing, so all that can be caught is the unwinding that ends this thread.
template <class Call>
auto sleeping_if_ended(Call call) {
    try {
        return call();
    } catch (...) {
        while (true) pause();
    }
}

}  // namespace

GilReleased::GilReleased() {
    working++;
    state_ = PyEval_SaveThread();
}

GilReleased::~GilReleased() {
    working--;
    sleeping_if_ended([&] { PyEval_RestoreThread(state_); });
}

GilHeld::GilHeld() {
    working--;
    state_ = sleeping_if_ended([] { return PyGILState_Ensure(); });
}

GilHeld::~GilHeld() {
    working++;
    PyGILState_Release(state_);
}

nanobind::object GilHeld::call(nanobind::handle function, const nanobind::tuple& arguments) const {
    PyObject* result =
        sleeping_if_ended([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
    if (!result) throw nanobind::python_error();
    return nanobind::steal(result);
}

void finish_calls_before_exit() {
    pthread_atfork(nullptr, nullptr, [] { working = 0; });  // a child has no other threads
    Py_AtExit([] {
        while (working > 0) usleep(1000);
    });
}

}  // namespace pydflash
