set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${library_folder}")
set(warnings -Wall -Wextra -Werror=switch -Wno-missing-field-initializers -Wno-psabi)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(pydflash_headers INTERFACE)
target_include_directories(pydflash_headers INTERFACE . include)
target_include_directories(pydflash_headers SYSTEM INTERFACE "${llama_source}/ggml/include")

add_library(llama_common INTERFACE)
target_include_directories(llama_common SYSTEM INTERFACE "${llama_source}/common" "${llama_source}/include")
target_link_libraries(llama_common INTERFACE "${common_archive}" pydflash-llama -Wl,--gc-sections
                      -Wl,--exclude-libs,libpydflash-common.a)

add_library(llama_mtmd INTERFACE)
target_include_directories(llama_mtmd SYSTEM INTERFACE "${llama_source}/tools/mtmd")
target_link_libraries(llama_mtmd INTERFACE "${mtmd_archive}" pydflash-llama -Wl,--exclude-libs,libpydflash-mtmd.a)

# The vector code is compiled once for each instruction set, and picked at run time.
function(add_isa_kernels name)
    set(flags ${kernel_sanitizers} ${ARGN})
    # Checks build the sets that they will not run as plain, unoptimised code, which takes a tenth of the time.
    if((PYDFLASH_SANITIZE AND NOT name STREQUAL best_instruction_set) OR (quick AND NOT name IN_LIST instruction_sets))
        set(flags -O0)
    endif()
    file(GLOB sources CONFIGURE_DEPENDS kernels/cpu/isa/*.cpp)
    add_library(pydflash_isa_${name} OBJECT ${sources})
    target_link_libraries(pydflash_isa_${name} PRIVATE pydflash_headers)
    target_compile_definitions(pydflash_isa_${name} PRIVATE PYDFLASH_ISA=${name})
    target_compile_options(pydflash_isa_${name} PRIVATE ${warnings} -fopenmp-simd -ffp-contract=off -fno-math-errno
                           -fno-trapping-math ${flags})
    set_target_properties(pydflash_isa_${name} PROPERTIES UNITY_BUILD ON)
    target_sources(pydflash PRIVATE $<TARGET_OBJECTS:pydflash_isa_${name}>)
endfunction()

# Most of a file's compile time goes to its headers, so each top folder is compiled as one unit (a unity build).
# Private names must therefore differ between the files of a folder.
function(compile_by_folder target)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    foreach(source IN LISTS ARGN)
        file(RELATIVE_PATH path "${CMAKE_CURRENT_SOURCE_DIR}" "${source}")
        string(REGEX MATCH "^[a-z]+" folder "${path}")
        set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${folder})
    endforeach()
endfunction()

if(PYDFLASH_SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -O0 -g1)
    # Most code compiles for longer than it runs, but the vector loops do not.
    set(kernel_sanitizers ${sanitizers} -O1)
endif()

set(host_optimisation -O2)
if(quick)
    set(host_optimisation -O1)
endif()

# The instruction sets that this machine runs, with the best last.
file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
set(instruction_sets base)
set(names avx2 avx_vnni avx512 avx512_vnni)
set(needs avx2 avx_vnni avx512bw avx512_vnni)
foreach(name feature IN ZIP_LISTS names needs)
    if(features MATCHES " ${feature}")
        list(APPEND instruction_sets ${name})
    endif()
endforeach()
list(GET instruction_sets -1 best_instruction_set)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(bindings|llama/chat|kernels/cpu/isa)/[^/]*$")
add_library(pydflash SHARED ${sources})
add_library(pydflash::pydflash ALIAS pydflash)
compile_by_folder(pydflash ${sources})
add_isa_kernels(base)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_isa_kernels(avx2 -mavx2 -mfma -mf16c)
    add_isa_kernels(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
    set(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512vl -mavx512bw -mprefer-vector-width=512)
    add_isa_kernels(avx512 ${avx512})
    add_isa_kernels(avx512_vnni ${avx512} -mavx512vnni)
endif()

# The chat code is a library of its own, because it sees common/, whose unicode.h would hide that of src/.
# llama/chat/interrupts.cpp steps in where llama.cpp parses a template. If that function changes, the link fails.
set(jinja_parser _ZN5jinja17parse_from_tokensERKNS_12lexer_resultE)
file(GLOB sources CONFIGURE_DEPENDS llama/chat/*.cpp)
add_library(pydflash_chat OBJECT ${sources})
compile_by_folder(pydflash_chat ${sources})
target_link_libraries(pydflash_chat PRIVATE pydflash_headers llama_common)
target_compile_definitions(pydflash_chat PRIVATE PYDFLASH_JINJA_PARSER="${jinja_parser}")
target_compile_options(pydflash_chat PRIVATE ${warnings} -O1 ${sanitizers} -fvisibility-inlines-hidden)
target_sources(pydflash PRIVATE $<TARGET_OBJECTS:pydflash_chat>)
target_link_options(pydflash PRIVATE -Wl,--wrap=${jinja_parser})

set(cuda_build "")
if(NOT cuda_mode STREQUAL "off")
    set(cuda_build "${CMAKE_CUDA_COMPILER_VERSION} for ${cuda_targets}")
endif()
set_source_files_properties(runtime/backends.cpp PROPERTIES COMPILE_DEFINITIONS
                            "PYDFLASH_LLAMA_PIN=\"${pin_commit}\";PYDFLASH_CUDA_BUILD=\"${cuda_build}\"")
# Of the rest, only this file may see common/.
set_source_files_properties(llama/fit.cpp PROPERTIES COMPILE_OPTIONS "-isystem;${llama_source}/common")
target_compile_features(pydflash PUBLIC cxx_std_20)
target_compile_options(pydflash PRIVATE ${warnings} ${host_optimisation} ${sanitizers} -fvisibility-inlines-hidden)
target_include_directories(pydflash PUBLIC include)
target_include_directories(pydflash SYSTEM PUBLIC "${llama_source}/ggml/include"
                           PRIVATE "${llama_source}/include" "${llama_source}/src" "${llama_source}/ggml/src"
                                   "${llama_source}/vendor")
target_link_directories(pydflash PUBLIC "${library_folder}")
target_link_libraries(pydflash PUBLIC pydflash-ggml-base
                      PRIVATE pydflash_headers llama_mtmd $<LINK_ONLY:llama_common> pydflash-ggml
                              OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(pydflash PUBLIC ${sanitizers} PRIVATE -Wl,-Bsymbolic-functions)
set_target_properties(pydflash PROPERTIES INSTALL_RPATH "$ORIGIN")

if(NOT cuda_mode STREQUAL "off")
    file(GLOB sources CONFIGURE_DEPENDS kernels/cuda/*.cu kernels/cuda/pass/*.cu)
    # Two kernels that must give the same bits cannot leave it to the compiler where to fuse a multiply and an add.
    set(twins pipeline usual_pipeline delta_rule prompt_delta_rule)
    list(TRANSFORM twins REPLACE ".+" "kernels/cuda/pass/\\0.cu")
    set_source_files_properties(${twins} PROPERTIES COMPILE_OPTIONS -fmad=false)
    if(quick)
        set(unoptimised ${sources})
        list(FILTER unoptimised EXCLUDE REGEX "attention_wgmma")  # which CUDA 12.4's assembler would never finish
        set_property(SOURCE ${unoptimised} APPEND PROPERTY COMPILE_OPTIONS -Xcicc=-O1 -Xptxas=-O0)
    endif()
    add_library(pydflash-cuda MODULE ${sources})
    target_link_libraries(pydflash-cuda PRIVATE pydflash_headers)
    target_include_directories(pydflash-cuda SYSTEM PRIVATE "${llama_source}/ggml/src")
    target_compile_options(pydflash-cuda PRIVATE --expt-relaxed-constexpr -Xcompiler=-fvisibility=hidden)
    target_link_options(pydflash-cuda PRIVATE -Wl,--exclude-libs,ALL)
    set_target_properties(pydflash-cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
endif()

if(PYDFLASH_PYTHON)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
    execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
    set(nanobind_ROOT "${nanobind_ROOT}" PARENT_SCOPE)
    find_package(nanobind CONFIG REQUIRED)
    file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
    nanobind_add_module(_native NB_DOMAIN pydflash NB_SUPPRESS_WARNINGS ${sources})
    compile_by_folder(_native ${sources})
    target_include_directories(_native SYSTEM PRIVATE "${llama_source}/include")
    target_link_libraries(_native PRIVATE pydflash pydflash-ggml pydflash_headers)
    target_compile_options(_native PRIVATE ${warnings})
    set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endif()
