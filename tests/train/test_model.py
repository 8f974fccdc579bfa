"""The PyTorch model against the native backbone and selector, and its loss against plain autograd."""

import numpy as np
import pytest
import torch

import pydflash
from pydflash import formats
from pydflash.train import drafter_files, loss
from pydflash.train.batches import Batch, Chat
from pydflash.train.model import Drafter
from pydflash.train.target import Target, Teacher
from tests.support import drafters, targets

SETTINGS = {
    "sliding": {"window": 40, "is_causal": False},
    "mixed": {"window": 150, "layer_types": [drafters.SLIDING, drafters.FULL], "taps": 3},
    "scaled": {"output_multiplier": 0.5, "soft_cap": 3.0, "input_embedding_scale": 4.0, "block_size": 5},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(targets.tiny().save(tmp_path_factory.mktemp("model") / "target.gguf"), "cpu", 1)


def loaded(checkpoint, target, folder):
    file = formats.convert(checkpoint.save(folder / "draft"), folder / "draft.gguf", type="f32")
    shape = drafter_files.read_shape(file, target)
    teacher = Teacher(target, shape.feature_layers, shape.target_layers, 256)
    model = Drafter(shape, teacher.embedding, teacher.head)
    model.measure_features(torch.randn(4, 256, generator=torch.Generator().manual_seed(0)))
    model.load_weights(drafter_files.read_weights(file, shape))
    return model, teacher, file


def blocks(model, teacher):
    """Two chats in one batch, with anchors at the borders of chats, tiles and windows."""
    random = np.random.default_rng(0)
    batch = Batch([Chat(0, random.integers(0, 256, n, np.int32), np.ones(n, bool)) for n in (100, 250)], 384)
    anchors = np.array(
        [
            [1, 2, 36, 63],
            [64, 99, 101, 127],
            [192, 193, 246, 255],
            [128, 129, 140, 191],
            [256, 257, 300, 319],
            [320, 321, 348, 349],
        ]
    )
    features, _ = teacher.read(batch)
    with torch.no_grad():
        hidden = model(features, *map(torch.tensor, (batch.positions, anchors, batch.tokens[anchors])), 250)
    return batch, features, anchors.ravel(), hidden.flatten(0, 1)


@pytest.mark.filterwarnings("ignore:llama.cpp will run")
@pytest.mark.parametrize("settings", SETTINGS)
def test_it_is_the_native_backbone_and_selector(target, tmp_path, settings):
    """The native side reads the file that training writes, so that is checked too."""
    model, teacher, given = loaded(drafters.dflash2(**SETTINGS[settings]), target, tmp_path)
    with torch.no_grad():
        model.candidate_selector.predecessor_codebook.map.fill_(0.1)
    file = tmp_path / "written.gguf"
    drafter_files.write_gguf(model.shape, model.weights(), target, file, "f32", private=False)
    assert drafter_files.read_shape(file, target) == model.shape
    assert sum(value.numel() for value in model.weights().values()) == model.shape.weights
    batch, features, anchors, hidden = blocks(model, teacher)

    for path in given, file:
        backbone = pydflash.Backbone(path, teacher.embedding, n_ctx=512, device="cpu")
        for anchor, ours in zip(anchors, hidden, strict=True):
            backbone.reset()
            backbone.append(features[anchor - batch.positions[anchor] : anchor])
            np.testing.assert_allclose(ours, backbone.block(batch.tokens[anchor]), atol=2e-3)

    selector = pydflash.Selector.load(target.path, file, device="cpu")
    chains = selector.select_chains(hidden, torch.tensor(batch.tokens[anchors])).long()
    with torch.no_grad():
        picked = loss.picks(model, hidden[:, 1:].flatten(0, 1), chains[:, :-1].flatten())
    assert picked.tolist() == chains[:, 1:].flatten().tolist()


def test_a_plain_dflash_drafter_starts_as_it_was(target, tmp_path):
    model, teacher, file = loaded(drafters.dflash(), target, tmp_path)
    batch, features, anchors, hidden = blocks(model, teacher)
    backbone = pydflash.Backbone(file, teacher.embedding, n_ctx=512, device="cpu")
    backbone.append(features[: anchors[2]])
    np.testing.assert_allclose(hidden[2], backbone.block(batch.tokens[anchors[2]]), atol=2e-3)
    with torch.no_grad():
        assert loss.picks(model, hidden[2], torch.arange(8)).equal(model.logits(hidden[2]).argmax(1))


@pytest.mark.parametrize("settings", ["sliding", "scaled"])
def test_the_chunked_loss_has_the_gradient_of_the_whole(target, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(loss, "chunk_rows", lambda *_: 7)
    model, _, _ = loaded(drafters.dflash2(**SETTINGS[settings]), target, tmp_path)
    random = torch.Generator().manual_seed(0)
    hidden, final = torch.randn(2, 20, 128, generator=random)
    tokens, weights = torch.randint(256, (20,), generator=random), torch.rand(20, generator=random)
    before = torch.randint(19, (20,), generator=random)
    inputs = [hidden.requires_grad_(), *model.candidate_selector.parameters()]

    logits = model.logits(hidden)[:, : model.shape.vocab]
    taught = (5 * torch.tanh(2 * final[before] @ model.head[: model.shape.vocab].T / 5)).topk(
        model.shape.top_k
    )
    wanted = torch.zeros_like(logits).scatter(1, taught.indices, (taught.values / 0.6).softmax(1))
    best, candidates = logits.topk(model.shape.top_k)
    tokens[before[0] + 1] = candidates[0, 2]
    scores = (best + model.candidate_selector(hidden, tokens[before], candidates)).log_softmax(1)
    terms = (wanted * logits.log_softmax(1)).sum(1) + (wanted.gather(1, candidates) * scores).sum(1)
    expected = torch.autograd.grad(-terms @ weights, inputs)
    ours = loss.Loss(model, 2, 5)
    losses, chances = ours(hidden, ours.labels(final), tokens, before)
    all_chances = torch.zeros_like(logits).scatter(1, candidates, scores.exp())
    torch.testing.assert_close(chances, all_chances[range(20), tokens[before + 1]])
    found = torch.autograd.grad(losses @ weights, inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_each_channel_of_the_features_counts_alike_whatever_its_size(target, tmp_path):
    model, _, _ = loaded(drafters.dflash2(), target, tmp_path)
    hidden = torch.randn(2000, 128, generator=torch.Generator().manual_seed(0))
    features = hidden * torch.logspace(-2, 3, 128) + 50
    with torch.no_grad():
        assert loss.feature_errors(model, hidden, features).mean() == pytest.approx(1, abs=0.01)
        assert loss.feature_errors(model, hidden, torch.ones_like(hidden)).max() == 0
        model.feature_head.weight.copy_(torch.eye(128))
        assert loss.feature_errors(model, hidden, features).mean() == pytest.approx(0, abs=0.01)


def test_positions_after_a_mistake_weigh_little_and_those_outside_the_answer_nothing():
    chances = torch.tensor([[1.0, 1, 1], [1, 0, 1], [1, 1, 1]])
    inside = torch.tensor([[True] * 3, [True] * 3, [True, False, False]])
    expected = torch.tensor([[3, 2, 1], [1.6, 0.6, 0.3], [1, 0, 0]])
    torch.testing.assert_close(loss.position_weights(chances, inside), expected / expected.sum())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (drafters.dspark, "only go on from a DFlash"),
        (drafters.arctic, "only go on from a DFlash"),
        (lambda: drafters.dflash2(own_head=True), "the tensor output.weight"),
        (lambda: drafters.dflash2(rope_scaling=drafters.YARN), "rope.scaling.factor"),
        (lambda: drafters.dflash2(hidden=64), "does not fit the target"),
    ],
)
def test_other_drafters_are_refused_by_name(target, tmp_path, make, message):
    with pytest.raises(pydflash.ModelError, match=message):
        loaded(make(), target, tmp_path)
