"""Tiny random F32 targets that llama.cpp loads: `targets.tiny("qwen35").save(tmp_path / "target.gguf")`."""

from dataclasses import dataclass, replace

import gguf
import numpy as np

import pydflash
from tests.support import tokenizer
from tests.support.checkpoint import Checkpoint
from tests.support.weights import RandomWeights, in_type

HYBRID = "qwen35"  # even layers are recurrent
SLIDING = "muse-glimmer"  # even layers have a sliding window; its head cannot be tied
FEATURELESS = "qwen2"  # llama.cpp gives none of its layers' outputs
MOE = "qwen3moe"
MELLUM = "mellum"
SINKS = "gpt-oss"  # experts with biases, attention sinks, and a sliding window in even layers
CAPPED = "gemma2"  # soft caps on scores and logits, a sliding window in even layers, and a tied head
ALIBI = "refact"  # only our CPU kernels have its position biases
POSITION_TABLE = "gpt2"  # learned positions, as many as its context, and layer norms
ARCHITECTURES = ["llama", "qwen3", HYBRID, SLIDING, FEATURELESS, MOE, SINKS, CAPPED, ALIBI, POSITION_TABLE]

EXPERTS, USED_EXPERTS = 6, 2
NEVER_QUANTIZED = ("bias", "ffn_gate_inp.weight", "ssm_conv1d.weight", "position_embd.weight")
# The gguf package does not know these types of ggml's.
NEWER_TYPES = {"Q2_0": 42, "F8_E4M3": 43}

# A recurrent layer's sizes are ones that ggml's CUDA kernels also take.
STATE_SHAPE, TAPS = (64, 1, 2), 4
# Greedy text loops if the last token alone decides a pick, and keeps to a few tokens if attention does.
ATTENTION_GAIN, WRITE_GAIN = 0.4, 0.6


@dataclass
class Target:
    """A GGUF file held in memory, so that a test can alter it before saving it."""

    architecture: str
    metadata: dict
    tensors: dict

    @property
    def embedding(self):
        return self.tensors["token_embd.weight"]

    @property
    def head(self):
        return self.tensors.get("output.weight", self.embedding)

    def save(self, path, matrix_type="F32"):
        """Writes the file, and returns its path."""
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.metadata.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, tensor in self.tensors.items():
            if isinstance(tensor, pydflash.Quantized):
                kind = NEWER_TYPES.get(tensor.type.upper()) or gguf.GGMLQuantizationType[tensor.type.upper()]
                # Signed bytes, since the writer would work the shape of unsigned ones out for itself.
                writer.add_tensor(name, tensor.data.view(np.int8), _shape(name, tensor), kind)
            elif matrix_type != "F32" and tensor.ndim == 2:
                kind = gguf.GGMLQuantizationType[matrix_type]
                writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def quantized(self, type, only=None):
        """A copy with one matrix in any ggml type, or all that llama.cpp's quantiser would take."""
        tensors = {
            name: in_type(tensor.reshape(-1, tensor.shape[-1]), type)
            for name, tensor in self.tensors.items()
            if tensor.ndim > 1 and not name.endswith(NEVER_QUANTIZED)
            if only in (None, name)
        }
        return replace(self, tensors=self.tensors | tensors)

    def floats(self, name):
        tensor = self.tensors[name]
        if isinstance(tensor, pydflash.Quantized):
            return tensor.dequantize().reshape(_shape(name, tensor))
        return tensor

    def as_checkpoint(self):
        """A llama or qwen3 target in Hugging Face's layout, for the reference. It has no tokenizer."""
        model_class = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}[self.architecture]
        config = {key: self.metadata[f"{self.architecture}.{ours}"] for key, ours in _CONFIG_KEYS.items()} | {
            "architectures": [model_class],
            "model_type": self.architecture,
            "vocab_size": len(self.embedding),
            "tie_word_embeddings": self.head is self.embedding,
        }
        tensors = {}
        for name, tensor in self.tensors.items():
            *block, part, suffix = name.split(".")
            if self.architecture == "llama" and part in ("attn_q", "attn_k"):
                # llama.cpp turns neighbouring rows together; Hugging Face pairs the two halves of a head.
                pairs = tensor.reshape(-1, config["head_dim"] // 2, 2, tensor.shape[1])
                tensor = pairs.swapaxes(1, 2).reshape(tensor.shape)
            prefix = f"model.layers.{block[1]}." if block else ""
            tensors[f"{prefix}{_TENSOR_NAMES[part]}.{suffix}"] = tensor
        return Checkpoint(config, tensors)


def tiny(
    architecture="llama",
    *,
    seed=0,
    hidden=128,
    layers=4,
    head_dim=64,
    heads=None,
    kv_heads=1,
    ffn=256,
    tied=False,
    window=32,
    context=4096,
    eos_token=tokenizer.EOS,
    state_shape=STATE_SHAPE,
):
    """A target of one of ARCHITECTURES. `window` is for those that have one.

    `state_shape` is a recurrent layer's head width, key heads and value heads.

    Greedy text all but never holds a control token: to end it somewhere, name the token there as `eos_token`.
    """
    if architecture not in ARCHITECTURES:
        raise ValueError(f"no tiny {architecture}; there are {ARCHITECTURES}")
    if tied and architecture == SLIDING:
        raise ValueError(f"{SLIDING} cannot tie its head")
    heads = heads or hidden // head_dim
    settings = {
        "context_length": context,
        "embedding_length": hidden,
        "block_count": layers,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10_000.0,
        "rope.dimension_count": head_dim,
    }
    if architecture in (SLIDING, SINKS, CAPPED):
        settings |= {"attention.sliding_window": window, "attention.sliding_window_pattern": 2}
    if architecture == SLIDING:
        settings["logit_scale"] = 1.0
    if architecture == CAPPED:  # low enough to bite
        settings |= {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 6.0}
    if architecture in (MOE, SINKS):
        settings |= {
            "expert_count": EXPERTS,
            "expert_used_count": USED_EXPERTS,
            "expert_feed_forward_length": ffn,
        }
    if architecture == POSITION_TABLE:
        settings["attention.layer_norm_epsilon"] = 1e-6
    if architecture == HYBRID:
        state, key_heads, value_heads = state_shape
        settings |= {
            "full_attention_interval": 2,
            "rope.dimension_sections": [head_dim // 4, head_dim // 8, head_dim // 8, 0],
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": state,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * state,
        }
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}

    random = RandomWeights(seed)
    tensors = {
        "token_embd.weight": _token_table(random, hidden),
        # Mixed signs keep a tied head from favouring the token that it has just read.
        "output_norm.weight": random.norm(hidden) * np.sign(random.normal(hidden)),
    }
    for i in range(layers):
        if architecture == HYBRID and i % 2 == 0:
            layer = _recurrent(random, hidden, *state_shape)
        else:
            layer = _attention(random, architecture, hidden, head_dim, heads, kv_heads)
        layer |= _norms_and_mlp(random, architecture, hidden, ffn)
        if architecture in (MOE, SINKS):
            layer = _with_experts(random, layer)
        if architecture == POSITION_TABLE:
            layer["attn_qkv.weight"] = np.concatenate([layer.pop(f"attn_{part}.weight") for part in "qkv"])
            del layer["ffn_gate.weight"]
        if architecture in (SINKS, POSITION_TABLE):
            layer |= _biases(random, layer, of_norms=architecture == POSITION_TABLE)
        tensors |= {f"blk.{i}.{name}": tensor for name, tensor in layer.items()}
    if architecture == POSITION_TABLE:
        tensors["position_embd.weight"] = random.linear(context, hidden)
        tensors["output_norm.bias"] = random.bias(hidden)
    if not tied and architecture != CAPPED:
        tensors["output.weight"] = _token_table(random, hidden)
    return Target(architecture, metadata | _tokenizer_metadata(eos_token), tensors)


def tiny_mellum(window=None, **options):
    """MOE's layers, under a name that llama.cpp has an MTP layer for. Even layers have the window."""
    model = tiny(MOE, **options)
    metadata = {key.replace(MOE, MELLUM): value for key, value in model.metadata.items()}
    if window:
        metadata[f"{MELLUM}.attention.sliding_window"] = window
        metadata[f"{MELLUM}.attention.sliding_window_pattern"] = 2
    return Target(MELLUM, metadata, model.tensors)


def routed_by_token(target):
    """A copy in which no two experts ever come near a tie, which a device's rounding could break either way.

    The first numbers of a token's embedding rank the experts in equal steps. No layer writes to them.
    Each layer's router reads them alone, in an order of its own.
    """
    tensors = {name: tensor.copy() for name, tensor in target.tensors.items()}
    random, table = np.random.default_rng(0), tensors["token_embd.weight"]
    steps = np.linspace(-3, 3, EXPERTS) * target.embedding[:, EXPERTS:].std()
    table[:, :EXPERTS] = random.permuted(np.tile(steps, (len(table), 1)), axis=1)
    for name, tensor in tensors.items():
        layer = name.removesuffix("ffn_gate_inp.weight")
        if layer != name:
            tensor[:] = 0
            tensor[random.permutation(EXPERTS), range(EXPERTS)] = (
                1 / tensors[f"{layer}ffn_norm.weight"][:EXPERTS]
            )
        elif name.endswith(("attn_output.weight", "ffn_down_exps.weight")):
            tensor[..., :EXPERTS, :] = 0
        elif name.endswith("eh_proj.weight"):  # An MTP layer takes them over from its token.
            tensor[:EXPERTS] = 0
            tensor[range(EXPERTS), range(EXPERTS)] = 1 / tensors[name.replace("eh_proj", "enorm")][:EXPERTS]
    return replace(target, tensors=tensors)


def with_mtp_layer(target, seed=1):
    """A HYBRID or MELLUM of the usual shape, with a random layer for multi-token prediction at its end."""
    name = target.architecture
    random, layers = RandomWeights(seed), target.metadata[f"{name}.block_count"]
    hidden, like = target.metadata[f"{name}.embedding_length"], MOE if name == MELLUM else name
    layer = _attention(random, like, hidden, 64, hidden // 64, 1) | _norms_and_mlp(random, like, hidden, 256)
    if like == MOE:
        layer = _with_experts(random, layer)
    layer |= {f"nextn.{norm}.weight": random.norm(hidden) for norm in ("enorm", "hnorm", "shared_head_norm")}
    layer["nextn.eh_proj.weight"] = random.linear(hidden, 2 * hidden)
    return Target(
        name,
        target.metadata | {f"{name}.block_count": layers + 1, f"{name}.nextn_predict_layers": 1},
        target.tensors | {f"blk.{layers}.{part}": tensor for part, tensor in layer.items()},
    )


def mtp_layer_alone(target):
    """The file that goes beside a target without the layer."""
    last = f"blk.{target.metadata[f'{target.architecture}.block_count'] - 1}."
    kept = (name for name in target.tensors if name.startswith(last) or not name.startswith("blk."))
    return replace(target, tensors={name: target.tensors[name] for name in kept})


def _shape(name, quantized):
    """The experts' matrices are held one after another."""
    rows, columns = quantized.shape
    return (EXPERTS, rows // EXPERTS, columns) if "_exps" in name else (rows, columns)


def _token_table(random, hidden):
    table = random.linear(tokenizer.VOCAB, hidden, gain=2)
    table[-len(tokenizer.CONTROL_TOKENS) :] /= 4  # too short to give the best logit
    return table


def _attention(random, architecture, hidden, head_dim, heads, kv_heads):
    """Attention is sharp: an even mean over the context is nearly constant, and greedy text would loop."""
    width = heads * head_dim
    queries = 2 * width if architecture == HYBRID else width  # the hybrid packs a gate beside each query
    layer = {
        "attn_q.weight": random.linear(queries, hidden, gain=3),
        "attn_k.weight": random.linear(kv_heads * head_dim, hidden),
        "attn_v.weight": random.linear(kv_heads * head_dim, hidden),
        "attn_output.weight": random.linear(hidden, width, gain=ATTENTION_GAIN),
    }
    if architecture in ("qwen3", HYBRID, SLIDING, MOE):
        layer["attn_q_norm.weight"] = 3 * random.norm(head_dim)
        layer["attn_k_norm.weight"] = random.norm(head_dim)
    if architecture == SLIDING:
        layer["attn_gate.weight"] = random.linear(width, hidden)
    if architecture == SINKS:  # about as large as a row's best score
        layer["attn_sinks.weight"] = random.uniform(heads, low=3, high=7)
    return layer


def _recurrent(random, hidden, state, key_heads, value_heads):
    """The state fades slowly, so a token that is not rolled back changes the text."""
    values, mixed = value_heads * state, (2 * key_heads + value_heads) * state
    return {
        "attn_qkv.weight": random.linear(mixed, hidden),
        "attn_gate.weight": random.linear(values, hidden),
        "ssm_conv1d.weight": random.linear(mixed, TAPS),
        "ssm_dt.bias": random.bias(value_heads),
        "ssm_a": -random.uniform(value_heads, low=0.02, high=0.2),
        "ssm_alpha.weight": random.linear(value_heads, hidden),
        "ssm_beta.weight": random.linear(value_heads, hidden),
        "ssm_norm.weight": random.norm(state),
        "ssm_out.weight": random.linear(hidden, values, gain=WRITE_GAIN),
    }


def _norms_and_mlp(random, architecture, hidden, ffn):
    mlp_norm = "post_attention_norm" if architecture in (HYBRID, SINKS) else "ffn_norm"
    layer = {
        "attn_norm.weight": random.norm(hidden),
        f"{mlp_norm}.weight": random.norm(hidden),
        "ffn_gate.weight": random.linear(ffn, hidden),
        "ffn_up.weight": random.linear(ffn, hidden),
        "ffn_down.weight": random.linear(hidden, ffn, gain=WRITE_GAIN),
    }
    if architecture in (SLIDING, CAPPED):  # they norm what each sublayer writes
        layer["post_attention_norm.weight"] = random.norm(hidden) / 2
        layer["post_ffw_norm.weight"] = random.norm(hidden) / 2
    return layer


def _with_experts(random, layer):
    """The layer with a mixture of experts, each of the shape and scale of its MLP, in the MLP's place."""
    layer = layer | {"ffn_gate_inp.weight": random.linear(EXPERTS, len(layer["attn_norm.weight"]), gain=2)}
    for part in "gate", "up", "down":
        matrix = layer.pop(f"ffn_{part}.weight")
        layer[f"ffn_{part}_exps.weight"] = random.normal(EXPERTS, *matrix.shape, std=matrix.std())
    if "attn_sinks.weight" in layer:  # gpt-oss clamps gates at 7, which some should reach
        layer["ffn_gate_exps.weight"] *= 3
        layer["ffn_up_exps.weight"] *= 3
        layer["ffn_down_exps.weight"] /= 9
    return layer


def _biases(random, layer, of_norms):
    return {
        name.replace("weight", "bias"): random.normal(*(tensor.shape[:-1] or tensor.shape), std=0.1)
        for name, tensor in layer.items()
        if tensor.ndim > 1 or of_norms
    }


def _tokenizer_metadata(eos_token):
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(tokenizer.TOKENS),
        "tokenizer.ggml.token_type": [
            int(gguf.TokenType.CONTROL if token in tokenizer.CONTROL_TOKENS else gguf.TokenType.NORMAL)
            for token in tokenizer.TOKENS
        ],
        "tokenizer.ggml.merges": list(tokenizer.MERGES),
        "tokenizer.ggml.bos_token_id": tokenizer.BOS,
        "tokenizer.ggml.eos_token_id": int(eos_token),
        "tokenizer.ggml.mask_token_id": tokenizer.MASK,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": tokenizer.CHATML,
    }


_CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "max_position_embeddings": "context_length",
}
_TENSOR_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
