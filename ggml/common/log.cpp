// Takes the place of common/log.cpp, which starts a thread and prints users' text. Errors still throw.
#include <log.h>

int common_log_get_verbosity_thold() {
    return -1;
}

common_log* common_log_main() {
    return nullptr;
}

void common_log_add(common_log*, ggml_log_level, const char*, ...) {}

void common_log_add_json(common_log*, const char*, const common_json&) {}

bool common_log_get_jsonl() {
    return false;
}
