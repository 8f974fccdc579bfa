"""Targets whose headers are sound, but that llama.cpp refuses or aborts on."""

import subprocess
import sys

import pytest

from pydflash import ModelError
from pydflash.formats import probe, resolve_target
from tests.support import targets, tokenizer


@pytest.fixture
def probes(monkeypatch):
    """The commands of the child processes that have been started."""
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, **o: commands.append(command) or run(command, **o))
    return commands


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"llama.block_count": 0}, "did not survive a probe load .*GGML_ASSERT"),
        ({"tokenizer.ggml.tokens": ["a", *tokenizer.TOKENS[1:]]}, "did not survive a probe load .*token"),
        ({"llama.block_count": 5}, r"blk\.4\.attn_norm"),
        ({"llama.feed_forward_length": 128}, "ffn_gate.* wrong shape"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "unheard-of"),
    ],
)
def test_the_error_is_llama_cpps_own_and_is_not_remembered(change, message, probes, tmp_path):
    target = targets.tiny()
    target.metadata |= change
    path = target.save(tmp_path / "target.gguf")
    for _ in range(2):
        with pytest.raises(ModelError, match=rf"target\.gguf: .*{message}"):
            resolve_target(path)
    assert len(probes) == 2


def test_a_sound_file_is_tried_once_until_it_changes(probes, tmp_path):
    path = targets.tiny().save(tmp_path / "target.gguf")
    resolve_target(path)
    resolve_target(path)
    assert len(probes) == 1
    resolve_target(targets.tiny(seed=1).save(path))
    assert len(probes) == 2


def test_a_later_process_neither_tries_the_file_nor_imports_the_converter(target_file):
    resolve_target(target_file)
    program = """if True:
        import subprocess, sys
        from pydflash.formats import resolve_target
        del subprocess.run
        resolve_target(sys.argv[1])
        print(sorted({"gguf", "huggingface_hub", "safetensors"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", program, target_file], text=True) == "[]\n"


def test_a_probe_that_does_not_end_is_stopped(target_file, monkeypatch):
    monkeypatch.setattr(probe, "SECONDS", 0)
    with pytest.raises(ModelError, match="did not finish a probe load"):
        resolve_target(target_file)
