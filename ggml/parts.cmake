# Builds the parts of llama.cpp (CMakeLists.txt, common/ and mtmd/) in the user's cache, where every later
# build of pydflash finds them.
include("${CMAKE_CURRENT_LIST_DIR}/pin.cmake")
include(ProcessorCount)

# Sets `out` to the part's libraries. Further arguments go to its configure step.
function(build_ggml_part out part)
    set(project "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
    set(files CMakeLists.txt)
    if(part STREQUAL "core")
        set(hooks hooks.cmake)
    elseif(part STREQUAL "cpu")
        set(hooks cpu_hooks.cmake)
    elseif(part STREQUAL "common")
        string(APPEND project /common)
        list(APPEND files log.cpp)
    elseif(part STREQUAL "mtmd")
        string(APPEND project /mtmd)
    endif()
    list(APPEND files ${hooks})
    list(TRANSFORM files PREPEND "${project}/")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
    set(options -DPART=${part} "-DLLAMA_SOURCE=${llama_source}" -DCMAKE_BUILD_TYPE=Release ${ARGN})
    set(recipe "")
    foreach(file IN LISTS files)
        file(SHA256 "${file}" hash)
        string(APPEND recipe "${hash}")
    endforeach()
    string(SHA256 key "${recipe} ${options} ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
    string(SUBSTRING "${key}" 0 12 key)
    set(folder "${user_cache}/${part}-${key}")

    file(LOCK "${folder}.lock" GUARD FUNCTION)
    if(NOT EXISTS "${folder}/lib")
        set(jobs "$ENV{CMAKE_BUILD_PARALLEL_LEVEL}")
        if(NOT jobs)
            ProcessorCount(jobs)
        endif()
        message(STATUS "Building the ${part} part of llama.cpp in ${folder}; this happens once")
        # An interrupted build goes on where it stopped, perhaps from another checkout and with other tools.
        file(COPY ${files} DESTINATION "${folder}")
        list(REMOVE_ITEM options -DPART=common -DPART=mtmd)  # which are projects of their own
        if(hooks)
            list(APPEND options "-DCMAKE_PROJECT_llama.cpp_INCLUDE=${folder}/${hooks}")
        endif()
        execute_process(
            COMMAND "${CMAKE_COMMAND}" -S "${folder}" -B "${folder}/work" -G "${CMAKE_GENERATOR}" ${options}
                    "-DOUTPUT_DIR=${folder}/work/lib" "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
                    "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}" --log-level=WARNING
            RESULT_VARIABLE failed)
        if(failed)
            file(REMOVE_RECURSE "${folder}")
            message(FATAL_ERROR "The ${part} part of llama.cpp could not be configured; see the messages above")
        endif()
        execute_process(COMMAND "${CMAKE_COMMAND}" --build "${folder}/work" --parallel ${jobs}
                        COMMAND_ERROR_IS_FATAL ANY)
        file(RENAME "${folder}/work/lib" "${folder}/lib")
        file(REMOVE_RECURSE "${folder}/work")
    endif()
    file(GLOB libraries "${folder}/lib/*")
    set(${out} ${libraries} PARENT_SCOPE)
endfunction()
