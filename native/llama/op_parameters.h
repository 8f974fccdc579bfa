#pragma once

#include <ggml.h>

namespace pydflash {

// Throws Unsupported if one of the ops has a parameter or an input that the importer does not know, as it may
// after the pin of llama.cpp has moved. Views have none that their shapes do not show.
void require_known_parameters(ggml_cgraph* graph);

}  // namespace pydflash
