import pytest

from tests.support.benchmarks import figures


@pytest.mark.slow
def test_each_type_is_timed_and_then_the_avx2_kernels():
    lines = figures("cpu.py", "--types", "q3_k", "--layers", 1, "--prompt", 33, "--repeats", 1, "-t", 1)
    assert [line["type"] for line in lines] == ["q4_k", "q3_k", "q4_k"]
    assert lines[-1]["kernels"] in ("avx2", "base")
    assert all(len(line["ours_ms"]) == 3 and min(line["ours_ms"]) > 0 for line in lines)
