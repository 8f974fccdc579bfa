"""A short run of the text parsers' fuzzer."""

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("jsonschema")

from tests.fuzz import text


@pytest.mark.parametrize("check", text.CHECKS, ids=lambda check: check.__name__)
def test_random_inputs_work_or_are_refused(check):
    assert [text.run(check, seed) for seed in range(60)].count("worked") >= 5
