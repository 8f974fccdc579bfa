import re
import subprocess
import sys

import pytest

from pydflash import Generator, ModelError, _native
from pydflash.formats import bundled_drafter, convert, describe, fit, resolve_draft, resolve_target
from pydflash.formats.kinds import KINDS
from tests.formats import dialects
from tests.formats.dialects import DIALECTS
from tests.support import drafters, targets


def test_a_target_in_a_file_in_parts_and_in_a_folder(target_file, tmp_path):
    target = targets.tiny()
    parameters = sum(tensor.size for tensor in target.tensors.values())
    parts = dialects.save_split(target, tmp_path / "split.gguf")
    for path in (target_file, parts[0], dialects.target_folder(target.as_checkpoint(), tmp_path / "folder")):
        found = describe(path)
        assert (found.path, found.role, found.kind) == (path, "target", "llama")
        assert (found.layers, found.hidden_size, found.vocab_size) == (4, 128, 300)
        assert (found.parameters, found.types) == (parameters, {"F32": 4 * parameters})
        assert found.settings["context_length"] == 4096


@pytest.mark.parametrize(
    ("dialect", "format"),
    [("z-lab", "Hugging Face folder"), ("llama.cpp", "GGUF"), ("Lucebox", "Lucebox GGUF")],
)
@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_a_drafter_is_described_without_converting_it(kind, dialect, format, tmp_path, private_cache):
    found = describe(DIALECTS[dialect](getattr(drafters, kind)(window=32), tmp_path / "draft"))
    assert (found.format, found.role, found.kind, found.vocab_size) == (format, "drafter", kind, 300)
    assert (found.settings["target_layers"], found.settings["sliding_window"]) == ([1, 3], 32)
    assert not list(private_cache.iterdir())


def test_an_arctic_speculator(tmp_path):
    found = describe(convert(drafters.arctic().save(tmp_path), tmp_path / "arctic.gguf"))
    assert (found.kind, found.hidden_size, found.vocab_size) == ("arctic", 128, 300)
    assert (found.settings["n_predict"], list(found.types)) == (3, ["Q8_0", "F32"])


def test_the_bundled_drafter():
    found = describe(bundled_drafter())
    assert (found.kind, found.hidden_size, found.vocab_size) == ("dflash2", 576, 49152)
    assert "tokenizer" in found.settings  # which llama.cpp requires


def test_a_target_named_alone_has_no_drafter(target_file):
    pair = fit(target_file)
    assert (pair.fits, pair.draft) == (True, None)
    assert list(pair.memory) == ["target weights", "target cache", "scratch"]


@pytest.mark.parametrize(
    ("options", "error"),
    [({"n_ctx": -1}, ValueError), ({"n_parallel": 1.5}, TypeError)],
    ids=["n_ctx", "slots"],
)
def test_bad_capacities(options, error, target_file):
    with pytest.raises(error, match=next(iter(options))):
        fit(target_file, **options)


PAIRS = {
    "dflash2": ("llama", drafters.dflash2, None),
    "hybrid": (targets.HYBRID, drafters.dspark, None),
    "arctic": (targets.FEATURELESS, drafters.arctic, None),
    "padded": ("llama", lambda: dialects.as_llama_cpp(drafters.dflash2(vocab=320)), None),
    "width": ("llama", lambda: drafters.dflash2(hidden=64), "hidden size is 64, but the target's is 128"),
    "vocabulary": ("llama", lambda: drafters.arctic(vocab=320), "size is 320, but the target's is 300"),
    "mask": ("llama", lambda: dialects.as_llama_cpp(drafters.dflash(mask_token=300)), "mask token is 300"),
    "depth": ("llama", lambda: drafters.dflash(target_layers=6), "6 layers, but this one has 4"),
    "layer": ("llama", lambda: dialects.as_lucebox(drafters.dflash(feature_layers=[4])), "reads layer 4"),
    "featureless": (targets.FEATURELESS, drafters.dflash2, "no features for the architecture qwen2"),
}


@pytest.mark.parametrize("case", PAIRS)
def test_fit_agrees_with_the_generator(case, tmp_path):
    architecture, build, problem = PAIRS[case]
    paths = targets.tiny(architecture).save(tmp_path / "target.gguf"), build().save(tmp_path / "draft")
    if problem is None:
        assert fit(*paths).fits
        assert len(Generator(*paths, device="cpu", n_ctx=64).generate("a", max_tokens=3).tokens) == 3
    else:
        (found,) = fit(*paths).problems
        assert problem in found
        with pytest.raises(ModelError):
            Generator(*paths, device="cpu", n_ctx=64)


@pytest.mark.parametrize("n_ctx", [40, 1000])
def test_the_draft_cache_is_the_generators(n_ctx, device, target_file, tmp_path):
    model = drafters.dflash2(window=32, layer_types=[drafters.SLIDING, drafters.FULL, drafters.SLIDING])
    draft = convert(model.save(tmp_path), tmp_path / "draft.gguf")
    info = Generator(target_file, draft, device=device, n_ctx=n_ctx, n_parallel=3).info
    assert fit(target_file, draft, n_ctx, 3, device=device).memory["draft cache"] == info.draft_cache_bytes


@pytest.mark.parametrize("architecture", [targets.HYBRID, targets.SLIDING])
def test_the_target_cache_is_what_llama_cpp_reports(architecture, tmp_path, monkeypatch):
    paths = targets.tiny(architecture).save(tmp_path / "target.gguf"), drafters.dflash2().save(tmp_path)
    expected = fit(*paths, 1000, 3, device="cpu").memory["target cache"]
    Generator(*paths, device="cpu", n_ctx=64).close()  # Only the first load makes the check's contexts.
    monkeypatch.setenv("PYDFLASH_VERBOSE", "1")
    program = (
        "import pydflash, sys; pydflash.Generator(*sys.argv[1:], device='cpu', n_ctx=1000, n_parallel=3)"
    )
    log = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, check=True).stderr
    # The log begins with the small context that serves only the graph's import, and is then freed.
    sizes = re.findall(rb"(?:KV|RS) buffer size = +([\d.]+) MiB", log.partition(b"reserve took")[2])
    assert sum(map(float, sizes)) == pytest.approx(expected / 2**20, abs=0.01)


def test_folders_are_sized_as_their_conversions_are(tmp_path, private_cache):
    target = dialects.target_folder(targets.tiny().as_checkpoint(), tmp_path / "target")
    draft = drafters.dspark().save(tmp_path / "draft")
    found = fit(target, draft, 1000, 2, device="cpu")
    assert found.fits
    assert not list(private_cache.iterdir())
    assert found.memory == fit(resolve_target(target), resolve_draft(draft), 1000, 2, device="cpu").memory


def test_a_folder_that_only_the_loader_refuses_is_refused_under_its_own_name(tmp_path):
    folder = drafters.dflash2(top_k=65).save(tmp_path / "draft")
    with pytest.raises(ModelError, match=f"^{re.escape(str(folder))}: dflash.selector_top_k"):
        describe(folder)


def test_both_sides_of_the_binding_know_the_same_kinds():
    assert {kind.name for kind in _native.drafter_kinds() if kind.architecture} == {
        "dflash",
        *(kind.name for kind in KINDS),
    }
