#include "pydflash/head.h"

#include "runtime/runtime.h"

namespace pydflash {

Head::Head(const Placement& placement) : runtime_(std::make_unique<Runtime>(placement)) {}

Head::~Head() {
    // A forked child cannot free its parent's GPU memory, and ggml aborts if it tries.
    if (!runtime_->device.is_cpu() && runtime_->started_at != fork_depth()) std::ignore = runtime_.release();
}

const Device& Head::device() const {
    return runtime_->device;
}

bool Head::fused() const {
    return runtime_->fused;
}

size_t Head::screen_bytes() const {
    return runtime_->screen_bytes;
}

size_t Head::weight_bytes() const {
    return runtime_->weight_bytes();
}

size_t Head::scratch_bytes() const {
    return runtime_->scratch_bytes();
}

size_t Head::cached_graphs() const {
    return runtime_->cached_graphs();
}

uint64_t Head::generation() const {
    return runtime_->generation();
}

bool Head::parked() const {
    return runtime_->parked();
}

void Head::invalidate() {
    runtime_->invalidate();
}

void Head::park() {
    runtime_->park();
}

void Head::unpark() {
    runtime_->unpark();
}

}  // namespace pydflash
