import pytest

from pydflash.formats import bundled_drafter, convert, describe, fit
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
    assert "tokenizer" not in found.settings


def test_a_target_named_alone_has_no_drafter(target_file):
    pair = fit(target_file)
    assert (pair.fits, pair.draft, list(pair.memory)) == (True, None, ["target weights", "target cache"])


@pytest.mark.parametrize(
    ("options", "error"),
    [({"n_ctx": 0}, ValueError), ({"n_parallel": 1.5}, TypeError)],
    ids=["n_ctx", "lanes"],
)
def test_bad_capacities(options, error, target_file):
    with pytest.raises(error, match=next(iter(options))):
        fit(target_file, **options)
