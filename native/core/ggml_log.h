#pragma once

#include <ggml.h>

#include <string>

namespace pydflash {

// The errors that ggml and llama.cpp have logged on this thread since the last call, on one line.
// With PYDFLASH_VERBOSE set, their whole log goes to standard error too.
std::string take_logged_errors();
void capture_log(ggml_log_level level, const char* text, void* unused);

}  // namespace pydflash
