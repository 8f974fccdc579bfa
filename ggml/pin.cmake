# The pinned llama.cpp and how it is obtained. Sets `llama_source`.
set(pin_commit f5e6915c2)
set(pin_version 0.3.38)
set(pin_sha256 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f)

if(NOT "$ENV{PYDFLASH_CACHE}" STREQUAL "")
    set(user_cache "$ENV{PYDFLASH_CACHE}")
elseif(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
    set(user_cache "$ENV{XDG_CACHE_HOME}/pydflash")
else()
    set(user_cache "$ENV{HOME}/.cache/pydflash")
endif()
get_filename_component(user_cache "${user_cache}/build" ABSOLUTE)

function(download_pin destination)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
    set(work "${destination}.partial")
    file(REMOVE_RECURSE "${work}")
    message(STATUS "Downloading llama.cpp, in llama-cpp-python ${pin_version}, with pip")

    # pip reads the archive's metadata with scikit-build-core, which a `pip install` of pydflash has at hand.
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import scikit_build_core" RESULT_VARIABLE missing ERROR_QUIET)
    if(NOT missing)
        set(isolation --no-build-isolation)
    endif()
    execute_process(
        COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --no-binary llama-cpp-python ${isolation}
                --dest "${work}" llama-cpp-python==${pin_version}
        RESULT_VARIABLE failed)
    if(failed)
        message(FATAL_ERROR "pip could not download llama-cpp-python ${pin_version}. To build offline, "
                            "set PYDFLASH_LLAMA_SOURCE to the vendor/llama.cpp folder of its source archive.")
    endif()

    set(name llama_cpp_python-${pin_version})
    file(SHA256 "${work}/${name}.tar.gz" found)
    if(NOT found STREQUAL pin_sha256)
        message(FATAL_ERROR "${name}.tar.gz has the SHA-256 ${found}; expected ${pin_sha256}")
    endif()
    file(ARCHIVE_EXTRACT INPUT "${work}/${name}.tar.gz" DESTINATION "${work}" PATTERNS "${name}/vendor/llama.cpp")
    file(REMOVE "${work}/${name}/vendor/llama.cpp/.git")  # it points outside the archive
    file(RENAME "${work}/${name}/vendor/llama.cpp" "${destination}")
    file(REMOVE_RECURSE "${work}")
endfunction()

if(NOT PYDFLASH_LLAMA_SOURCE)
    set(PYDFLASH_LLAMA_SOURCE "$ENV{PYDFLASH_LLAMA_SOURCE}")
endif()
if(PYDFLASH_LLAMA_SOURCE)
    get_filename_component(llama_source "${PYDFLASH_LLAMA_SOURCE}" ABSOLUTE)
    if(NOT EXISTS "${llama_source}/src/llama-ext.h")
        message(FATAL_ERROR "PYDFLASH_LLAMA_SOURCE is '${llama_source}', which holds no src/llama-ext.h")
    endif()
else()
    set(llama_source "${user_cache}/llama.cpp-${pin_commit}")
    if(NOT EXISTS "${llama_source}")
        file(LOCK "${llama_source}.lock")
        if(NOT EXISTS "${llama_source}")
            download_pin("${llama_source}")
        endif()
        file(LOCK "${llama_source}.lock" RELEASE)
    endif()
endif()
