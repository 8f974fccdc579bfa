# Builds one part of the pinned llama.cpp under library names of our own. parts.cmake drives it.
#
#   core   ggml-base, ggml and llama
#   cpu    the CPU backends
#   cuda   the CUDA backend
cmake_minimum_required(VERSION 3.24)
project(pydflash_ggml LANGUAGES C CXX)

set(BUILD_SHARED_LIBS ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

function(ggml_option name value)
    set(${name} ${value} CACHE BOOL "" FORCE)
endfunction()

ggml_option(GGML_BACKEND_DL ON)
ggml_option(GGML_NATIVE OFF)
ggml_option(GGML_CPU OFF)
ggml_option(LLAMA_ALL_WARNINGS OFF)

if(PART STREQUAL "core")
    set(libraries ggml-base ggml llama)
    if(QUICK)
        set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
    endif()
elseif(PART STREQUAL "cpu")
    ggml_option(GGML_CPU ON)
    # The best variant that the machine can run is picked at load.
    if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
        # Baseline, AVX2, AVX-VNNI and AVX-512. The AMX variant is left out: GCC 12 drops the stores that set its
        # tiles up, and it aborts on a matmul whose input is not contiguous.
        ggml_option(GGML_CPU_ALL_VARIANTS ON)
        set(libraries x64 haswell alderlake icelake)
        if(QUICK)
            set(libraries haswell)
        endif()
        list(TRANSFORM libraries PREPEND ggml-cpu-)
    elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
        # Baseline, the dot product, and int8 matrix products.
        ggml_option(GGML_CPU_ALL_VARIANTS ON)
        set(libraries armv8.0_1 armv8.2_2 armv8.6_1)
        list(TRANSFORM libraries PREPEND ggml-cpu-)
    else()
        set(libraries ggml-cpu)
    endif()
elseif(PART STREQUAL "cuda")
    # Without these two the backend links neither the driver nor NCCL, so a toolkit needs neither.
    ggml_option(GGML_CUDA ON)
    ggml_option(GGML_CUDA_NO_VMM ON)
    ggml_option(GGML_CUDA_NCCL OFF)
    string(REPLACE "," ";" CMAKE_CUDA_ARCHITECTURES "${ARCHITECTURES}")
    set(libraries ggml-cuda)
    if(CUBLAS_DIR)
        file(GLOB CUDA_cublas_LIBRARY "${CUBLAS_DIR}/lib/libcublas.so.*")
        file(GLOB CUDA_cublasLt_LIBRARY "${CUBLAS_DIR}/lib/libcublasLt.so.*")
        include_directories("${CUBLAS_DIR}/include")
    endif()
    find_package(CUDAToolkit REQUIRED)
    list(APPEND CMAKE_INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
    if(CUBLAS_DIR)
        list(APPEND CMAKE_INSTALL_RPATH "${CUBLAS_DIR}/lib")
    endif()
else()
    message(FATAL_ERROR "PART is '${PART}'; expected core, cpu or cuda")
endif()

add_subdirectory("${LLAMA_SOURCE}" llama.cpp EXCLUDE_FROM_ALL)

# Half of llama's code runs once for a model or a graph, or never for us, so it is not worth optimising. It is
# linked last, so that the optimised copy of an inline function wins.
if(PART STREQUAL "core")
    set(pattern "models/[^/]+\\.cpp$|llama-(adapter|arch|chat|grammar|model|model-loader|model-saver|quant)\\.cpp$")
    get_target_property(hot llama SOURCES)
    set(cold ${hot})
    list(FILTER hot EXCLUDE REGEX "${pattern}")
    list(FILTER cold INCLUDE REGEX "${pattern}")
    list(TRANSFORM cold REPLACE "^llama-" "${LLAMA_SOURCE}/src/llama-")
    add_library(llama-cold STATIC ${cold})
    list(FILTER cold EXCLUDE REGEX "models/")
    set_source_files_properties(${cold} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    set_target_properties(llama-cold PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_STANDARD 17 UNITY_BUILD ON
                          UNITY_BUILD_BATCH_SIZE 48 COMPILE_OPTIONS -O0
                          INCLUDE_DIRECTORIES $<TARGET_PROPERTY:llama,INCLUDE_DIRECTORIES>
                          COMPILE_DEFINITIONS $<TARGET_PROPERTY:llama,COMPILE_DEFINITIONS>)
    set_property(TARGET llama PROPERTY SOURCES ${hot})
    target_link_libraries(llama PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,llama-cold>)
endif()

# The variant that only adds VNNI to AVX2 shares the objects that do not use it.
if(TARGET ggml-cpu-alderlake)
    set(pattern "ggml-cpu/(ops|binary-ops|unary-ops|repack|quants)\\.c")
    get_target_property(sources ggml-cpu-alderlake SOURCES)
    list(FILTER sources EXCLUDE REGEX "${pattern}")
    set_property(TARGET ggml-cpu-alderlake PROPERTY SOURCES ${sources}
                 "$<FILTER:$<TARGET_OBJECTS:ggml-cpu-haswell>,INCLUDE,${pattern}>")
endif()

# Another ggml in the same process must not be taken for ours.
foreach(library IN LISTS libraries ITEMS ggml-base)
    set_target_properties(${library} PROPERTIES OUTPUT_NAME pydflash-${library})
    set_property(TARGET ${library} PROPERTY VERSION)
    set_property(TARGET ${library} PROPERTY SOVERSION)
endforeach()

add_custom_target(part ALL COMMAND ${CMAKE_COMMAND} -E make_directory "${OUTPUT_DIR}")
foreach(library IN LISTS libraries)
    add_dependencies(part ${library})
    add_custom_command(TARGET part POST_BUILD
                       COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:${library}> "${OUTPUT_DIR}")
endforeach()
