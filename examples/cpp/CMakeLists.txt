# Links the library through CMake alone:
#
#   cmake -S examples/cpp -B build/example && cmake --build build/example
#   build/example/generate target.gguf draft.gguf "What is the capital of France?"
cmake_minimum_required(VERSION 3.24)
project(generate LANGUAGES CXX)

add_subdirectory(../.. pydflash)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE pydflash::pydflash)
