"""The thread pool, and ggml's graphs on it."""

import subprocess


def test_the_thread_pool(compile_program):
    program = compile_program("threads", "-pthread")
    for case in ("every_task_runs_once", "an_exception_comes_out", "nothing_waits_for_an_absent_worker"):
        assert subprocess.check_output([program, case], text=True, timeout=120) == "", case
