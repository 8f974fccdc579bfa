"""Chooses the sizes of the drafter and of a step, from the target, the free memory and the time."""

import math
from dataclasses import dataclass, replace

from pydflash import _native
from pydflash.errors import BadValueError, ModelError
from pydflash.terminal.console import counted, size
from pydflash.train.batches import ANCHORS_PER_TILE, TILE, tiles_with_anchors
from pydflash.train.loss import chunk_rows
from pydflash.train.model import Shape, most_candidates
from pydflash.train.settings import Settings
from pydflash.train.target import Target

_SHAPE_SETTINGS = ("layers", "ffn_size", "selector_rank", "block_size")
_FEATURE_DEPTHS = (0.06, 0.2, 0.33, 0.47, 0.6, 0.7, 0.8, 0.9, 0.96)
_WIDE = 1024  # A target with a larger hidden size counts as wide.
_RESERVE = 3 << 29  # for CUDA's and PyTorch's own memory, and for fragmentation

# The passes of a small target leave most of a GPU idle, so several copies of it write the corpus.
_SMALL_TARGET, _MOST_GENERATORS = 2 << 30, 4

# A wide target writes more slowly, and its larger drafter learns a small corpus by heart.
_CORPUS_SHARE, _WIDE_CORPUS_SHARE = 0.3, 0.45

# With more weights than this for each token of the corpus, a drafter also learns to predict the features.
_WEIGHTS_A_TOKEN, _FEATURE_WEIGHT = 4, 2.5

# The weights of layers that a minute of one device is taken to be enough for.
_GPU_WEIGHTS_A_MINUTE, _CPU_WEIGHTS_A_MINUTE = 4e6, 1e5

# How many new batches come before one is replayed. A wider gap is better, but takes memory.
_LEAST_GAP, _GOOD_GAP, _WIDEST_GPU_GAP, _WIDEST_CPU_GAP = 16, 76, 256, 32


@dataclass(frozen=True)
class Plan:
    shape: Shape
    n_ctx: int
    batch_size: int
    learning_rate: float
    replay_gaps: list[int]
    """After how many new batches one comes again. Its features wait in memory meanwhile."""
    corpus_share: float
    """Of the run's time."""
    generators: int
    slots: int
    """How many chats each of the generators writes at once."""
    needed_bytes: int
    free_bytes: int

    def describe(self) -> str:
        shape = self.shape
        window = f"window {max(shape.windows)}" if any(shape.windows) else "full attention"
        gaps = " and ".join(map(str, self.replay_gaps))
        replay = f"; each batch comes again after {gaps} others" if gaps else ""
        return (
            f"drafter: {shape.weights / 1e6:.1f}M weights; {counted(shape.layers, 'layer')}, MLP width "
            f"{shape.ffn_size}, block {shape.block_size}, selector rank {shape.selector_rank}, {window}; "
            f"reads the inputs of layers {', '.join(map(str, shape.feature_layers))}\n"
            f"steps:   {self.batch_size} tokens each, of chats of up to {self.n_ctx}; "
            f"learning rate {self.learning_rate:.2g}{replay}\n"
            f"memory:  about {size(self.needed_bytes)} of {size(self.free_bytes)}"
        )


def context_length(target: Target, settings: Settings) -> int:
    """Users' chats get more room than the target's own."""
    trained = target.reader([], 64, dry_run=True).trained_context
    if settings.n_ctx and settings.n_ctx > trained:
        raise BadValueError(f"n_ctx (-c) is {settings.n_ctx}, but the target's context is {trained}")
    usual = (1024 if target.on_gpu else 512) * (4 if settings.has_user_text else 1)
    return settings.n_ctx or min(usual, trained)


def make_plan(target: Target, settings: Settings, n_ctx: int, processes: int, given: Shape | None) -> Plan:
    """It reads no weights. `given` is the shape of a drafter to go on from."""
    sizes = target.reader([], n_ctx, dry_run=True)
    if given:
        _check_given(given, settings)
    shape = given or new_shape(sizes, target.mask_token(), target.on_gpu, settings, n_ctx, processes)
    try:
        target_bytes = target.reader([*shape.feature_layers, sizes.layers], n_ctx, dry_run=True).device_bytes
    except ModelError as error:
        raise ModelError(f"no drafter can be trained for this target: {error}") from None

    free = (
        _native.find_device(target.device).free_and_total_memory()[0]
        if target.on_gpu
        else _native.host_memory()
    )
    free = min(free, int(settings.memory * 2**30)) if settings.memory else free
    fixed_depth = bool(given or settings.layers)
    shape, batch_size, needed = fit(
        shape,
        fixed_depth,
        settings.batch_size,
        n_ctx,
        target_bytes,
        free,
        target.on_gpu,
        target.dtype.itemsize,
    )
    kept = kept_bytes(shape, batch_size, target.dtype.itemsize)
    wide = shape.hidden > _WIDE
    gaps = replay_gaps(free - needed, kept, target.on_gpu, wide)
    needed += max(gaps, default=0) * kept
    # Wider layers want smaller steps, and so does a drafter that is trained already.
    rate = 2.5e-3 * (576 / shape.hidden) ** 0.4 * (0.1 if settings.start_from else 1)
    generators, slots = _generators_and_slots(target, n_ctx, free)
    rate = settings.learning_rate or rate
    share = _WIDE_CORPUS_SHARE if wide else _CORPUS_SHARE
    return Plan(shape, n_ctx, batch_size, rate, gaps, share, generators, slots, needed, free)


def new_shape(
    sizes: _native.FeatureReader,
    mask_token: int,
    on_gpu: bool,
    settings: Settings,
    n_ctx: int,
    processes: int,
) -> Shape:
    """A drafter must be as wide as its target, so a wide one gets less of everything else.

    Each query head has keys and values of its own, which gain more than the same weights in the MLPs.
    """
    hidden, wide = sizes.hidden_size, sizes.hidden_size > _WIDE
    head_dim = 128 if hidden > 2048 else 64
    heads = max(1, hidden // head_dim // (2 if wide else 1))
    depths = _FEATURE_DEPTHS[:: 2 if hidden > 2048 else 1]
    layers = {min(max(round(depth * sizes.layers), 1), sizes.layers - 1) for depth in depths}
    shape = Shape(
        hidden=hidden,
        vocab=sizes.vocab_size,
        target_layers=sizes.layers,
        feature_layers=sorted(layers),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        ffn_size=settings.ffn_size
        or (_round_up(hidden * 5 // 4, 256) if wide else _round_up(hidden * 3 // 2, 64)),
        block_size=settings.block_size or 8,
        selector_rank=settings.selector_rank or (128 if hidden > 2048 else 64),
        top_k=most_candidates(hidden),
        mask_token=mask_token,
        windows=[min(n_ctx // 2, 1024)],
        causal=[False],
        conv_group=math.gcd(hidden, 16),
        embedding_scale=sizes.embedding_scale,
    )
    minutes = settings.seconds / 60 * processes
    affordable = minutes * (_GPU_WEIGHTS_A_MINUTE if on_gpu else _CPU_WEIGHTS_A_MINUTE) / shape.layer_weights
    return _with_layers(shape, settings.layers or max(2, min(round(affordable), sizes.layers // 4, 5)))


def fit(
    shape: Shape,
    fixed_depth: bool,
    batch_size: int | None,
    n_ctx: int,
    target_bytes: int,
    free: int,
    on_gpu: bool,
    table_itemsize: int,
) -> tuple[Shape, int, int]:
    """The shape, the batch size and their bytes. The batch shrinks first, and then the number of layers.

    The batch also shrinks to leave room for replay.
    """
    if batch_size and batch_size < n_ctx:
        raise BadValueError(f"batch_size (-b) is {batch_size}, but must be at least n_ctx (-c), {n_ctx}")
    usual = (16384 if shape.hidden <= _WIDE else 8192) if on_gpu else 2 * n_ctx
    batches = [batch_size] if batch_size else [max(usual >> halvings, n_ctx) for halvings in range(4)]
    batches = [_round_up(batch, TILE) for batch in batches]
    for layers in [shape.layers] if fixed_depth else range(shape.layers, 0, -1):
        smaller = shape if layers == shape.layers else _with_layers(shape, layers)
        for batch in batches:
            parts = {"target": target_bytes} | training_bytes(smaller, batch, n_ctx, on_gpu, table_itemsize)
            spare = 0 if batch == batches[-1] else _LEAST_GAP * kept_bytes(smaller, batch, table_itemsize)
            if sum(parts.values()) + spare <= free:
                return smaller, batch, sum(parts.values())
    raise MemoryError(
        f"even {counted(smaller.layers, 'layer')} with steps of {batch} tokens would need about "
        f"{size(sum(parts.values()))}, but there are {size(free)}: "
        + ", ".join(f"{name} {size(nbytes)}" for name, nbytes in parts.items())
    )


def training_bytes(shape: Shape, batch: int, n_ctx: int, on_gpu: bool, itemsize: int) -> dict[str, int]:
    """An estimate for PyTorch without compiling, which takes the most. `itemsize` is that of the matmuls."""
    tiles, features = tiles_with_anchors(batch), len(shape.feature_layers) * shape.hidden
    rows = tiles * ANCHORS_PER_TILE * shape.block_size
    reach = max(min(window or n_ctx, n_ctx) for window in shape.windows)
    keys = reach + TILE + rows // tiles
    row = (36 + 24 * shape.conv_taps) * shape.hidden + 14 * shape.heads * shape.head_dim
    row += 4 * itemsize * shape.ffn_size
    layer = rows * row + (2 * itemsize * tiles * keys + 12 * batch) * shape.kv_heads * shape.head_dim
    layer += itemsize * batch * shape.hidden
    once = batch * (8 + itemsize) * (features + shape.hidden) + rows * 48 * shape.hidden
    once += rows * (keys * shape.heads // shape.kv_heads * itemsize + 12 * shape.top_k * shape.selector_rank)
    logits = 14 * chunk_rows(shape.vocab, on_gpu) * shape.vocab
    return {
        "token tables": 2 * shape.vocab * shape.hidden * itemsize,
        # The weights, their gradients and moments, and copies for the matmuls or of the best so far.
        "drafter": (shape.weights + shape.hidden**2) * (16 if on_gpu else 24),
        "activations": shape.layers * layer + layer // 2 + once + logits,
        "reserve": _RESERVE,
    }


def kept_bytes(shape: Shape, batch: int, itemsize: int) -> int:
    """Of the features and the labels of a batch that waits for replay."""
    return batch * (len(shape.feature_layers) * shape.hidden * itemsize + 12 * shape.top_k)


def replay_gaps(spare_bytes: int, batch_bytes: int, on_gpu: bool, wide: bool) -> list[int]:
    """Beyond the least gap, the waiting batches take half of the spare memory.

    A wide target's pass is the larger part of a step, so its batches come a third time if there is room.
    """
    if (room := spare_bytes // batch_bytes) < _LEAST_GAP:
        return []
    gap = min((room + _LEAST_GAP) // 2, _WIDEST_GPU_GAP if on_gpu else _WIDEST_CPU_GAP)
    return [gap // 2, gap] if wide and gap >= 2 * _GOOD_GAP else [gap]


def feature_weight(shape: Shape, corpus_tokens: int, settings: Settings) -> float:
    """Of the error in the predicted features, beside the cross-entropies.

    That error keeps a drafter from learning a small corpus by heart, but with a large one it only distracts.
    A given drafter has no head for the features, and a new head would unsettle it.
    """
    small_corpus = shape.weights > _WEIGHTS_A_TOKEN * corpus_tokens
    return _FEATURE_WEIGHT if small_corpus and not settings.start_from else 0


def _check_given(shape: Shape, settings: Settings) -> None:
    for name in _SHAPE_SETTINGS:
        if (asked := getattr(settings, name)) not in (None, own := getattr(shape, name)):
            raise BadValueError(f"{name} is {asked}, but the drafter that this run goes on from has {own}")


def _generators_and_slots(target: Target, n_ctx: int, free: int) -> tuple[int, int]:
    """As many slots as the engine takes, or as fit. A CPU gains little from more than 16."""
    most = _MOST_GENERATORS if target.on_gpu and target.path.stat().st_size < _SMALL_TARGET else 1
    for slots in (256, 192, 128, 96, 64, 48, 32, 24, 16, 8, 4, 2) if target.on_gpu else (16, 8, 4, 2):
        if (fitting := free // (target.generator_bytes(n_ctx, slots) + _RESERVE)) > 0:
            return min(fitting, most), slots
    return 1, 1


def _with_layers(shape: Shape, layers: int) -> Shape:
    return replace(shape, windows=shape.windows[:1] * layers, causal=shape.causal[:1] * layers)


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
