"""Damaged GGUF files and checkpoints give ModelError from their headers alone."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from pydflash import ModelError
from pydflash.formats import header, resolve_draft, resolve_target
from tests.formats import dialects
from tests.support import drafters, targets

HUGE = struct.pack("<Q", 1 << 60)
TENSOR = b"output_norm.weight"


@pytest.fixture(params=["target", "drafter"])
def sound(request, tmp_path):
    """A model, and a function that resolves given bytes in its role."""
    is_target = request.param == "target"
    file = targets.tiny(layers=1) if is_target else dialects.as_llama_cpp(drafters.dflash2(layers=1))
    path = file.save(tmp_path / "model.gguf")

    def resolve(data):
        path.write_bytes(data)
        return (resolve_target if is_target else resolve_draft)(path)

    return path.read_bytes(), resolve


def patched(data, after, offset, new):
    at = data.index(after) + len(after) + offset
    return data[:at] + new + data[at + len(new) :]


def test_a_file_cut_anywhere(sound):
    data, resolve = sound
    for size in [*range(64), *range(64, 9000, 61), len(data) // 2, len(data) - 1]:
        with pytest.raises(ModelError, match=r"model\.gguf: .*(empty|not a GGUF|cut short|truncated)"):
            resolve(data[:size])


@pytest.mark.parametrize(
    ("after", "offset", "new", "message"),
    [
        (b"GGUF", 0, b"\0\0\0\3", "GGUF version 50331648"),
        (b"GGUF", 4, HUGE, "claims .* tensors"),
        (b"GGUF", 12, HUGE, "claims .* keys"),
        (b"GGUF", 20, HUGE, "claims .* bytes in a string"),
        (b"general.architecture", 0, b"\x63", "unknown GGUF type 99"),
        (b"general.architecture", 4, struct.pack("<Q", 1 << 26), "cut short or damaged"),
        (b"general.architecture", -1, b"\n", "is not a name"),
        (b"general.architecture", -1, b"x", "general.architecture is missing"),
        (b"tokenizer.ggml.tokens", 4, b"\x09", "unknown GGUF type 9"),
        (b"tokenizer.ggml.tokens", 8, HUGE, "claims .* strings in lists"),
        (b"tokenizer.ggml.tokens", 16, b"\xff" * 8, "cut short or damaged"),
        (b".block_count", 4, b"\xff" * 4, "block_count must be an integer from 0 to 512"),
        (b".block_count", 0, b"\x06", "block_count must be an integer"),
        (b".embedding_length", 4, b"\xff" * 4, "embedding_length must be"),
        (b".head_count", 4, b"\xff" * 4, "head_count must be"),
        (b"blk.0.attn_v", -1, b"q", "attn_q.weight appears twice"),
        (TENSOR, 0, b"\x05", "has 5 axes"),
        (TENSOR, 4, HUGE, "truncated: tensor .*output_norm"),
        (TENSOR, 4, bytes(8), r"cannot have shape \[0\]"),
        (TENSOR, 12, b"\x63", "ggml type 99"),
        (TENSOR, 12, b"\x1a", "cannot have type I32"),
        (TENSOR, 16, HUGE, "does not start where"),
    ],
)
def test_a_damaged_field_is_named_and_nothing_is_allocated_for_it(after, offset, new, message, sound):
    data, resolve = sound
    data = patched(data, after, offset, new)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=message):
            resolve(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html>", "a web page"),
        (HUGE * 8, "not a (GGUF|sound safetensors) file"),
    ],
)
@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_a_failed_download(name, data, message, tmp_path):
    (drafters.dflash().save(tmp_path) / name).write_bytes(data)
    with pytest.raises(ModelError, match=message):
        resolve_draft(tmp_path / name)


def test_truncated_safetensors(tmp_path):
    file = drafters.dflash().save(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ModelError, match="not a sound safetensors file"):
        resolve_draft(tmp_path)


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"[" * 100_000, b"\xff\xff", b"9" * 5000], ids=len)
def test_a_broken_config(text, tmp_path):
    (drafters.dflash().save(tmp_path) / "config.json").write_bytes(text)
    with pytest.raises(ModelError, match=r"config\.json"):
        resolve_draft(tmp_path)


def test_split_files(tmp_path):
    first, second, third, last = dialects.save_split(targets.tiny(), tmp_path / "model.gguf")
    assert resolve_target(first) == resolve_target(third) == first

    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(ModelError, match=f"{last.name}: the file is truncated"):
        resolve_target(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ModelError, match="is not part 3 of this model"):
        resolve_target(first)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name} is missing"):
        resolve_target(first)
    with pytest.raises(ModelError, match=r"split\.count is 4"):
        resolve_target(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(FileNotFoundError, match="first part"):
        resolve_target(third)


def test_the_table_of_types_agrees_with_the_gguf_package():
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    common = theirs.keys() & header.TYPES.keys()
    assert {kind: header.TYPES[kind] for kind in common} == {kind: theirs[kind] for kind in common}
    assert {theirs[kind][0] for kind in theirs.keys() - common} == {"Q8_1", "Q8_K", "I8", "I16", "F64"}


def test_the_header_agrees_with_the_gguf_package(target_file):
    keys, tensors = dialects.contents(target_file)
    found = header.read_header(target_file, vocabulary=True)
    assert found.keys == keys
    for name, entry in found.tensors.items():
        values = np.fromfile(entry.file, np.float32, entry.nbytes // 4, offset=entry.start)
        np.testing.assert_array_equal(values.reshape(entry.shape), tensors.pop(name))
    assert not tensors
