"""The trained drafters give what their authors' implementations give."""

import numpy as np
import pytest
from huggingface_hub import snapshot_download

import pydflash
from pydflash.heads.backbone import Backbone
from tests.support.checkpoint import Checkpoint
from tests.support.reference import target


@pytest.fixture(scope="module")
def golden(shared):
    """The golden blocks, the target's embedding table, and its features of their text."""
    blocks = np.load(shared / "golden/dflash2_blocks.npz")
    files = ["config.json", "model.safetensors"]
    model = Checkpoint.load(snapshot_download(pydflash.formats.DEFAULT_TARGET, allow_patterns=files))
    layers = Checkpoint.load(shared / "drafters/smollm2-135m-dflash2").setting("target_layer_ids")
    features = target.forward(model, blocks["tokens"], np.float32).features(layers)
    return blocks, model.tensors["model.embed_tokens.weight"], features


def test_dflash2_blocks_and_chains(golden, shared, device, tmp_path):
    blocks, embedding, features = golden
    folder = shared / "drafters/smollm2-135m-dflash2"
    file = pydflash.formats.convert(folder, tmp_path / "draft.gguf", type="f32")
    backbone, committed = Backbone(file, embedding, device=device), 0
    tensors = Checkpoint.load(folder).tensors
    names = ["hidden_projection.weight", "predecessor_codebook", "successor_codebook"]
    weights = [tensors[f"candidate_selector.{name}"] for name in names]
    selector = pydflash.Selector(embedding, *weights, device=device)

    for i in np.argsort(blocks["anchor_positions"]):
        position, expected = blocks["anchor_positions"][i], blocks["hidden"][i]
        backbone.append(features[committed:position])
        anchor, committed = int(blocks["tokens"][position]), position
        hidden = backbone.block(anchor)
        assert np.linalg.norm(hidden - expected) < (1e-3 if device == "cpu" else 1e-2) * np.linalg.norm(
            expected
        )
        assert np.array_equal(
            np.sort(selector.score_candidates(expected, anchor).ids), blocks["candidates"][i]
        )
        assert np.array_equal(selector.select_chain(hidden, anchor), blocks["chains"][i])


def test_arctic_proposals(shared, placement, private_cache):
    steps = np.load(shared / "golden/arctic_steps.npz")
    speculator = pydflash.ArcticSpeculator.load(shared / "drafters/smollm2-135m-arctic", **placement)
    assert np.array_equal(speculator.propose(steps["hidden"], steps["last_tokens"], 3), steps["proposals"])
