# Builds llama.cpp's image encoders (mtmd) as an archive. parts.cmake drives it.
# Its helpers, which decode files and run a llama context, are left out.
cmake_minimum_required(VERSION 3.24)
project(pydflash_mtmd LANGUAGES CXX)

set(mtmd "${LLAMA_SOURCE}/tools/mtmd")
file(GLOB cold "${mtmd}/models/*.cpp")
list(APPEND cold "${mtmd}/mtmd.cpp" "${mtmd}/mtmd-audio.cpp" "${mtmd}/mtmd-graph.cpp" "${mtmd}/mtmd-model.cpp")
# Only these two loop over pixels.
set(hot "${mtmd}/mtmd-image.cpp" "${mtmd}/mtmd-subcontext.cpp")

# The hot files come first, so that the linker keeps the optimised copy of an inline function.
add_library(pydflash-mtmd STATIC ${hot} ${cold})
set_source_files_properties(${cold} PROPERTIES UNITY_GROUP cold)
set_source_files_properties(${hot} PROPERTIES UNITY_GROUP hot)
set_target_properties(pydflash-mtmd PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP CXX_STANDARD 17
                      POSITION_INDEPENDENT_CODE ON ARCHIVE_OUTPUT_DIRECTORY "${OUTPUT_DIR}")
target_include_directories(pydflash-mtmd PRIVATE "${mtmd}" "${LLAMA_SOURCE}/include" "${LLAMA_SOURCE}/ggml/include")
target_compile_options(pydflash-mtmd PRIVATE -w -fvisibility=hidden -ffunction-sections -fdata-sections -O0)
if(NOT QUICK)
    set_source_files_properties("${CMAKE_BINARY_DIR}/CMakeFiles/pydflash-mtmd.dir/Unity/unity_hot_cxx.cxx"
                                PROPERTIES COMPILE_OPTIONS -O3)
endif()
