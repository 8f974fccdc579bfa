#include "llama/cuda_event.h"

#include <ggml-backend-impl.h>

namespace pydflash {

void* cuda_event(ggml_backend_event_t event) {
    return event->context;
}

}  // namespace pydflash
