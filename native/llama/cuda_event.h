#pragma once

#include <ggml-backend.h>

namespace pydflash {

// The cudaEvent_t behind an event of ggml's CUDA backend, by which our stream can follow ggml's.
void* cuda_event(ggml_backend_event_t event);

}  // namespace pydflash
