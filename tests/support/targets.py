"""Tiny random F32 targets that llama.cpp loads: `targets.tiny("qwen35").save(tmp_path / "target.gguf")`."""

from dataclasses import dataclass

import gguf
import numpy as np

import pydflash
from tests.support import tokenizer
from tests.support.checkpoint import Checkpoint
from tests.support.weights import RandomWeights

HYBRID = "qwen35"  # even layers are recurrent
SLIDING = "muse-glimmer"  # even layers have a sliding window; its head cannot be tied
FEATURELESS = "qwen2"  # llama.cpp gives none of its layers' outputs
ARCHITECTURES = ["llama", "qwen3", HYBRID, SLIDING, FEATURELESS]

# A recurrent layer's sizes are ones that ggml's CUDA kernels also take.
STATE, KEY_HEADS, VALUE_HEADS, TAPS = 64, 1, 2, 4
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
                writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.type.upper()])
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
    kv_heads=1,
    ffn=256,
    tied=False,
    window=32,
    context=4096,
    eos_token=tokenizer.EOS,
):
    """A target of one of ARCHITECTURES. `window` is for SLIDING alone.

    Greedy text all but never holds a control token: to end it somewhere, name the token there as `eos_token`.
    """
    if architecture not in ARCHITECTURES:
        raise ValueError(f"no tiny {architecture}; there are {ARCHITECTURES}")
    if tied and architecture == SLIDING:
        raise ValueError(f"{SLIDING} cannot tie its head")
    settings = {
        "context_length": context,
        "embedding_length": hidden,
        "block_count": layers,
        "feed_forward_length": ffn,
        "attention.head_count": hidden // head_dim,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10_000.0,
        "rope.dimension_count": head_dim,
    }
    if architecture == SLIDING:
        settings |= {
            "attention.sliding_window": window,
            "attention.sliding_window_pattern": 2,
            "logit_scale": 1.0,
        }
    if architecture == HYBRID:
        settings |= {
            "full_attention_interval": 2,
            "rope.dimension_sections": [head_dim // 4, head_dim // 8, head_dim // 8, 0],
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": STATE,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": VALUE_HEADS,
            "ssm.inner_size": VALUE_HEADS * STATE,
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
            layer = _recurrent(random, hidden)
        else:
            layer = _attention(random, architecture, hidden, head_dim, kv_heads)
        layer |= _norms_and_mlp(random, architecture, hidden, ffn)
        tensors |= {f"blk.{i}.{name}": tensor for name, tensor in layer.items()}
    if not tied:
        tensors["output.weight"] = _token_table(random, hidden)
    return Target(architecture, metadata | _tokenizer_metadata(eos_token), tensors)


def _token_table(random, hidden):
    table = random.linear(tokenizer.VOCAB, hidden, gain=2)
    table[-len(tokenizer.CONTROL_TOKENS) :] /= 4  # too short to give the best logit
    return table


def _attention(random, architecture, hidden, head_dim, kv_heads):
    """Attention is sharp: an even mean over the context is nearly constant, and greedy text would loop."""
    queries = 2 * hidden if architecture == HYBRID else hidden  # the hybrid packs a gate beside each query
    layer = {
        "attn_q.weight": random.linear(queries, hidden, gain=3),
        "attn_k.weight": random.linear(kv_heads * head_dim, hidden),
        "attn_v.weight": random.linear(kv_heads * head_dim, hidden),
        "attn_output.weight": random.linear(hidden, hidden, gain=ATTENTION_GAIN),
    }
    if architecture in ("qwen3", HYBRID, SLIDING):
        layer["attn_q_norm.weight"] = 3 * random.norm(head_dim)
        layer["attn_k_norm.weight"] = random.norm(head_dim)
    if architecture == SLIDING:
        layer["attn_gate.weight"] = random.linear(hidden, hidden)
    return layer


def _recurrent(random, hidden):
    """The state fades slowly, so a token that is not rolled back changes the text."""
    values, mixed = VALUE_HEADS * STATE, (2 * KEY_HEADS + VALUE_HEADS) * STATE
    return {
        "attn_qkv.weight": random.linear(mixed, hidden),
        "attn_gate.weight": random.linear(values, hidden),
        "ssm_conv1d.weight": random.linear(mixed, TAPS),
        "ssm_dt.bias": random.bias(VALUE_HEADS),
        "ssm_a": -random.uniform(VALUE_HEADS, low=0.02, high=0.2),
        "ssm_alpha.weight": random.linear(VALUE_HEADS, hidden),
        "ssm_beta.weight": random.linear(VALUE_HEADS, hidden),
        "ssm_norm.weight": random.norm(STATE),
        "ssm_out.weight": random.linear(hidden, values, gain=WRITE_GAIN),
    }


def _norms_and_mlp(random, architecture, hidden, ffn):
    layer = {
        "attn_norm.weight": random.norm(hidden),
        "post_attention_norm.weight" if architecture == HYBRID else "ffn_norm.weight": random.norm(hidden),
        "ffn_gate.weight": random.linear(ffn, hidden),
        "ffn_up.weight": random.linear(ffn, hidden),
        "ffn_down.weight": random.linear(hidden, ffn, gain=WRITE_GAIN),
    }
    if architecture == SLIDING:  # it norms the embedding, and what each sublayer writes
        layer["post_attention_norm.weight"] = random.norm(hidden) / 2
        layer["post_ffw_norm.weight"] = random.norm(hidden) / 2
    return layer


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
