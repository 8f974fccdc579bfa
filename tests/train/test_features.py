"""What training reads of a target: the engine's features, and logits that follow from them."""

import numpy as np
import pytest

import pydflash
from pydflash import _native
from pydflash.train.batches import Batch, Chat
from pydflash.train.target import Target, Teacher
from tests.support import targets, tokenizer
from tests.support.reference import target as reference


def chats(*lengths):
    random = np.random.default_rng(0)
    return [Chat(0, random.integers(0, 256, n, np.int32), np.arange(n) > 0) for n in lengths]


@pytest.mark.parametrize("kernels", ["ours", "ggml"])
def test_features_are_the_references(tmp_path, monkeypatch, kernels):
    """There are more chats than slots, and some are longer than a pass."""
    if kernels == "ggml":
        monkeypatch.setenv("PYDFLASH_KERNELS", "off")
    model, texts = targets.tiny("qwen3"), chats(300, 1, 7, 130, 2, 40, 9, 128, 5)
    target = Target(model.save(tmp_path / "target.gguf"), "cpu", 1)
    features, final = Teacher(target, [1, 3, 4], 4, 300).read(Batch(texts, 640))

    expected = [reference.forward(model.as_checkpoint(), chat.tokens) for chat in texts]
    np.testing.assert_allclose(
        features[:622], np.vstack([e.features([0, 2, 3]) for e in expected]), atol=2e-3
    )
    np.testing.assert_allclose(final[:622], np.vstack([e.hidden for e in expected]), atol=2e-3)
    assert not features[622:].any()


def scaled_logits():
    model = targets.tiny(targets.SLIDING)
    model.metadata[f"{targets.SLIDING}.logit_scale"] = 0.25
    return model


def divided_logits():
    model = targets.tiny(tied=True)
    metadata = {key.replace("llama.", "granite."): value for key, value in model.metadata.items()}
    return targets.Target("granite", metadata | {"granite.logit_scale": 4.0}, model.tensors)


KINDS = {
    "sliding": scaled_logits,
    "granite": divided_logits,
    "quantised": lambda: targets.tiny().quantized("q8_0"),
    "moe": lambda: targets.routed_by_token(targets.tiny(targets.MOE)),
    "hybrid": lambda: targets.tiny(targets.HYBRID),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_teachers_logits_are_the_engines(tmp_path, kind, training_device):
    """The chat is past the window, and reuses a slot, in which nothing of another may be left."""
    target, texts = Target(KINDS[kind]().save(tmp_path / "t.gguf"), training_device, 1), chats(*[3] * 8, 104)
    teacher = Teacher(target, [1], 4, 128)
    final = teacher.read(Batch(texts, 128))[1][-1]
    logits = teacher.output_multiplier * (teacher.head.float() @ final)[: tokenizer.VOCAB]

    with pydflash.Generator(target.path, False, device=training_device, n_ctx=128, n_threads=1) as generator:
        (expected,) = generator.generate(texts[-1].tokens, max_tokens=1, logprobs=20).logprobs
    ids, logprobs = zip(*expected.top, strict=True)
    exact = training_device == "cpu" and kind != "quantised"
    np.testing.assert_allclose(logits.log_softmax(0)[list(ids)].cpu(), logprobs, atol=1e-3 if exact else 0.1)


def test_the_reader_refuses_what_it_cannot_read(predictable):
    target = Target(predictable, "cpu", 1)
    reader, out = target.reader([1], 64), _native.Array(np.zeros((2, 64), np.float32))
    for texts, message in [
        ([[1, tokenizer.VOCAB]], "a token must be"),
        ([[1, 2], []], "the length of a text"),
        ([[1] * 65], "the length of a text"),
        ([[1, 2, 3]], "out has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            reader.read(texts, out)
    with pytest.raises(ValueError, match="a feature layer"):
        target.reader([3], 64)
    with pytest.raises(ValueError, match="a dry run"):
        target.reader([1], 64, dry_run=True).read([[1, 2]], out)
