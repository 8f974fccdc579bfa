# The hooks that we add to llama.cpp. The core part runs this file at llama.cpp's project() call, and compiles
# patched copies in place of the files that it names. A hook is a null pointer until our library sets it.

# Puts `addition` before `place`, which must occur exactly once in llama.cpp's src/`name`.
function(add_hook name place addition)
    set(copy "${CMAKE_BINARY_DIR}/hooked/${name}")
    file(READ "${LLAMA_SOURCE}/src/${name}" source)
    string(FIND "${source}" "${place}" first)
    string(FIND "${source}" "${place}" last REVERSE)
    if(first EQUAL -1 OR NOT first EQUAL last)
        message(FATAL_ERROR "A hook does not apply: llama.cpp's src/${name} must hold '${place}' exactly once")
    endif()
    string(REPLACE "${place}" "${addition}${place}" source "${source}")
    file(WRITE "${copy}" "#include \"${CMAKE_BINARY_DIR}/hooked/hooks.h\"\n${source}")

    get_target_property(sources llama SOURCES)
    list(REMOVE_ITEM sources "${name}")
    set_property(TARGET llama PROPERTY SOURCES ${sources} "${copy}")
    set_source_files_properties("${copy}" TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

function(add_hooks)
    # Stands in for std::regex, which recurses once for each character of a word. See native/llama/tokenizer.cpp.
    file(WRITE "${CMAKE_BINARY_DIR}/hooked/hooks.h" [[
#include <string>
#include <vector>
extern "C" { std::vector<size_t> (*regex_split_hook)(const std::wstring &, const std::wstring &, const std::vector<size_t> &); }
]])
    add_hook(unicode.cpp "    std::basic_regex<CharT> expr(regex, regex_flags);" [[
    if (regex_split_hook) {
        return regex_split_hook(std::wstring(text.begin(), text.end()), std::wstring(regex.begin(), regex.end()), offsets);
    }
]])
endfunction()

cmake_language(DEFER CALL add_hooks)
