"""DFlash2 in PyTorch, in a form that runs many blocks of a batch at once.

Parameters have the names of the DFlash authors' checkpoints. A test holds the results equal to those of the
native backbone and selector.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pydflash.train.batches import TILE

VOCAB_GROUP = 64
"""The head is padded to a multiple of so many rows."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    hidden: int
    vocab: int
    target_layers: int
    feature_layers: list[int]
    """The target's layers whose inputs are the features."""
    heads: int
    kv_heads: int
    head_dim: int
    ffn_size: int
    block_size: int
    selector_rank: int
    top_k: int
    mask_token: int
    windows: list[int]
    """Each layer's sliding window, or 0 for full attention."""
    causal: list[bool]
    """Whether each layer is causal inside the block."""
    conv_taps: int = 2
    conv_group: int = 16
    rope_theta: float = 100_000.0
    norm_eps: float = 1e-6
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    soft_cap: float = 0.0

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        convolutions = 4 * self.conv_taps * (self.hidden // self.conv_group + 1)
        return self.hidden * (attention + 3 * self.ffn_size + convolutions + 2) + 2 * self.head_dim

    @property
    def weights(self) -> int:
        """The number of them in the drafter's file."""
        selector = (2 * self.vocab + self.hidden) * self.selector_rank
        features = self.hidden * (len(self.feature_layers) * self.hidden + 2)
        return self.layers * self.layer_weights + selector + features


def most_candidates(hidden: int) -> int:
    """The K of a new selector. llama.cpp packs K candidates and K x K scores into one hidden state."""
    return max(k for k in range(1, 17) if k * (k + 1) <= hidden)


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, shape: Shape) -> "Rotation":
        pairs = torch.arange(0, shape.head_dim, 2, device=positions.device)
        angles = positions[..., None, None] * shape.rope_theta ** (-pairs / shape.head_dim)
        return cls(angles.cos(), angles.sin())

    def apply(self, heads: Tensor) -> Tensor:
        """NeoX RoPE on [..., heads, head_dim]."""
        low, high = heads.chunk(2, -1)
        return torch.cat([low * self.cos - high * self.sin, high * self.cos + low * self.sin], -1)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def _linear(inputs: int, outputs: int, gain: float = 1) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    return layer


def soft_capped(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim, self.kv_heads = shape.head_dim, shape.kv_heads
        self.q_proj = _linear(shape.hidden, shape.heads * shape.head_dim)
        self.k_proj = _linear(shape.hidden, shape.kv_heads * shape.head_dim)
        self.v_proj = _linear(shape.hidden, shape.kv_heads * shape.head_dim)
        self.o_proj = _linear(shape.heads * shape.head_dim, shape.hidden, gain=0.05)
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps)
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps)

    def forward(
        self, x: Tensor, rotation: Rotation, context: Tensor, context_rotation: Rotation, mask: Tensor
    ) -> Tensor:
        """A tile's rows attend together, to the context up to the tile's end and to each other."""
        rows = x.flatten(1, 2)
        span = mask.shape[-1] - rows.shape[1]

        def after_context(own: Tensor, past: Tensor) -> Tensor:
            windows = functional.pad(past, (0, 0, 0, 0, span - TILE, 0)).unfold(0, span, TILE)
            return torch.cat([windows.transpose(2, 3), own.transpose(1, 2)], 2)

        own_keys, own_values = self._keys_and_values(rows, rotation)
        past_keys, past_values = self._keys_and_values(context, context_rotation)
        keys, values = after_context(own_keys, past_keys), after_context(own_values, past_values)
        # The query heads that share a key head go as more rows of that head, so the keys are not repeated.
        queries = rotation.apply(self.q_norm(self._split(self.q_proj(rows)))).to(values.dtype)
        queries = queries.transpose(1, 2).reshape(len(rows), self.kv_heads, -1, self.head_dim)
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
        attended = attended.reshape(len(rows), -1, rows.shape[1], self.head_dim).transpose(1, 2)
        return self.o_proj(attended.reshape(*x.shape[:-1], -1))

    def _keys_and_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        values = self._split(self.v_proj(x))
        return rotation.apply(self.k_norm(self._split(self.k_proj(x)))).to(values.dtype), values

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = _linear(shape.hidden, shape.ffn_size)
        self.up_proj = _linear(shape.hidden, shape.ffn_size)
        self.down_proj = _linear(shape.ffn_size, shape.hidden, gain=0.05)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Convolution(nn.Module):
    """Two causal filters along the block, for a sublayer's input and output. They start as the identity."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.taps, self.group = shape.conv_taps, shape.conv_group
        identity = torch.zeros(2, self.taps, shape.hidden)
        identity[:, 0] = 1
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = _linear(shape.hidden, 2 * self.taps * (shape.hidden // self.group), gain=0)

    def forward(self, normed: Tensor) -> tuple[Tensor, ...]:
        """The two kernels for these rows, each [..., block, taps, groups, group]."""
        deltas = self.kernel_projection(normed).unflatten(-1, (2, self.taps, -1, 1))
        return tuple((self.base_kernel.unflatten(-1, (-1, self.group)) + deltas).unbind(-4))


def _convolve(kernel: Tensor, x: Tensor) -> Tensor:
    result = kernel[..., 0, :, :].flatten(-2) * x
    for tap in range(1, kernel.shape[-3]):
        earlier = functional.pad(x[..., :-tap, :], (0, 0, tap, 0))
        result = result + kernel[..., tap, :, :].flatten(-2) * earlier
    return result


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden, shape.norm_eps)
        self.attention_conv, self.self_attn = Convolution(shape), Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.hidden, shape.norm_eps)
        self.mlp_conv, self.mlp = Convolution(shape), Mlp(shape)

    def forward(
        self, x: Tensor, rotation: Rotation, context: Tensor, context_rotation: Rotation, mask: Tensor
    ) -> Tensor:
        normed = self.input_layernorm(x)
        before, after = self.attention_conv(normed)
        attended = self.self_attn(_convolve(before, normed), rotation, context, context_rotation, mask)
        x = x + _convolve(after, attended)
        normed = self.post_attention_layernorm(x)
        before, after = self.mlp_conv(normed)
        return x + _convolve(after, self.mlp(_convolve(before, normed)))


class Codebook(nn.Module):
    """A row for each token: a linear map of one of the target's tables, plus a part of the token's own.

    The map gives a good row to tokens that the corpus seldom has.
    """

    def __init__(self, table: Tensor, rank: int, gain: float) -> None:
        super().__init__()
        spread, mean = torch.std_mean(table, 0)
        self.table, self.mean = table, mean.float()
        self.unit = 3 / table.shape[1] ** 0.5 / spread.float().clamp(min=1e-6)[:, None]
        self.map = nn.Parameter(torch.randn(table.shape[1], rank) * gain)
        self.own = nn.Parameter(torch.zeros(len(table), rank))

    def forward(self) -> Tensor:
        scaled = self.map * self.unit
        return self.own + self.table @ scaled.to(self.table.dtype) - self.mean @ scaled


class Selector(nn.Module):
    def __init__(self, shape: Shape, embedding: Tensor, head: Tensor) -> None:
        super().__init__()
        self.hidden_projection = _linear(shape.hidden, shape.selector_rank)
        self.predecessor_codebook = Codebook(embedding, shape.selector_rank, gain=0.15)
        self.successor_codebook = Codebook(head[: shape.vocab], shape.selector_rank, gain=0)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What each of the candidates [..., K] gains after the previous token. At first that is 0."""
        query = functional.embedding(previous, self.predecessor_codebook()) * self.hidden_projection(hidden)
        return (query[..., None, :] * functional.embedding(candidates, self.successor_codebook())).sum(-1)


class Drafter(nn.Module):
    """`embedding` and `head` are the target's, and stay as they are. Their type is that of the matmuls."""

    def __init__(self, shape: Shape, embedding: Tensor, head: Tensor) -> None:
        super().__init__()
        self.shape, self.embedding, self.head = shape, embedding, head
        width = len(shape.feature_layers) * shape.hidden
        # Some of a target's channels are a thousand times as large as others. These divisors even them out.
        self.register_buffer("feature_sizes", torch.ones(width))
        self.fc, self.hidden_norm = _linear(width, shape.hidden), RMSNorm(shape.hidden, shape.norm_eps)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.hidden, shape.norm_eps)
        self.candidate_selector = Selector(shape, embedding, head)
        # The first logits have a spread of about 1.
        nn.init.constant_(self.norm.weight, 1 / float(head[: shape.vocab].norm(dim=1).float().mean()))
        self.to(head.device)

    def forward(
        self, features: Tensor, positions: Tensor, anchors: Tensor, anchor_tokens: Tensor, longest: int
    ) -> Tensor:
        """The hidden states [tiles, anchors, block, H] of the blocks at `anchors` [tiles, anchors].

        `features` [T, F] and `positions` [T] are a batch's, and none of its chats has over `longest` tokens.
        """
        shape = self.shape
        rows = torch.arange(shape.block_size, device=anchors.device)
        rotation = Rotation.at((positions[anchors][..., None] + rows).flatten(1), shape)
        context_rotation = Rotation.at(positions, shape)
        context = self.hidden_norm(self.fc(features / self.feature_sizes))
        kinds = list(zip(shape.windows, shape.causal, strict=True))
        masks = {kind: self._mask(positions, anchors, *kind, longest) for kind in set(kinds)}

        tokens = torch.where(rows == 0, anchor_tokens[..., None], shape.mask_token)
        # The first layer's input requires a gradient as the others' do, so all share one compiled graph.
        x = (self.embedding[tokens].float() * shape.embedding_scale).requires_grad_(torch.is_grad_enabled())
        for layer, kind in zip(self.layers, kinds, strict=True):
            x = layer(x, rotation, context, context_rotation, masks[kind])
        return self.norm(x)

    def _mask(self, positions: Tensor, anchors: Tensor, window: int, causal: bool, longest: int) -> Tensor:
        """What is added to a tile's scores. Its keys are a span of the context, and then its own rows."""
        shape, (tiles, count), device = self.shape, anchors.shape, anchors.device
        reach = -(-min(window or longest, longest) // TILE) * TILE
        keys = TILE * torch.arange(tiles, device=device)[:, None] + torch.arange(-reach, TILE, device=device)
        before_anchor = (anchors[:, :, None] - keys[:, None]).unsqueeze(2)
        rows = torch.arange(shape.block_size, device=device)[:, None]
        past = (before_anchor > 0) & (before_anchor <= positions[anchors][:, :, None, None])
        past = past & (before_anchor + rows < (window or torch.inf))

        own = (rows - rows.T).abs() < (window or torch.inf)
        own = torch.block_diag(*[own.tril() if causal else own] * count)
        visible = torch.cat([past.flatten(1, 2), own.expand(tiles, -1, -1)], -1)
        mask = torch.where(visible, 0, -torch.inf).to(self.head.dtype)
        return mask.repeat(1, shape.heads // shape.kv_heads, 1)[:, None]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head_logits(hidden, self.shape.output_multiplier, self.shape.soft_cap)

    def head_logits(self, hidden: Tensor, multiplier: float, soft_cap: float) -> Tensor:
        """float32 [rows, padded vocabulary]. The padding can never win."""
        products = functional.linear(hidden.to(self.head.dtype), self.head).float()
        padding = torch.arange(len(self.head), device=hidden.device) >= self.shape.vocab
        return soft_capped(products * multiplier, soft_cap).masked_fill(padding, -1e30)

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's K best logits, and their tokens. They lie in the K groups with the best maxima."""
        groups = logits.unflatten(-1, (-1, VOCAB_GROUP))
        best_groups = groups.amax(-1).topk(min(self.shape.top_k, groups.shape[1])).indices
        members = torch.arange(VOCAB_GROUP, device=logits.device)
        tokens = (best_groups[..., None] * VOCAB_GROUP + members).flatten(1)
        values, places = logits.gather(1, tokens).topk(self.shape.top_k)
        return values, tokens.gather(1, places)

    @torch.no_grad()
    def measure_features(self, features: Tensor) -> None:
        """Sets the divisors from usual features [T, F]. It comes before any weights are loaded."""
        sizes = features.square().mean(0).sqrt()
        # With a median of 1, `fc` keeps a scale in the file that quantised types can hold.
        self.feature_sizes.copy_((sizes / sizes.median().clamp(min=1e-12)).clamp(min=0.01))

    @torch.no_grad()
    def weights(self) -> dict[str, Tensor]:
        """A copy on the host, as a checkpoint has them: plain codebooks, and `fc` for the raw features."""
        tensors = {name: value for name, value in self.named_parameters() if "_codebook." not in name}
        tensors |= {name: module() for name, module in self.named_modules() if isinstance(module, Codebook)}
        tensors["fc.weight"] = self.fc.weight / self.feature_sizes
        return {name: value.to("cpu", torch.float32, copy=True) for name, value in tensors.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """The inverse. Without convolutions and a selector, as in plain DFlash, those stay as they are."""
        for name, value in weights.items():
            if name.endswith("_codebook"):
                self.get_parameter(f"{name}.map").zero_()
                self.get_parameter(f"{name}.own").copy_(value[: self.shape.vocab])
            else:
                self.get_parameter(name).copy_(value)
        self.fc.weight.mul_(self.feature_sizes)
