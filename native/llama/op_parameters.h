#pragma once

#include <ggml.h>

#include <set>

namespace pydflash {

// Throws Unsupported if one of the ops has a parameter or an input that the importer does not know, as it may
// after the pin of llama.cpp has moved. Views have none that their shapes do not show.
// That is no matter in those which are `left_to_ggml`.
void require_known_parameters(ggml_cgraph* graph, const std::set<const ggml_tensor*>& left_to_ggml = {});

}  // namespace pydflash
