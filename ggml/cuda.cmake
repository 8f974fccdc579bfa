# Decides whether and how to build for CUDA. Sets `cuda_mode`, `cuda_targets` and `ggml_cuda_options`.
#
# PYDFLASH_CUDA, as a CMake or an environment variable:
#   auto     on where there are a GPU and nvcc, else off
#   on, off
#   kernels  our kernels without ggml's backend, which takes long to build: the heads use the GPU, targets do not
set(cuda_mode auto)
if(DEFINED PYDFLASH_CUDA)
    string(TOLOWER "${PYDFLASH_CUDA}" cuda_mode)
elseif(NOT "$ENV{PYDFLASH_CUDA}" STREQUAL "")
    string(TOLOWER "$ENV{PYDFLASH_CUDA}" cuda_mode)
endif()
if(cuda_mode MATCHES "^(1|true|yes)$")
    set(cuda_mode on)
elseif(cuda_mode MATCHES "^(0|false|no)$")
    set(cuda_mode off)
elseif(NOT cuda_mode MATCHES "^(auto|on|off|kernels)$")
    message(FATAL_ERROR "PYDFLASH_CUDA is '${cuda_mode}'; expected auto, on, off or kernels")
endif()
if(cuda_mode STREQUAL "off")
    return()
endif()

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${found}")
string(REPLACE "." "" found "${found}")
list(FILTER found EXCLUDE REGEX "^([1-6].|7[0-4])$")
find_program(nvcc NAMES "$ENV{CUDACXX}" nvcc PATHS "$ENV{CUDA_HOME}/bin" "$ENV{CUDA_PATH}/bin" /usr/local/cuda/bin NO_CACHE)

if(cuda_mode STREQUAL "auto" AND NOT (found AND nvcc))
    if(found)
        message(WARNING "There is a GPU but no nvcc, so pydflash is built for the CPU alone")
    endif()
    set(cuda_mode off)
    return()
elseif(NOT nvcc)
    message(FATAL_ERROR "PYDFLASH_CUDA is ${cuda_mode}, but there is no nvcc; put it on PATH or set CUDACXX")
elseif(cuda_mode STREQUAL "auto")
    set(cuda_mode on)
endif()

if(DEFINED ENV{CUDAARCHS})
    set(PYDFLASH_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE INTERNAL "")
endif()
include("${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake")
choose_cuda_architectures("${nvcc}" "${PYDFLASH_CUDA_ARCHITECTURES}" "${found}")

set(CMAKE_CUDA_COMPILER "${nvcc}")
set(CMAKE_CUDA_ARCHITECTURES ${kernel_architectures})
enable_language(CUDA)
if(cuda_mode STREQUAL "kernels")
    return()
endif()

list(JOIN ggml_architectures "," ggml_architectures)
set(ggml_cuda_options "-DARCHITECTURES=${ggml_architectures}" "-DCMAKE_CUDA_COMPILER=${nvcc}")
find_package(CUDAToolkit REQUIRED)
find_file(nvml_header nvml.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_CACHE)
if(NOT TARGET CUDA::cublas OR NOT nvml_header)
    # A toolkit without them can take PyPI's, which install into one folder.
    if(NOT EXISTS "$ENV{PYDFLASH_CUBLAS}/include/cublas_v2.h"
       OR NOT (nvml_header OR EXISTS "$ENV{PYDFLASH_CUBLAS}/include/nvml.h"))
        message(FATAL_ERROR "The CUDA toolkit lacks cuBLAS or nvml.h. Install nvidia-cublas and nvidia-nvml-dev with "
                            "pip and set PYDFLASH_CUBLAS to their folder that holds include/ and lib/, or set "
                            "PYDFLASH_CUDA=off")
    endif()
    list(APPEND ggml_cuda_options "-DCUBLAS_DIR=$ENV{PYDFLASH_CUBLAS}")
endif()
