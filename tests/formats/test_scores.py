"""From a file in any dialect, through native code, to the reference's scores."""

import numpy as np
import pytest

import pydflash
from pydflash import ModelError
from pydflash.heads.backbone import Backbone
from tests.formats.dialects import DIALECTS, as_llama_cpp
from tests.formats.test_drafters import MODELS
from tests.support import drafters, targets
from tests.support.reference import backbone, selector

TARGET = targets.tiny()
FEATURES = np.random.default_rng(0).standard_normal((40, 256), np.float32)
ANCHOR = 5


def hidden_block(draft):
    network = Backbone(draft, TARGET.embedding, n_ctx=64, device="cpu")
    network.append(FEATURES)
    return network.block(ANCHOR)


def second_position(scores):
    """Log-probabilities that every tensor of a selector has a part in."""
    return scores.topk([int(scores.ids[0, 0])], 2)[0]


def loaded_scores(target, draft):
    loaded = pydflash.Selector.load(target, draft, device="cpu", n_threads=1)
    return second_position(loaded.score_candidates(hidden_block(draft), ANCHOR))


def with_each_tensor_changed(model, tmp_path):
    random = np.random.default_rng(1)
    for i, (name, tensor) in enumerate(list(model.tensors.items())):
        model.tensors[name] = tensor + tensor.std() * random.standard_normal(tensor.shape, np.float32)
        yield name, model.save(tmp_path / str(i))
        model.tensors[name] = tensor


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("kind", MODELS)
def test_every_dialect_gives_the_references_scores(kind, dialect, target_file, tmp_path):
    model = MODELS[kind]()
    draft = DIALECTS[dialect](model, tmp_path / "draft")
    expected = backbone.hidden_block(model, FEATURES, TARGET.embedding, ANCHOR)
    np.testing.assert_allclose(hidden_block(draft), expected, atol=1e-3)
    if kind == "dflash2":
        scores = selector.Selector.from_checkpoint(model, TARGET.head).score_candidates(expected, ANCHOR)
        np.testing.assert_allclose(loaded_scores(target_file, draft), second_position(scores), atol=1e-3)


def test_changing_any_tensor_changes_the_scores(target_file, tmp_path):
    model = drafters.dflash2(layers=1, attention_bias=True, own_head=True)
    model.tensors |= {"embed_tokens.weight": TARGET.head, "mask_embedding": TARGET.head[0]}
    before = loaded_scores(target_file, model.save(tmp_path / "before"))
    for name, folder in with_each_tensor_changed(model, tmp_path):
        assert abs(loaded_scores(target_file, folder) - before).max() > 1e-3, name


@pytest.mark.parametrize(("method", "tied"), [("mlp", False), ("sum_lstm", True)])
def test_changing_any_tensor_changes_arctics_proposals(method, tied, tmp_path):
    def proposals(folder):
        speculator = pydflash.ArcticSpeculator.load(folder, device="cpu", n_threads=1)
        return speculator.propose(FEATURES[:, :128], range(40), 3)

    model = drafters.arctic(method, tied=tied)
    before = proposals(model.save(tmp_path / "before"))
    for name, folder in with_each_tensor_changed(model, tmp_path):
        # The first step's forget gate acts on a cell of zeros.
        assert (proposals(folder) != before).any() == (name != "forget_proj.0.weight"), name


@pytest.mark.parametrize("build", [drafters.dflash2, drafters.dspark])
def test_each_misshapen_tensor_of_a_gguf_drafter_is_named(build, target_file, tmp_path):
    file = as_llama_cpp(build(layers=1))
    for name, tensor in list(file.tensors.items()):
        file.tensors[name] = np.concatenate([tensor, tensor], axis=-1)
        with pytest.raises(ModelError, match=r"markov_w|conf_proj" if name.startswith("markov") else name):
            pydflash.Generator(target_file, file.save(tmp_path / "draft.gguf"), device="cpu", n_ctx=64)
        file.tensors[name] = tensor


def test_an_extra_tensor_of_a_gguf_drafter_is_named(tmp_path):
    file = as_llama_cpp(drafters.dflash())
    file.tensors["blk.0.attn_gate.weight"] = np.ones(4, np.float32)
    with pytest.raises(ModelError, match=r"blk\.0\.attn_gate\.weight"):
        hidden_block(file.save(tmp_path / "draft.gguf"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.scale", -0.5),
        ("attention.value_scale", -0.7),
        ("hidden_activation", "relu"),
        ("hyper_connection.count", 4),
        ("rope.dimension_count", 31),
        ("rope.scaling.type", "longrope"),
    ],
)
def test_a_gguf_setting_that_is_not_implemented_is_named(key, value, tmp_path):
    file = as_llama_cpp(drafters.dflash())
    file.metadata[f"dflash.{key}"] = value
    with pytest.raises(ModelError, match=key.replace("scaling.type", "scaling")):
        hidden_block(file.save(tmp_path / "draft.gguf"))
