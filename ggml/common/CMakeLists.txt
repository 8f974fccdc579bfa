# Builds what we call in llama.cpp's common/ folder, as an archive: chat formats, and fitting to memory.
# parts.cmake drives it. Link with --gc-sections: the functions that we do not call need files that are left out.
cmake_minimum_required(VERSION 3.24)
project(pydflash_common LANGUAGES CXX)

set(common "${LLAMA_SOURCE}/common")
file(GLOB formats "${common}/chat-auto-*.cpp" "${common}/parsers/*.cpp")
list(APPEND formats "${common}/chat.cpp" "${common}/chat-diff-analyzer.cpp" "${common}/chat-peg-parser.cpp")
# The first two specialise templates that the others use, so they must come first.
set(tools json jinja/value jinja/caps jinja/lexer jinja/parser jinja/runtime jinja/string
          json-schema json-schema-to-grammar peg-parser trie unicode)
list(TRANSFORM tools REPLACE ".+" "${common}/\\0.cpp")
set(setup "${common}/common.cpp" "${common}/fit.cpp" log.cpp)

# Three large units compile several times faster than forty small ones with the same headers.
add_library(pydflash-common STATIC ${tools} ${formats} ${setup})
foreach(group tools formats setup)
    set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(pydflash-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP CXX_STANDARD 17
                      POSITION_INDEPENDENT_CODE ON ARCHIVE_OUTPUT_DIRECTORY "${OUTPUT_DIR}")
target_include_directories(pydflash-common PRIVATE "${common}" "${LLAMA_SOURCE}/include"
                           "${LLAMA_SOURCE}/ggml/include" "${LLAMA_SOURCE}/vendor")
target_compile_options(pydflash-common PRIVATE -w -fvisibility=hidden -ffunction-sections -fdata-sections)

# Only rendering a long chat and parsing a reply take any time.
target_compile_options(pydflash-common PRIVATE -O0)
set_source_files_properties("${CMAKE_BINARY_DIR}/CMakeFiles/pydflash-common.dir/Unity/unity_tools_cxx.cxx"
                            PROPERTIES COMPILE_OPTIONS -O1)
