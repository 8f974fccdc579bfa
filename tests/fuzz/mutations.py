"""Ways to damage a model. Each takes a `random.Random`, so a case is repeated from its seed."""

import json

import numpy as np

from pydflash.formats.header import read_header

INTEGERS = [0, 1, 2, 3, 7, 31, 63, 64, 65, 299, 300, 513, 4097, 65536, 2**24, 2**30, 2**31, 2**32 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]
OTHERS = [True, False, "", "none", "yarn", "64", "64.64", [0], [-1], [2**31 - 1], [True], [1.5], ["x"]]
JSON_ONLY = [None, -1, 10**30, 10**400, [], {}, [[]], [None], {"type": None}, "\ud800", "\0", "x" * 300]
# Keys that the tiny models lack, and that their readers act on.
GGUF_KEYS = [
    *(
        "{}.expert_count",
        "{}.expert_used_count",
        "{}.vocab_size",
        "{}.nextn_predict_layers",
        "{}.pooling_type",
    ),
    *("{}.attention.causal", "{}.attention.sliding_window", "{}.attention.sliding_window_pattern"),
    *("{}.rope.dimension_count", "{}.rope.scaling.type", "{}.rope.scaling.factor", "{}.sample_from_anchor"),
    *("pydflash.causal_layers", "pydflash.markov_head_type", "pydflash.vocab_size", "split.count"),
    *("tokenizer.ggml.scores", "tokenizer.ggml.add_eos_token", "tokenizer.ggml.eot_token_id"),
]
JSON_KEYS = [
    *("draft_vocab_size", "markov_rank", "selector_rank", "sample_from_anchor", "rope_scaling", "use_swa"),
    *("aux_hidden_state_layer_ids", "transformer_layer_config", "rope_is_neox_style", "attention_bias"),
    *("method", "eos_token_id", "mscale", "attention_factor", "output_multiplier", "normalizer"),
]


def header_size(path):
    if path.suffix == ".gguf":
        return min(entry.start for entry in read_header(path).tensors.values())
    data = path.read_bytes()
    return 8 + int.from_bytes(data[:8], "little") if path.suffix == ".safetensors" else len(data)


def flip_bits(random, path, end):
    data = bytearray(path.read_bytes())
    for _ in range(random.choice([1, 1, 1, 2, 8])):
        data[random.randrange(min(end, len(data)))] ^= 1 << random.randrange(8)
    path.write_bytes(data)


def damage_bytes(random, path, header):
    """Most of the damage goes to the first `header` bytes, since most of the rest is never parsed."""
    data = path.read_bytes()
    at = random.randrange(min(header, len(data)))
    match random.choice(["header bits", "header bits", "header bits", "any bits", "number", "cut", "shift"]):
        case "header bits":
            flip_bits(random, path, header)
        case "any bits":
            flip_bits(random, path, len(data))
        case "number":
            path.write_bytes(data[:at] + random.choice(INTEGERS).to_bytes(4, "little") + data[at + 4 :])
        case "cut":
            path.write_bytes(data[: random.choice([at, random.randrange(len(data))])])
        case "shift":
            path.write_bytes(data[:at] + data[max(0, at + random.randint(-8, 8)) :])


def damage_keys(random, file):
    key = random.choice(
        [*file.metadata, *file.metadata, *(key.format(file.architecture) for key in GGUF_KEYS)]
    )
    old = file.metadata.pop(key, None)
    if isinstance(old, list) and len(old) > 1 and random.random() < 0.7:
        item = random.choice(INTEGERS[:-2] if type(old[0]) is int else old)
        at = random.randrange(len(old))
        file.metadata[key] = [*old[:at], *[item] * random.choice([0, 1, 1, 2]), *old[at + 1 :]]
    elif random.random() < 0.85:
        alike = {int: INTEGERS, float: FLOATS}.get(type(old), [])
        file.metadata[key] = random.choice(random.choice([alike, alike, []]) or INTEGERS + FLOATS + OTHERS)


def damage_tensors(random, tensors):
    tensor = tensors.pop(name := random.choice(list(tensors)))
    with np.errstate(all="ignore"):
        choices = [
            {},
            {name: tensor, random.choice([f"{name}.x", name.replace("0", "9"), name[:-6] + "bias"]): tensor},
            *({name: other} for other in (tensor.T, tensor[1:], tensor[:1], tensor[..., 1:], tensor[None])),
            *({name: other} for other in (tensor.ravel(), np.concatenate([tensor, tensor]))),
            {name: tensor.astype(random.choice([np.float16, np.float64, np.int32, np.int64]))},
            {name: (tensor * random.choice(FLOATS)).astype(tensor.dtype)},
        ]
    tensors |= {key: np.ascontiguousarray(value) for key, value in random.choice(choices).items()}


def damage_json(random, path):
    root = node = json.loads(path.read_bytes())
    while True:
        key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and random.random() < 0.7):
            break
        node = node[key]
    if isinstance(node, dict) and random.random() < 0.2:
        key = random.choice(JSON_KEYS)
    node[key] = random.choice(random.choice([INTEGERS, INTEGERS, FLOATS, OTHERS, JSON_ONLY]))
    path.write_text(json.dumps(root))
