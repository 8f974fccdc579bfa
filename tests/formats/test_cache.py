import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from pydflash.formats import cache_dir, convert, resolve_draft, resolve_target
from pydflash.formats.files import written_whole
from tests.formats.dialects import as_llama_cpp, assert_same_tensors, contents
from tests.support import drafters

# Converts a drafter, and after writing some of its tensors says so and waits for a line.
PAUSING = """if True:
    import sys
    from pydflash.formats import resolve_draft, writer
    encoded = writer._encoded
    def pausing(name, *rest):
        if name == "blk.1.attn_q.weight":
            print("midway", flush=True)
            input()
        return encoded(name, *rest)
    writer._encoded = pausing
    print("started", flush=True)
    print(resolve_draft(sys.argv[1]))
"""


def start(folder):
    command = [sys.executable, "-c", PAUSING, folder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "started\n"
    return process


def models(cache):
    return [path for path in (cache / "models").iterdir() if path.suffix != ".lock"]


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("PYDFLASH_CACHE", "~/own")
    assert cache_dir() == Path("/home/user/own")
    monkeypatch.delenv("PYDFLASH_CACHE")
    assert cache_dir() == Path("/xdg/pydflash")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_dir() == Path("/home/user/.cache/pydflash")


def test_a_source_is_converted_once_under_any_name(tmp_path, monkeypatch, capsys):
    folder = drafters.dflash().save(tmp_path / "draft")
    monkeypatch.chdir(folder)
    assert resolve_draft(folder) == resolve_draft(".") == resolve_draft(Path("../draft"))
    assert capsys.readouterr().err.count("converting draft") == 1


def test_a_changed_source_replaces_its_conversion(tmp_path, private_cache):
    weights = drafters.dflash().save(tmp_path) / "model.safetensors"
    before = weights.stat()
    resolve_draft(tmp_path)
    changed = drafters.dflash(seed=1)
    changed.save(tmp_path)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` and `rsync -t` can.
    path = resolve_draft(tmp_path)
    np.testing.assert_array_equal(contents(path)[1]["fc.weight"], changed.tensors["fc.weight"])
    assert models(private_cache) == [path]


def test_folders_of_one_name_do_not_share_a_conversion(tmp_path):
    paths = {resolve_draft(drafters.dflash().save(tmp_path / run / "final")) for run in "ab"}
    assert len(paths) == 2
    assert all(path.exists() for path in paths)


def test_a_damaged_conversion_is_made_again(tmp_path):
    path = resolve_draft(drafters.dflash().save(tmp_path))
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert resolve_draft(tmp_path).read_bytes() == whole


def test_a_second_process_waits_for_the_first(tmp_path, private_cache):
    model = drafters.dflash2()
    with start(model.save(tmp_path)) as first:
        assert first.stdout.readline() == "midway\n"
        with start(tmp_path) as second:
            print(file=first.stdin, flush=True)
            second.stdin.close()
            (path,) = {process.stdout.read().strip() for process in (first, second)}
    assert models(private_cache) == [Path(path)]
    assert_same_tensors(contents(path)[1], as_llama_cpp(model).tensors)


def test_a_process_killed_midway_leaves_a_sound_cache(tmp_path, private_cache):
    model = drafters.dflash2()
    with start(model.save(tmp_path)) as process:
        assert process.stdout.readline() == "midway\n"
        process.send_signal(signal.SIGKILL)
    assert [path.suffix for path in models(private_cache)] == [".partial"]
    path = resolve_draft(tmp_path)
    assert models(private_cache) == [path]
    assert_same_tensors(contents(path)[1], as_llama_cpp(model).tensors)


def test_an_unwritable_cache_stops_nothing(target_file, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYDFLASH_CACHE", str(tmp_path / "file" / "cache"))
    assert resolve_target(target_file) == target_file
    model = drafters.dflash()
    with pytest.warns(UserWarning, match="set PYDFLASH_CACHE"):
        path = resolve_draft(model.save(tmp_path / "draft"))
    assert_same_tensors(contents(path)[1], as_llama_cpp(model).tensors)


@pytest.fixture
def public_folder():
    """Only its owner can enter pytest's own temporary folder."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(umask)


@pytest.mark.parametrize("closed", ["", "home", "home/draft", "home/draft/model.safetensors"])
def test_a_conversion_is_as_private_as_its_source(public_folder, closed):
    (public_folder / "home").mkdir()
    source = drafters.dflash().save(public_folder / "home/draft")
    (source / "model.safetensors").chmod(0o644)
    assert resolve_draft(source).stat().st_mode & 0o777 == 0o644
    if closed:
        (public_folder / closed).chmod(0o700)
    copies = resolve_draft(source), convert(source, public_folder / "out.gguf", type="f32")
    assert [copy.stat().st_mode & 0o777 for copy in copies] == [0o600 if closed else 0o644] * 2


def test_a_private_conversion_is_private_while_it_is_written(tmp_path, private_cache):
    tmp_path.chmod(0o700)
    with start(drafters.dflash2().save(tmp_path)) as process:
        assert process.stdout.readline() == "midway\n"
        modes = [path.stat().st_mode & 0o777 for path in models(private_cache)]
        process.kill()
    assert modes == [0o600]


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, private_cache):
    source = drafters.dflash().save(tmp_path / "draft")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{private_cache}/models has no room .* set PYDFLASH_CACHE"):
            resolve_draft(source)
        with pytest.raises(OSError, match=r"out\.gguf"):
            convert(source, tmp_path / "out.gguf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (models(private_cache), list(tmp_path.iterdir())) == ([], [source])


def test_an_error_with_no_number_keeps_its_words(tmp_path):
    with (
        pytest.raises(OSError, match=r"^the share is gone$"),
        written_whole(tmp_path / "file", private=False),
    ):
        raise OSError("the share is gone")
    assert not list(tmp_path.iterdir())
