// Streams beside the executor's, and the events that order them.
#pragma once

#include <memory>

#include "kernels/cuda/common.cuh"

namespace pydflash::cuda {

using Event = std::shared_ptr<CUevent_st>;

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, flags), "create an event");
    return {event, cudaEventDestroy};
}

inline std::shared_ptr<CUstream_st> make_stream() {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return {stream, cudaStreamDestroy};
}

inline void record(const Event& event, cudaStream_t stream) {
    check(cudaEventRecord(event.get(), stream), "record an event");
}

// An event that was never recorded holds nothing up.
inline void follow(cudaStream_t stream, const Event& event) {
    check(cudaStreamWaitEvent(stream, event.get(), 0), "wait for an event");
}

}  // namespace pydflash::cuda
