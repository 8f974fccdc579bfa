"""Tiny random vision models that llama.cpp loads, and pictures for them."""

import base64
import io

import gguf
import numpy as np
from PIL import Image, ImageDraw

from tests.support import targets
from tests.support.weights import RandomWeights

HIDDEN, WIDTH, PATCH = 128, 32, 4


def picture(seed=0, size=(72, 40), format="PNG"):
    """The file of some coloured boxes."""
    random, image = np.random.default_rng(seed), Image.new("RGB", size, "white")
    for _ in range(12):
        (left, right), (top, bottom) = (sorted(random.integers(side, size=2)) for side in size)
        ImageDraw.Draw(image).rectangle((left, top, right, bottom), tuple(random.integers(256, size=3)))
    return saved(image, format)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*parts):
    """A user's message of texts, and of images that are given as bytes."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def qwen3vl(deepstack=2, **options):
    """Has interleaved M-RoPE. An image also adds to the outputs of the first `deepstack` layers."""
    model = targets.tiny("qwen3", **options)
    metadata = {key.replace("qwen3.", "qwen3vl."): value for key, value in model.metadata.items()}
    metadata |= {"qwen3vl.rope.dimension_sections": [12, 10, 10, 0], "qwen3vl.n_deepstack_layers": deepstack}
    return targets.Target("qwen3vl", metadata, model.tensors)


def qwen2vl():
    """Has M-RoPE in sections."""
    model = targets.tiny("qwen2")
    metadata = {key.replace("qwen2.", "qwen2vl."): value for key, value in model.metadata.items()}
    return targets.Target(
        "qwen2vl", metadata | {"qwen2vl.rope.dimension_sections": [8, 12, 12, 0]}, model.tensors
    )


def smolvlm():
    """Has the tokens that go around the tiles of `tiling_projector`, in place of two merged ones."""
    model, names = targets.tiny(), {"of": "<fake_token_around_image>", "to": "<global-img>"}
    for old, new in names.items():
        token = model.metadata["tokenizer.ggml.tokens"].index(old)
        model.metadata["tokenizer.ggml.tokens"][token] = new
        model.metadata["tokenizer.ggml.token_type"][token] = int(gguf.TokenType.CONTROL)
    return model


def qwen_projector(deepstack=0, hidden=HIDDEN):
    """Makes a token of each 8 by 8 pixels."""
    random, merged = RandomWeights(5), 4 * WIDTH
    tensors = _tower(random, 32, layers=2, joined_qkv=True)
    tensors["v.patch_embd.weight.1"] = tensors["v.patch_embd.weight"][::-1].copy()
    tensors |= _linear(random, "mm.0", merged, merged) | _linear(random, "mm.2", hidden, merged, gain=0.4)
    for layer in range(deepstack):
        name = f"v.deepstack.{layer}"
        tensors |= _norm(random, f"{name}.norm", merged) | _linear(random, f"{name}.fc1", merged, merged)
        tensors |= _linear(random, f"{name}.fc2", hidden, merged, gain=0.4)
    return _projector("qwen3vl_merger", tensors, 32, layers=2, hidden=hidden, spatial_merge_size=2)


def gemma_projector(side=6):
    """Makes `side` squared tokens of any image, which see each other."""
    random, size = RandomWeights(6), 2 * side * PATCH
    tensors = _tower(random, size, layers=1)
    tensors["mm.soft_emb_norm.weight"] = random.norm(WIDTH)
    tensors["mm.input_projection.weight"] = random.linear(WIDTH, HIDDEN, gain=4)
    return _projector("gemma3", tensors, size, layers=1, **{"projector.scale_factor": 2})


def tiling_projector():
    """SmolVLM's kind, which cuts an image into tiles of 16 tokens and adds an overview."""
    random = RandomWeights(7)
    tensors = _tower(random, 32, layers=1) | {
        "mm.model.fc.weight": random.linear(HIDDEN, 4 * WIDTH, gain=0.2)
    }
    return _projector(
        "idefics3", tensors, 32, layers=1, preproc_image_size=64, **{"projector.scale_factor": 2}
    )


def _linear(random, name, outputs, inputs, gain=1.0):
    return {
        f"{name}.weight": random.linear(outputs, inputs, gain),
        f"{name}.bias": gain * random.bias(outputs) / 3,
    }


def _norm(random, name, width):
    return {f"{name}.weight": random.norm(width), f"{name}.bias": random.bias(width)}


def _tower(random, image_size, layers, joined_qkv=False):
    tensors = {
        "v.patch_embd.weight": random.linear(WIDTH, 3 * PATCH**2).reshape(WIDTH, 3, PATCH, PATCH),
        "v.patch_embd.bias": random.bias(WIDTH),
        "v.position_embd.weight": random.normal((image_size // PATCH) ** 2, WIDTH, std=0.5),
    }
    for layer in range(layers):
        name = f"v.blk.{layer}"
        for part, outputs in [("qkv", 3 * WIDTH)] if joined_qkv else [(part, WIDTH) for part in "qkv"]:
            tensors |= _linear(random, f"{name}.attn_{part}", outputs, WIDTH)
        tensors |= _linear(random, f"{name}.attn_out", WIDTH, WIDTH, gain=0.4)
        tensors |= _linear(random, f"{name}.ffn_up", 2 * WIDTH, WIDTH)
        tensors |= _linear(random, f"{name}.ffn_down", WIDTH, 2 * WIDTH, gain=0.4)
        tensors |= _norm(random, f"{name}.ln1", WIDTH) | _norm(random, f"{name}.ln2", WIDTH)
    return tensors | _norm(random, "v.post_ln", WIDTH)


def _projector(kind, tensors, image_size, layers, hidden=HIDDEN, **more):
    settings = {
        "projection_dim": hidden,
        "image_size": image_size,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": 2 * WIDTH,
        "block_count": layers,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    metadata = {f"clip.vision.{key}": value for key, value in (settings | more).items()}
    metadata |= {"clip.has_vision_encoder": True, "clip.projector_type": kind, "clip.use_gelu": True}
    return targets.Target("clip", metadata, tensors)
