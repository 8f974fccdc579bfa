# llama.cpp's own decoding and speculation, from the pinned source, linked to the libraries that pydflash built:
#
#   cmake -S benchmarks/peer -B build/peer -DLIBRARIES=<the lib folder of the pydflash package>
#   cmake --build build/peer
cmake_minimum_required(VERSION 3.24)
project(llama_peer LANGUAGES CXX)

if(NOT EXISTS "${LIBRARIES}/libpydflash-llama.so")
    message(FATAL_ERROR "LIBRARIES is '${LIBRARIES}'; expected the folder that holds libpydflash-llama.so")
endif()
include(../../ggml/pin.cmake)

# The linker drops the functions that would need the rest of common/.
set(common common fit json log ngram-cache ngram-map ngram-mod reasoning-budget sampling speculative trie unicode)
list(TRANSFORM common REPLACE ".+" "${llama_source}/common/\\0.cpp")
add_executable(llama-peer peer.cpp ${common})
target_compile_features(llama-peer PRIVATE cxx_std_17)
target_compile_options(llama-peer PRIVATE -O2 -DNDEBUG -ffunction-sections -fdata-sections)
target_include_directories(llama-peer SYSTEM PRIVATE "${llama_source}/common" "${llama_source}/include"
                           "${llama_source}/ggml/include" "${llama_source}/vendor")

find_package(Threads REQUIRED)
target_link_directories(llama-peer PRIVATE "${LIBRARIES}")
target_link_libraries(llama-peer PRIVATE pydflash-llama pydflash-ggml pydflash-ggml-base Threads::Threads)
target_link_options(llama-peer PRIVATE -Wl,--gc-sections -s)
set_target_properties(llama-peer PROPERTIES SKIP_BUILD_RPATH ON)
