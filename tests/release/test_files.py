"""Files of format 1, as releases wrote them for tiny random models: GGUFs, a conversation, a training run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pydflash
from pydflash import formats

pytestmark = pytest.mark.usefixtures("private_cache")

FILES = Path(__file__).with_name("format_1")
TARGET = FILES / "target.gguf"

# What that version generated after the prompt, and each drafter's first chain, its anchor first.
PROMPT = [1, 2, 3, 4, 5]
TOKENS = [161, 74, 88, 235, 228, 52, 223, 193, 155, 192, 51, 195]
FIRST_DRAFTS = {
    "dflash": [161, 216, 21, 50, 50, 21, 216, 216],
    "dflash2": [161, 202, 202, 50, 202, 202, 202, 296],
    "dspark": [161, 104, 12, 12, 50, 50, 216, 241],
    "arctic": [161, 20, 299, 106],
}


def generate(draft):
    with pydflash.Generator(TARGET, draft, device="cpu", n_ctx=64, n_threads=1) as generator:
        return list(generator.stream(PROMPT, max_tokens=12, temperature=0, speculation="chain"))


@pytest.mark.parametrize("kind", FIRST_DRAFTS)
def test_a_drafter_drafts_what_it_did(kind):
    found = formats.describe(FILES / f"{kind}.gguf")
    assert (found.kind, found.settings["format_version"]) == (kind, 1)
    chunks = generate(found.path)
    assert next(chunk.draft for chunk in chunks if chunk.draft).tokens.tolist() == FIRST_DRAFTS[kind]
    assert [token for chunk in chunks for token in chunk.tokens] == TOKENS


def test_a_saved_conversation_gives_its_tokens_and_its_salt():
    """Another build has written it, so its caches go unused."""
    with pydflash.Generator(TARGET, False, device="cpu", n_ctx=64, n_threads=1) as generator:
        restored = generator.restore_conversation(FILES / "conversation.bin")
        output = generator.generate(PROMPT, max_tokens=12, temperature=0, cache_salt="mine")
    assert (restored.tokens, restored.read_tokens) == (5, 4)
    assert (output.stats.cached_tokens, output.tokens) == (4, TOKENS)


def test_a_quantised_drafter_with_a_tokenizer_opens_and_converts_whole(tmp_path):
    old = formats.describe(FILES / "dflash2-q8_0.gguf")
    assert ("Q8_0" in old.types, old.settings["tokenizer"]) == (True, "gpt2")
    assert formats.fit(TARGET, old.path, device="cpu").fits
    assert generate(old.path)[-1].stats.drafted_tokens > 0

    new = formats.describe(formats.convert(old.path, tmp_path / "again.gguf", type="f32"))
    assert (new.shapes, new.keys.keys() >= old.keys.keys()) == (old.shapes, True)


def test_a_training_run_resumes_with_its_chats_its_weights_and_its_optimizer(tmp_path, capsys):
    """It has taken two steps. The third has so low a rate that the weights stay as they were saved."""
    pytest.importorskip("torch")
    from pydflash.train import train

    folder = shutil.copytree(FILES / "draft.gguf.train", tmp_path / "draft.gguf.train")
    saved = load_file(folder / "checkpoint.safetensors")
    options = {"device": "cpu", "n_threads": 1, "n_ctx": 128, "chats": 5, "type": "f32"}
    train(TARGET, tmp_path / "draft.gguf", steps=3, learning_rate=1e-9, **options)

    printed = capsys.readouterr().err
    assert "3 chats with 384 tokens, and 1 held out" in printed and "resumes after step 2" in printed
    resumed = load_file(folder / "checkpoint.safetensors")
    assert {name for name in resumed if "/feature_head." not in name} == saved.keys()
    assert resumed["optimizer/fc.weight/step"] == 3 and resumed["optimizer/feature_head.weight/step"] == 1
    for name in saved:
        if not name.startswith("optimizer/"):
            np.testing.assert_allclose(resumed[name], saved[name], atol=1e-6, err_msg=name)
