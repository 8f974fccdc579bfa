# Checks `nvcc`, and chooses what it builds for: `asked` (the text of CUDAARCHS), else the GPUs in `found`, else the
# common ones. Sets `kernel_architectures`, `ggml_architectures`, and `cuda_targets` for people to read.
#
# Our kernels and ggml's backend get code for the same cards, so at run time a check of ours speaks for both.
function(choose_cuda_architectures nvcc asked found)
    set(remedy "Install a newer CUDA toolkit and name its nvcc in CUDACXX")
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE version ERROR_VARIABLE error)
    if(NOT version MATCHES "release ([0-9]+\\.[0-9]+)")
        message(FATAL_ERROR "${nvcc} --version gives no version. Name a working nvcc in CUDACXX, or set "
                            "PYDFLASH_CUDA=off. ${error}")
    endif()
    set(version ${CMAKE_MATCH_1})
    if(version VERSION_LESS 12.4)
        message(FATAL_ERROR "${nvcc} is CUDA ${version}, and pydflash needs 12.4 or newer. ${remedy}, or set "
                            "PYDFLASH_CUDA=off")
    endif()
    execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known)
    string(REGEX MATCHALL "[0-9]+" known "${known}")

    set(real "")
    set(virtual "")
    set(wants_ptx OFF)
    if(NOT asked STREQUAL "" AND NOT asked STREQUAL "native")
        string(REGEX MATCHALL "[^;, ]+" entries "${asked}")
        foreach(entry IN LISTS entries)
            if(NOT entry MATCHES "^([0-9]+)[af]?(-real|-virtual)?$" OR CMAKE_MATCH_1 LESS 75)
                message(FATAL_ERROR "CUDAARCHS has '${entry}'; expected architectures from 75 on, as in \"86;89\" "
                                    "or 86-virtual")
            elseif(NOT CMAKE_MATCH_1 IN_LIST known)
                message(FATAL_ERROR "CUDAARCHS has ${entry}, which CUDA ${version} cannot build for. ${remedy}, or "
                                    "ask for 86-virtual")
            elseif(CMAKE_MATCH_2 STREQUAL "-virtual")
                list(APPEND virtual ${CMAKE_MATCH_1})
            else()
                list(APPEND real ${CMAKE_MATCH_1})
            endif()
        endforeach()
    else()
        if(NOT found)
            set(found 75 80 86 89 90 120)
            if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
                list(APPEND found 121)
            endif()
            set(wants_ptx ON)
        endif()
        foreach(architecture IN LISTS found)
            if(architecture IN_LIST known)
                list(APPEND real ${architecture})
            else()
                set(wants_ptx ON)  # The driver compiles it for a card that is newer than nvcc.
            endif()
        endforeach()
    endif()
    list(REMOVE_DUPLICATES real)
    list(REMOVE_DUPLICATES virtual)

    set(ggml_virtual ${virtual})
    if(wants_ptx)
        # Ours is the PTX that is tested. ggml's host code takes the newest architecture that was built for
        # to be the one that runs, so its PTX must be no older than its machine code for earlier cards.
        set(virtual 86)
        set(ggml_virtual 90)
    endif()
    list(TRANSFORM real PREPEND "sm_" OUTPUT_VARIABLE names)
    list(TRANSFORM virtual PREPEND "PTX of compute_" OUTPUT_VARIABLE ptx_names)
    string(JOIN ", " names ${names} ${ptx_names})
    list(TRANSFORM real APPEND "-real")
    list(TRANSFORM virtual APPEND "-virtual")
    list(TRANSFORM ggml_virtual APPEND "-virtual")
    # Hopper's own instructions need the suffix a. ggml adds it for 12x, whose code then runs on that card alone.
    list(TRANSFORM real REPLACE "^(90|12[0-9])-" "\\1a-" OUTPUT_VARIABLE own_real)

    set(kernel_architectures ${own_real} ${virtual} PARENT_SCOPE)
    set(ggml_architectures ${real} ${ggml_virtual} PARENT_SCOPE)
    set(cuda_targets "${names}" PARENT_SCOPE)
endfunction()
