cmake_minimum_required(VERSION 3.24)
project(pydflash LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
option(PYDFLASH_PYTHON "Build the Python extension" OFF)
option(PYDFLASH_SANITIZE "Build our host code with AddressSanitizer and UBSan" OFF)

include(ggml/parts.cmake)
include(ggml/cuda.cmake)

# For checks, which compile for longer than they run. docs/install.md says what it leaves out.
if("$ENV{PYDFLASH_QUICK_BUILD}")
    set(quick -DQUICK=ON)
endif()

build_ggml_part(core_libraries core ${quick})
build_ggml_part(backend_libraries cpu ${quick})
build_ggml_part(common_archive common)
build_ggml_part(mtmd_archive mtmd ${quick})
if(cuda_mode STREQUAL "on")
    build_ggml_part(cuda_libraries cuda ${ggml_cuda_options})
    list(APPEND backend_libraries ${cuda_libraries})
endif()

# The build tree is laid out as the package is, since libraries find each other by their folder.
set(library_folder "${CMAKE_CURRENT_BINARY_DIR}/lib")
file(GLOB earlier_backends "${library_folder}/libpydflash-ggml-c*.so")  # Any that is there could be loaded.
if(earlier_backends)
    file(REMOVE ${earlier_backends})
endif()
file(COPY ${core_libraries} ${backend_libraries} DESTINATION "${library_folder}")
if(cuda_mode STREQUAL "off")
    file(REMOVE "${library_folder}/libpydflash-cuda.so")
endif()

add_subdirectory(native)
if(PYDFLASH_PYTHON)
    include(ggml/converter.cmake)
endif()

if(SKBUILD)
    install(DIRECTORY "${library_folder}" DESTINATION pydflash USE_SOURCE_PERMISSIONS)
    install(DIRECTORY "${converter_folder}" DESTINATION pydflash PATTERN __pycache__ EXCLUDE)
    install(TARGETS _native DESTINATION pydflash)
    install(FILES "${llama_source}/LICENSE" DESTINATION pydflash/licenses RENAME LICENSE-llama.cpp)
    install(FILES "${llama_source}/licenses/LICENSE-jsonhpp" DESTINATION pydflash/licenses)
    install(FILES "${llama_source}/vendor/hash/xxhash/LICENSE" DESTINATION pydflash/licenses RENAME LICENSE-xxhash)
    file(GLOB nanobind_licence "${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE")
    install(FILES ${nanobind_licence} DESTINATION pydflash/licenses RENAME LICENSE-nanobind)
endif()
