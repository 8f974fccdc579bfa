"""DFlash2 in PyTorch, in a form that runs many blocks of a batch at once.

Parameters have the names of the DFlash authors' checkpoints. A test holds the results equal to those of the
native backbone and selector.
"""

from collections.abc import Callable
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


class Context(NamedTuple):
    """What the blocks of each tile attend to."""

    states: Tensor
    rotation: Rotation
    places: Tensor
    """[tiles, span]: which of the states a tile has as keys, before its own rows."""
    mask: Tensor
    """What is added to its scores."""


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

    def forward(self, x: Tensor, rotation: Rotation, context: Context) -> Tensor:
        """A tile's rows attend together, to the context up to the tile's end and to each other."""
        rows = x.flatten(1, 2)
        own = self._keys_and_values(rows, rotation)
        past = self._keys_and_values(context.states, context.rotation)
        keys, values = (
            torch.cat([earlier[context.places], later], 1).transpose(1, 2).to(context.mask.dtype)
            for earlier, later in zip(past, own, strict=True)
        )
        # The query heads that share a key head go as more rows of that head, so the keys are not repeated.
        queries = rotation.apply(self.q_norm(self._split(self.q_proj(rows)))).to(values.dtype)
        queries = queries.transpose(1, 2).reshape(len(rows), self.kv_heads, -1, self.head_dim)
        attended = functional.scaled_dot_product_attention(queries, keys, values, context.mask)
        attended = attended.reshape(len(rows), -1, rows.shape[1], self.head_dim).transpose(1, 2)
        return self.o_proj(attended.reshape(*x.shape[:-1], -1))

    def _keys_and_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Both are float32, since the gradients of many tiles are added up in their type."""
        return rotation.apply(self.k_norm(self._split(self.k_proj(x)))), self._split(self.v_proj(x)).float()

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

    def forward(self, normed: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        deltas = self.kernel_projection(normed).unflatten(-1, (2, self.taps, -1, 1))
        return self._filter(1, deltas, sublayer(self._filter(0, deltas, normed)))

    def _filter(self, side: int, deltas: Tensor, x: Tensor) -> Tensor:
        def term(tap: int) -> Tensor:
            earlier = functional.pad(x[..., :-tap, :], (0, 0, tap, 0)) if tap else x
            kernel = self.base_kernel[side, tap].view(-1, self.group) + deltas[..., side, tap, :, :]
            return kernel * earlier.unflatten(-1, (-1, self.group))

        return sum(map(term, range(1, self.taps)), term(0)).flatten(-2)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden, shape.norm_eps)
        self.attention_conv, self.self_attn = Convolution(shape), Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.hidden, shape.norm_eps)
        self.mlp_conv, self.mlp = Convolution(shape), Mlp(shape)

    def forward(self, x: Tensor, rotation: Rotation, context: Context) -> Tensor:
        x = x + self.attention_conv(
            self.input_layernorm(x), lambda rows: self.self_attn(rows, rotation, context)
        )
        return x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)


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
        # Only the loss uses it, to predict the target's features, so a drafter's file does not have it.
        self.feature_head = _linear(shape.hidden, shape.hidden, gain=0)
        # The first logits have a spread of about 1.
        nn.init.constant_(self.norm.weight, 1 / float(head[: shape.vocab].norm(dim=1).float().mean()))
        self.to(head.device)

    def forward(
        self, features: Tensor, positions: Tensor, anchors: Tensor, anchor_tokens: Tensor, longest: int
    ) -> Tensor:
        """The hidden states [tiles, anchors, block, H] of the blocks at `anchors` [tiles, anchors].

        `features` [T, F] and `positions` [T] are a batch's, and none of its chats has over `longest` tokens.
        Each row of `anchors` lies within one of its tiles.
        """
        shape = self.shape
        rows = torch.arange(shape.block_size, device=anchors.device)
        rotation = Rotation.at((positions[anchors][..., None] + rows).flatten(1), shape)
        states = self.hidden_norm(functional.linear(features, self.fc.weight / self.feature_sizes))
        past = states, Rotation.at(positions, shape)
        kinds = list(zip(shape.windows, shape.causal, strict=True))
        contexts = {
            kind: Context(*past, *self._keys(positions, anchors, *kind, longest)) for kind in set(kinds)
        }

        tokens = torch.where(rows == 0, anchor_tokens[..., None], shape.mask_token)
        # The first layer's input requires a gradient as the others' do, so all share one compiled graph.
        x = (self.embedding[tokens].float() * shape.embedding_scale).requires_grad_(torch.is_grad_enabled())
        for layer, kind in zip(self.layers, kinds, strict=True):
            x = layer(x, rotation, contexts[kind])
        return self.norm(x)

    def _keys(
        self, positions: Tensor, anchors: Tensor, window: int, causal: bool, longest: int
    ) -> tuple[Tensor, Tensor]:
        """The places and the mask of a `Context`."""
        shape, (tiles, count), device = self.shape, anchors.shape, anchors.device
        reach = -(-min(window or longest, longest) // TILE) * TILE
        keys = anchors[:, :1] // TILE * TILE + torch.arange(-reach, TILE, device=device)
        before_anchor = (anchors[:, :, None] - keys[:, None]).unsqueeze(2)
        rows = torch.arange(shape.block_size, device=device)[:, None]
        past = (before_anchor > 0) & (before_anchor <= positions[anchors][:, :, None, None])
        past = past & (before_anchor + rows < (window or torch.inf))

        own = (rows - rows.T).abs() < (window or torch.inf)
        own = torch.block_diag(*[own.tril() if causal else own] * count)
        visible = torch.cat([past.flatten(1, 2), own.expand(tiles, -1, -1)], -1)
        mask = torch.where(visible, 0, -torch.inf).to(self.head.dtype)
        return keys.clamp(min=0), mask.repeat(1, shape.heads // shape.kv_heads, 1)[:, None]

    def products(self, hidden: Tensor) -> Tensor:
        """With the head, as float32 [rows, padded vocabulary]. The padding can never win."""
        return self._without_padding(self._times_head(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        shape = self.shape
        return self._without_padding(
            soft_capped(self._times_head(hidden) * shape.output_multiplier, shape.soft_cap)
        )

    def _times_head(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden.to(self.head.dtype), self.head).float()

    def _without_padding(self, rows: Tensor) -> Tensor:
        return rows.masked_fill(torch.arange(len(self.head), device=rows.device) >= self.shape.vocab, -1e30)

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A row's K best logits and tokens, unsorted. They lie in the K groups with the best maxima."""
        keys = logits.to(self.head.dtype)  # They came from that type, and a search of 16 bits is quicker.
        groups = keys.unflatten(-1, (-1, VOCAB_GROUP))
        best_groups = groups.amax(-1).topk(min(self.shape.top_k, groups.shape[1]), sorted=False).indices
        members = torch.arange(VOCAB_GROUP, device=logits.device)
        tokens = (best_groups[..., None] * VOCAB_GROUP + members).flatten(1)
        tokens = tokens.gather(1, keys.gather(1, tokens).topk(self.shape.top_k, sorted=False).indices)
        return logits.gather(1, tokens), tokens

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
        del tensors["feature_head.weight"]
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
