import hashlib
import json
import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from pydflash import ModelError
from pydflash.formats import TYPES, convert, resolve_draft
from tests.formats import dialects
from tests.formats.dialects import as_llama_cpp, assert_same_tensors, contents, types
from tests.support import drafters, targets, tokenizer

# A little above each type's relative error on Gaussian weights.
ERRORS = dict(f32=0, f16=3e-4, bf16=2e-3, q8_0=7e-3, q4_0=0.1, q4_k=0.08, q5_k=0.04, q6_k=0.02)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "draft.gguf"


@pytest.mark.parametrize("type", TYPES)
def test_matrices_get_the_type_and_the_rest_stays_exact(type, tmp_path, out):
    model = drafters.dflash(hidden=256, layers=1)
    convert(model.save(tmp_path), out, type=type)
    stored, (_, tensors) = types(out), contents(out)
    for name, original in as_llama_cpp(model).tensors.items():
        kind = type if original.ndim == 2 else "f32"
        assert stored[name] == kind.upper()
        assert np.linalg.norm(tensors[name] - original) <= ERRORS[kind] * np.linalg.norm(original)


def test_rows_too_short_for_the_type_fall_back_with_a_warning(tmp_path, out):
    with pytest.warns(UserWarning, match="Q4_K needs rows that are a multiple of 256; stored"):
        convert(drafters.dflash2(rank=24).save(tmp_path), out, type="Q4_K")
    names = ("fc.weight", "blk.0.attn_q.weight", "selector_successor.weight")
    assert [types(out)[name] for name in names] == ["Q4_K", "Q8_0", "F16"]


def test_the_cache_keeps_a_checkpoints_own_precision(tmp_path):
    model = drafters.dflash2()
    model.tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in model.tensors.items()}
    path = resolve_draft(model.save(tmp_path))
    assert (types(path)["fc.weight"], types(path)["blk.0.attn_conv_base"]) == ("BF16", "F32")
    expected = {name: tensor.astype(np.float32) for name, tensor in as_llama_cpp(model).tensors.items()}
    assert_same_tensors(contents(path)[1], expected)


def test_a_gguf_drafter_converts_again(tmp_path, out):
    folder = drafters.dspark(draft_vocab=100).save(tmp_path)
    convert(convert(folder, tmp_path / "f32.gguf", type="f32"), out, type="q8_0")
    assert out.read_bytes() == convert(folder, tmp_path / "direct.gguf", type="q8_0").read_bytes()


@pytest.mark.parametrize(
    ("source", "target", "output"),
    [
        ("draft.gguf", None, "draft.gguf"),
        ("draft.gguf", None, "draft/../draft.gguf"),
        ("link.gguf", None, "draft.gguf"),
        ("split/a-00001-of-00002.gguf", None, "split/a-00002-of-00002.gguf"),
        ("split", None, "split/a-00001-of-00002.gguf"),
        ("draft", None, "draft/model.safetensors"),
        ("draft/model.safetensors", None, "draft/config.json"),
        ("draft", None, "draft/pytorch_model.bin"),
        ("draft", "target.gguf", "target.gguf"),
        ("draft", "target", "target/tokenizer.json"),
    ],
)
def test_no_input_is_overwritten(source, target, output, tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    model = drafters.dflash(layers=1)
    (tmp_path / "link.gguf").symlink_to(convert(model.save(tmp_path / "draft"), "draft.gguf"))
    (tmp_path / "split").mkdir()
    file = as_llama_cpp(model)
    dialects.save_split(file, tmp_path / "split" / "a.gguf", len(file.tensors) - 1)
    targets.tiny().save(tmp_path / "target.gguf")
    dialects.target_folder(targets.tiny().as_checkpoint(), tmp_path / "target")
    before = files()
    with pytest.raises(ValueError, match=r"the output .* would"):
        convert(source, output, type="q4_0", target=target)
    assert files() == before


def test_an_earlier_conversion_in_the_sources_folder_is_replaced(tmp_path):
    folder = drafters.dflash().save(tmp_path)
    convert(folder, folder / "model.gguf", type="f32")
    assert types(convert(folder, folder / "model.gguf", type="q8_0"))["fc.weight"] == "Q8_0"


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_target_lends_its_tokenizer_but_not_its_mask(as_folder, target_file, tmp_path, out):
    folder = dialects.target_folder(targets.tiny().as_checkpoint(), tmp_path / "target")
    convert(drafters.dflash2(mask_token=5).save(tmp_path), out, target=folder if as_folder else target_file)
    keys, _ = contents(out)
    assert (keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.merges"]) == (
        tokenizer.TOKENS,
        tokenizer.MERGES,
    )
    assert keys["tokenizer.ggml.mask_token_id"] == 5


def test_a_target_with_several_rope_axes(tmp_path, out):
    target = targets.tiny(targets.HYBRID).save(tmp_path / "target.gguf")
    convert(drafters.dflash2().save(tmp_path), out, target=target)
    assert contents(out)[0]["dflash.rope.dimension_sections"] == [32, 0, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_type": "rnn"}, "no use for pydflash.markov_joint"),
        ({"attention_bias": True}, "no use for blk.0.attn_q.bias"),
        ({"window": 32, "layer_types": [drafters.SLIDING, drafters.FULL]}, "as non-causal"),
    ],
)
def test_what_llama_cpp_cannot_run_earns_a_warning(options, message, target_file, tmp_path, out):
    with pytest.warns(UserWarning, match=message):
        convert(drafters.dspark(**options).save(tmp_path), out, target=target_file)


def test_bad_arguments(target_file, tmp_path, out):
    folder = drafters.dflash(hidden=64).save(tmp_path / "draft")
    for source, output, options, error, message in [
        (folder, out, {"type": "q3"}, ValueError, "type must be one of f32"),
        (folder, out.parent, {}, ValueError, "is a folder"),
        (folder, tmp_path / "absent" / "x.gguf", {}, FileNotFoundError, "absent does not exist"),
        (folder, out, {"target": target_file}, ModelError, "hidden size of 128, but the drafter's is 64"),
        (
            drafters.dflash(vocab=400).save(tmp_path / "v"),
            out,
            {"target": target_file},
            ModelError,
            "for 400",
        ),
        (drafters.arctic().save(tmp_path / "a"), out, {"target": target_file}, ValueError, "only for DFlash"),
        (target_file, out, {}, ModelError, "needs no converting"),
    ]:
        with pytest.raises(error, match=message):
            convert(source, output, **options)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(("type", "value"), [("f16", 1e5), ("q4_0", 1e6), ("q8_0", np.nan)])
def test_a_failure_midway_leaves_the_old_file(type, value, tmp_path, out):
    model = drafters.dflash()
    model.tensors["layers.1.mlp.down_proj.weight"][-1, -1] = value
    out.write_bytes(b"old")
    with pytest.raises(ModelError, match=r"tensor blk\.1\.ffn_down\.weight has values"):
        convert(model.save(tmp_path), out, type=type)
    assert {path.name: path.read_bytes() for path in out.parent.iterdir()} == {out.name: b"old"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_conversion_never_holds_a_whole_tensor(tmp_path, out):
    model, size = drafters.arctic("mlp", width=256), 1 << 26
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    model.config["vocab_size"] = vocab = size // (4 * 256)
    shapes |= dict.fromkeys(["emb.0.weight", "head.0.weight"], (vocab, 256))
    entries, end = {}, 0
    for name, shape in shapes.items():
        entries[name] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [end, end := end + 4 * math.prod(shape)],
        }
    header = json.dumps(entries).encode()
    with open(model.save(tmp_path) / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)  # Zeros that take no room on disk.

    program = """if True:
        import sys
        from pydflash.formats import convert, model, reader, writer
        model._PIECE_ELEMENTS //= 4  # To suit these small tensors.
        def peak():
            return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
        before = peak()
        convert(*sys.argv[1:], type="q8_0")
        print(peak() - before)
    """
    growth = int(subprocess.check_output([sys.executable, "-c", program, tmp_path, out]))
    assert out.stat().st_size > 2 * size / 4
    assert growth < size


def test_a_trained_drafter_converts_to_the_bytes_that_version_0_1_wrote(shared, out):
    convert(shared / "drafters" / "smollm2-135m-dflash2", out, type="q8_0")
    expected = "c45cc391c2110105da8c2da6099baf04ef7802960b5368128323bb9e5562b57a"
    assert hashlib.sha256(out.read_bytes()).hexdigest() == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_trained_drafters_match_llama_cpps_converter(kind, shared, out):
    theirs = shared / "drafters" / f"smollm2-135m-{kind}-q8_0.gguf"
    convert(shared / "drafters" / f"smollm2-135m-{kind}", out, target="HuggingFaceTB/SmolLM2-135M-Instruct")
    (keys, tensors), (their_keys, their_tensors) = contents(out), contents(theirs)
    assert types(out) == types(theirs)
    assert_same_tensors(tensors, their_tensors)
    for key, value in their_keys.items():
        assert key.startswith("general.") or keys[key] == value, key
