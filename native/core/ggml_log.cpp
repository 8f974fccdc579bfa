#include "core/ggml_log.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace pydflash {
namespace {

thread_local std::string logged_errors;

}  // namespace

void capture_log(ggml_log_level level, const char* text, void*) {
    static const bool verbose = getenv("PYDFLASH_VERBOSE");
    if (verbose) fputs(text, stderr);
    if (level == GGML_LOG_LEVEL_ERROR && logged_errors.size() < 600) logged_errors += text;
}

std::string take_logged_errors() {
    const std::string log = std::exchange(logged_errors, {});
    std::string line;
    for (char c : log.substr(0, log.find_last_not_of('\n') + 1)) line += c == '\n' ? "; " : std::string(1, c);
    return line;
}

}  // namespace pydflash
