import json
import re
import sys
from pathlib import Path

import pytest

import pydflash
from pydflash import formats
from pydflash.cli import generate
from tests.support import drafters, targets


def rows(result):
    return dict(re.split("  +", line, maxsplit=1) for line in result.out.splitlines() if line)


def test_info_describes_the_build(run):
    record = json.loads(run("info", "--json").out)
    assert record["build"] == pydflash.build_info()
    assert [device["name"] for device in record["devices"]] == [device.name for device in pydflash.devices()]
    for table in (rows(run("info")), rows(run("--list-devices"))):
        assert pydflash.devices()[0].description in table["cpu"]
        assert table.get("GPU problem") == record["gpu_problem"] == pydflash.gpu_problem()


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "arctic"])
def test_info_describes_a_drafter(run, files, kind):
    table = rows(run("info", files.folder / kind))
    assert (table["kind"], table["format"], table["hidden size"]) == (kind, "Hugging Face folder", "128")
    record = json.loads(run("info", "--json", "-md", getattr(files, kind)).out)
    assert (record["role"], record["kind"], record["path"]) == ("drafter", kind, str(getattr(files, kind)))


def test_info_sizes_a_pair(run, files):
    assert rows(run("info", files.target, files.dflash2))["they fit"] == "yes"
    record = json.loads(run("info", files.target, "-c", 1000, files.dflash2, "-np", 2, "--json").out)
    expected = formats.fit(files.target, files.dflash2, 1000, 2)
    assert (record["fits"], record["memory"], record["total_bytes"]) == (
        True,
        expected.memory,
        expected.total_bytes,
    )
    assert "target cache" in rows(run("info", files.target, "-c", 1000))
    assert "target cache" not in rows(run("info", files.target))


def test_info_names_the_kernels_that_a_generator_gets(run, files, tmp_path):
    kernels = pydflash.Generator(files.target, False).info.kernels
    assert rows(run("info", files.target, files.dflash2))["kernels"] == f"{kernels}, exact"
    odd = targets.tiny(head_dim=12, heads=2).save(tmp_path / "odd.gguf")  # Our kernels want multiples of 8.
    reason = pydflash.Generator(odd, False).info.inexact_reason
    assert rows(run("info", odd, "-c", 64))["kernels"] == f"ggml, not exact, since {reason}"
    record = json.loads(run("info", odd, "-c", 64, "--json").out)
    assert (record["kernels"], record["exact"], record["inexact_reason"]) == ("ggml", False, reason)


@pytest.mark.parametrize("architecture", targets.ARCHITECTURES)
def test_a_dry_run_traces_every_architecture_as_a_generator_does(architecture, tmp_path):
    file = targets.tiny(architecture).save(tmp_path / "target.gguf")
    fit, info = formats.fit(file, False, 64), pydflash.Generator(file, False, n_ctx=64).info
    assert (fit.kernels, fit.inexact_reason) == (info.kernels, info.inexact_reason)
    assert info.exact == (architecture != targets.ALIBI or info.device == "cpu")


def test_info_fails_on_a_pair_that_does_not_fit(run, files, tmp_path):
    result = run("info", "-m", files.target, "-md", drafters.dflash2(hidden=64).save(tmp_path / "narrow"))
    assert (result.status, rows(result)["they fit"]) == (1, "no")
    assert "hidden size is 64, but the target's is 128" in result.err


def test_info_refuses_what_is_no_model(run):
    assert "missing.gguf" in run("info", "missing.gguf").error()
    assert "GGUF" in run("info", __file__).error()
    assert "at most" in run("info", "a", "b", "c").error(status=2)


def test_convert_writes_a_drafter_that_generates(run, ask, files, tmp_path):
    output = tmp_path / "my draft.gguf"
    result = run("convert", files.folder / "dflash2", "-o", output, "--type", "F16", "--target", files.target)
    assert (result.status, result.out) == (0, "")
    assert f"wrote {output}" in result.err
    written = formats.describe(output)
    assert (next(iter(written.types)), written.settings["tokenizer"]) == ("F16", "gpt2")
    assert ask("-md", output, "-p", "hello").out == ask("-p", "hello").out


def test_convert_warns_and_fails_in_one_line(run, files, tmp_path):
    source = files.folder / "dflash2"
    warning, _ = run("convert", source, "-o", tmp_path / "out.gguf", "--type", "q4_k").err.splitlines()
    assert warning.startswith("warning: ")
    assert "does not exist" in run("convert", source, "-o", tmp_path / "no" / "out.gguf").error()
    assert "q3_k" in run("convert", source, "-o", "out.gguf", "--type", "q3_k").error(status=2)
    assert "required" in run("convert", source).error(status=2)


def test_a_hybrid_target_on_ggmls_kernels_says_so_and_takes_a_chain_for_a_tree(ask, tmp_path, monkeypatch):
    hybrid = ("-m", targets.tiny(targets.HYBRID).save(tmp_path / "hybrid.gguf"), "-p", "hello")
    assert ", exact\n" in ask(*hybrid, "--spec-mode", "tree").err
    monkeypatch.setenv("PYDFLASH_KERNELS", "off")
    assert "kernels: ggml, not exact, since PYDFLASH_KERNELS is off" in ask(*hybrid).err
    tree, chain = (ask(*hybrid, "--temp", "0", "--spec-mode", mode) for mode in ("tree", "chain"))
    assert (tree.status, tree.out) == (0, chain.out)


def test_bench_gets_the_rest_of_the_line(run):
    result = run("bench", "round", "--help")
    assert result.status == 0 and result.out.startswith("usage: pydflash bench round")


def test_serve_gets_the_rest_of_the_line(run):
    result = run("serve", "--help")
    assert result.status == 0 and "--port" in result.out


def test_serve_without_its_extra_says_how_to_install_it(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "pydflash.server.runner", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[server]'" in run("serve", "-m", "missing.gguf").error()


def test_the_manual_has_every_flag():
    pages = [Path(__file__).parents[2] / "docs" / page for page in ("command.md", "flags.md")]
    manual = {flag for page in pages for flag in re.findall(r"-[\w-]+", page.read_text())}
    shown = set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", generate._parser().format_help(), re.MULTILINE))
    assert "--ddtree-budget" in shown
    assert shown - manual == set()
