// Choosing a GPU, and finding out what it can do.
#pragma once

#include "kernels/cuda/common.cuh"

namespace pydflash::cuda {

// The calling thread's device belongs to the caller, so it is put back.
class OnDevice {
public:
    explicit OnDevice(int device) : device_(device), previous_(device) {
        cudaGetDevice(&previous_);
        if (previous_ != device_) cudaSetDevice(device_);
    }
    ~OnDevice() {
        if (previous_ != device_) cudaSetDevice(previous_);
    }

private:
    int device_, previous_;
};

// A queue without a stream, for the calling thread's device.
Queue describe_queue(int device);

}  // namespace pydflash::cuda
