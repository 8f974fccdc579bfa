// Heads from GGUF files.
#pragma once

#include "pydflash/arctic.h"
#include "pydflash/selector.h"

namespace pydflash {

// The scale comes from the file, and so does top_k if it is 0.
std::unique_ptr<Selector> load_selector(const std::string& target, const std::string& draft,
                                        Selector::Options options = {{}, 0}, const Placement& placement = {});

// Of the options, only the head's type is the caller's.
std::unique_ptr<ArcticSpeculator> load_arctic(const std::string& path,
                                              const ArcticSpeculator::Options& options = {},
                                              const Placement& placement = {});

// Throws ModelError unless the file is a drafter whose keys and tensors agree. It reads no weights.
void check_draft(const std::string& path);

// Tries llama.cpp's loader without reading weights. That aborts on some broken files, so run it in a child
// process. It also throws if llama.cpp gives no features for `feature_layers`.
void check_target(const std::string& path, const std::vector<int>& feature_layers = {});

}  // namespace pydflash
