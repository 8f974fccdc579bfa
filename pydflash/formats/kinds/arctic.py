"""Snowflake's Arctic speculators and IBM's MLP speculators, from a Hugging Face folder."""

import itertools
import re
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from pydflash.errors import ModelError
from pydflash.formats.checkpoint import read_tensors
from pydflash.formats.config import Config
from pydflash.formats.kinds.kind import StandaloneKind
from pydflash.formats.model import Model, Tensor, refuse_rest, take

MAX_STEPS = 64

_GATES = ("forget", "input", "output", "cell")
_OTHER_GATES_EMBEDDING = re.compile(r"(input|output|cell)_emb\.\d+\.weight")


def read_arctic(folder: Path, config: Config) -> Model:
    method = config.choice("method", "sum_rnn", "sum_lstm") if "method" in config else "mlp"
    tensors = read_tensors(folder)
    # sum_rnn wraps each module in a sequence of one.
    if any(name.startswith("emb.0.0.") for name in tensors):
        tensors = {_unwrapped(name): tensor for name, tensor in tensors.items()}
    steps, vocab = config.integer("n_predict", high=MAX_STEPS), config.integer("vocab_size")
    hidden, inner = _widths(config)
    tied = config.flag("tie_weights", False)

    def family(name: str, *shape: int) -> list[Tensor]:
        """The distinct tensors of `name`, whose {} is the step, in the order of the steps."""
        distinct = min(steps, 2 if "proj" in name else 1) if tied else steps
        first = (inner, hidden) if "proj" in name else shape
        found = [take(tensors, name.format(i), shape if i else first) for i in range(distinct)]
        for copy in (name.format(i) for i in range(distinct, steps)):
            if copy in tensors and not _same(take(tensors, copy, shape), found[-1]):
                raise ModelError(f"tie_weights is set, but {copy} differs from {name.format(distinct - 1)}")
        return found

    families = {"head.{}.weight": family("head.{}.weight", vocab, inner)}
    norms = {"ln": "ln"}
    if method == "sum_lstm":
        config.only("tie_lstm_embs", True)
        gates = [family(f"{gate}_proj.{{}}.weight", inner, inner) for gate in _GATES]
        families["proj.{}.weight"] = [_stacked(step) for step in zip(*gates, strict=True)]
        families["emb.{}.weight"] = family("forget_emb.{}.weight", vocab, inner)
        # With tie_lstm_embs, a checkpoint may also hold that table under the other gates' names.
        tensors = {name: t for name, t in tensors.items() if not _OTHER_GATES_EMBEDDING.fullmatch(name)}
        norms = {"ln": "state_ln", "cell_ln": "cell_ln"}
    else:
        families["proj.{}.weight"] = family("proj.{}.weight", inner, inner)
        families["emb.{}.weight"] = family("emb.{}.weight", vocab, inner)
    for (ours, theirs), part in itertools.product(norms.items(), ("weight", "bias")):
        families[f"{ours}.{{}}.{part}"] = family(f"{theirs}.{{}}.{part}", inner)
    refuse_rest(tensors)

    keys = {
        "pydflash.arctic.method": "lstm" if method == "sum_lstm" else "mlp",
        "pydflash.arctic.n_predict": steps,
        "pydflash.arctic.scale_input": config.flag("scale_input", False),
    }
    named = {name.format(i): tensor for name, found in families.items() for i, tensor in enumerate(found)}
    return Model("arctic-speculator", keys, named)


def _unwrapped(name: str) -> str:
    match name.split("."):
        case [family, step, "0", part]:
            return f"{family}.{step}.{part}"
    return name


def _widths(config: Config) -> tuple[int, int]:
    """The target's hidden width and the speculator's own."""
    widths = {}
    for key in ("input_hidden_dim", "emb_dim", "inner_dim", "proj_dim"):
        value = config.values.get(key)
        if isinstance(value, str) and "." in value:
            raise ModelError(f"{key} = {value!r} asks for stacked layers, which are not supported")
        is_number = isinstance(value, str) and re.fullmatch(r"[0-9]{1,10}", value)
        widths[key] = int(str(value)) if is_number else value
    config = Config(widths)
    if "input_hidden_dim" not in config:
        hidden = config.integer("emb_dim")
        return hidden, config.integer("inner_dim", 0, low=0) or hidden
    inner = config.integer("inner_dim")
    for key in ("emb_dim", "proj_dim"):
        config.only(key, inner)
    return config.integer("input_hidden_dim"), inner


def _same(a: Tensor, b: Tensor) -> bool:
    return all(np.array_equal(x, y, equal_nan=True) for x, y in zip(a.floats(), b.floats(), strict=True))


def _stacked(parts: tuple[Tensor, ...]) -> Tensor:
    shape = (len(parts) * parts[0].shape[0], parts[0].shape[1])
    if len({part.type for part in parts}) == 1:
        return Tensor(shape, parts[0].type, lambda: (piece for part in parts for piece in part.pieces()))
    return Tensor(shape, Type.F32, lambda: (piece for part in parts for piece in part.floats()))


KIND = StandaloneKind(
    name="arctic",
    matches=lambda config: config.text("model_type", "") == "mlp_speculator",
    read=read_arctic,
    shown_settings={"method": "pydflash.arctic.method", "n_predict": "pydflash.arctic.n_predict"},
)
