"""A Llama or Qwen3 target, from a Hugging Face checkpoint."""

from dataclasses import dataclass

import numpy as np

from tests.support.reference.layers import attention, rms_norm, swiglu, under


@dataclass
class Forward:
    layers: list  # each layer's output, [T, H]
    hidden: np.ndarray  # after the final norm, [T, H]
    head: np.ndarray

    @property
    def logits(self):
        return self.hidden @ self.head.T

    def features(self, layer_ids):
        """A drafter's input, [T, len(layer_ids) * H]. The last layer counts after the final norm."""
        outputs = [*self.layers[:-1], self.hidden]
        return np.concatenate([outputs[i] for i in layer_ids], axis=-1)


def forward(model, tokens, dtype=np.float64):
    config, tensors, eps = model.config, model.tensors, model.config["rms_norm_eps"]
    embedding = tensors["model.embed_tokens.weight"]
    x, outputs = embedding[np.asarray(tokens)].astype(dtype), []
    causal = np.tri(len(x), dtype=bool)
    for i in range(config["num_hidden_layers"]):
        layer = under(tensors, f"model.layers.{i}.")
        x = x + attention(config, layer, rms_norm(x, layer["input_layernorm.weight"], eps), causal)
        x = x + swiglu(layer, rms_norm(x, layer["post_attention_layernorm.weight"], eps))
        outputs.append(x)
    hidden = rms_norm(x, tensors["model.norm.weight"], eps)
    return Forward(outputs, hidden, tensors.get("lm_head.weight", embedding))
