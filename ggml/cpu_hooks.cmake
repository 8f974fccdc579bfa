# The hooks that let ggml's CPU backends run a graph on our threads: see native/core/ggml_threads.h. The cpu part runs
# this file at llama.cpp's project() call, and compiles a patched copy in place of ggml-cpu.c.

# Puts `addition` before `place` in the variable `source`, where it must occur exactly once.
function(add_cpu_hook place addition)
    string(FIND "${source}" "${place}" first)
    string(FIND "${source}" "${place}" last REVERSE)
    if(first EQUAL -1 OR NOT first EQUAL last)
        message(FATAL_ERROR "A hook does not apply: ggml-cpu.c must hold '${place}' exactly once")
    endif()
    string(REPLACE "${place}" "${addition}${place}" source "${source}")
    set(source "${source}" PARENT_SCOPE)
endfunction()

function(add_cpu_hooks)
    # Without OpenMP, ggml would start threads of its own for every graph.
    if(NOT GGML_OPENMP_ENABLED)
        message(FATAL_ERROR "ggml's CPU backend needs a compiler with OpenMP")
    endif()
    file(READ "${LLAMA_SOURCE}/ggml/src/ggml-cpu/ggml-cpu.c" source)
    add_cpu_hook("void ggml_barrier(struct ggml_threadpool * tp) {" [[
GGML_BACKEND_API void (*run_threads_hook)(int count, void (*body)(void * pool, int index), void * pool);
GGML_BACKEND_API void (*barrier_hook)(void);
void (*run_threads_hook)(int, void (*)(void *, int), void *);
void (*barrier_hook)(void);
]])
    add_cpu_hook("    #pragma omp barrier" [[
    if (barrier_hook) {
        barrier_hook();
        return;
    }
]])
    add_cpu_hook("enum ggml_status ggml_graph_compute(struct" [[
static void hooked_thread(void * pool, int index) {
    ggml_graph_compute_thread(&((struct ggml_threadpool *) pool)->workers[index]);
}
]])
    add_cpu_hook("    if (n_threads > 1) {\n        #pragma omp parallel" [[
    if (n_threads > 1 && run_threads_hook) {
        atomic_store_explicit(&threadpool->n_graph, n_threads, memory_order_relaxed);
        run_threads_hook(n_threads, hooked_thread, threadpool);
    } else
]])
    set(copy "${CMAKE_BINARY_DIR}/hooked/ggml-cpu.c")
    file(WRITE "${copy}" "${source}")

    get_directory_property(targets DIRECTORY "${LLAMA_SOURCE}/ggml/src" BUILDSYSTEM_TARGETS)
    foreach(target IN LISTS targets)
        get_target_property(sources ${target} SOURCES)
        list(TRANSFORM sources REPLACE "^.*ggml-cpu/ggml-cpu\\.c$" "${copy}")
        set_property(TARGET ${target} PROPERTY SOURCES ${sources})
    endforeach()
endfunction()

cmake_language(DEFER CALL add_cpu_hooks)
