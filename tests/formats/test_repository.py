"""Which of a repository's files are taken, in the layouts that publishers use."""

import pytest

from pydflash import ModelError
from pydflash.formats import resolve_draft, resolve_target
from pydflash.formats.repository import choose
from pydflash.formats.resolve import TARGET_CHOICES, drafter_choices
from tests.formats.dialects import as_llama_cpp
from tests.support import drafters, targets

CHECKPOINT = {"config.json": 1, "model.safetensors": 1600}


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        ({"m-F16.gguf": 1600, "m-Q8_0.gguf": 850, "m-Q4_K_M.gguf": 480}, "", "m-Q4_K_M.gguf"),
        ({"m-BF16.gguf": 1600, "m-F16.gguf": 1600, "a-mmproj-F16.gguf": 90}, "f16", "m-F16.gguf"),
        ({"m-Q4_K_M.gguf": 480}, "Q4_K", None),
        ({"archive/m-Q4_0.gguf": 450, "m-Q4_0.gguf": 450}, "Q4_0", "m-Q4_0.gguf"),
        ({"archive/m-Q4_0.gguf": 450, "m-Q4_0.gguf": 450}, "archive/m-Q4_0.gguf", "archive/m-Q4_0.gguf"),
        ({"m-Q4_0.gguf": 450}, "archive/m-Q4_0.gguf", None),
        ({"a.imatrix.gguf": 5, "imatrix.gguf": 5, "m-IQ2_M-imatrix.gguf": 270}, "", "m-IQ2_M-imatrix.gguf"),
        ({"m-mtp-IQ2_M.gguf": 280, "m-BF16.gguf": 1600}, "IQ2_M", "m-mtp-IQ2_M.gguf"),
        ({"m-MTP-Q8_0.gguf": 90, "m-Q8_0.gguf": 850}, "Q8_0", "m-Q8_0.gguf"),
        ({"MTP/m-MTP-Q8_0.gguf": 90, "m-draft-Q8_0.gguf": 90, "m-Q3_K_M.gguf": 400}, "Q8_0", None),
        ({"DFlash2/m-Q4_K_M.gguf": 40, "m-Q8_0.gguf": 850}, "", "m-Q8_0.gguf"),
        ({"m-Q8_0.gguf": 850, **CHECKPOINT}, "", "m-Q8_0.gguf"),
        ({"dflash-m-Q8_0.gguf": 90, **CHECKPOINT}, "", "config.json model.safetensors"),
        (
            {"Q8_0/m-Q8_0-00002-of-00002.gguf": 849, "Q8_0/m-Q8_0-00001-of-00002.gguf": 1},
            "",
            "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf",
        ),
    ],
)
def test_a_target(files, tag, chosen):
    assert choose(files, tag, TARGET_CHOICES) == (chosen or "").split()


@pytest.mark.parametrize(
    ("sidecars", "tag", "kinds", "chosen"),
    [
        ("dflash-m.gguf dspark-m.gguf mtp-m.gguf eagle3-m.gguf", "", [], "mtp-m.gguf"),
        ("dflash-m.gguf m-DSpark.gguf eagle3-m.gguf", "", [], "m-DSpark.gguf"),
        ("dflash2-m.gguf mtp-m.gguf", "", ["dflash", "dflash2"], "dflash2-m.gguf"),
        ("mtp-m.gguf m-draft.gguf", "", ["simple"], "m-Q4_K_M.gguf"),
        ("mtp-m-BF16.gguf mtp-m-Q4_0.gguf mtp-m-Q8_0.gguf", "", [], "mtp-m-Q4_0.gguf"),
        ("mtp-m-BF16.gguf mtp-m-F16.gguf mtp-m-Q4_0.gguf", "F16", [], "mtp-m-F16.gguf"),
        ("mtp-m-BF16.gguf mtp-m-Q8_0.gguf", "Q6_K", [], "mtp-m-Q8_0.gguf"),
        ("MTP/m-Q4_0.gguf mtp-m-Q8_0.gguf", "", [], "mtp-m-Q8_0.gguf"),
        ("MTP/m-Q8_0.gguf", "", ["mtp"], "MTP/m-Q8_0.gguf"),
        ("m-mtp-Q8_0.gguf", "", [], "m-mtp-Q8_0.gguf"),
        ("mmproj-F16.gguf", "", [], "m-Q4_K_M.gguf"),
    ],
)
def test_a_drafter(sidecars, tag, kinds, chosen):
    files = dict.fromkeys(sidecars.split(), 50) | {"m-Q4_K_M.gguf": 480}
    assert choose(files, tag, drafter_choices(kinds)) == [chosen]


def test_a_folder_is_read_by_the_same_rules(tmp_path):
    target = targets.tiny().save(tmp_path / "tiny-mtp-F32-imatrix.gguf")
    draft = as_llama_cpp(drafters.dflash()).save(tmp_path / "dflash-tiny.gguf")
    (tmp_path / "imatrix.gguf").write_text("unused")
    assert (resolve_target(tmp_path), resolve_draft(tmp_path)) == (target, draft)
    targets.tiny().save(tmp_path / "other.gguf")
    with pytest.raises(ModelError, match="several models"):
        resolve_target(tmp_path)
