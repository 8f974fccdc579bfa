"""The PyTorch operator through which a compiled graph calls a head."""

from collections.abc import Callable
from typing import Any

import torch

from pydflash.heads.compiling import OPERATORS, Layouts
from pydflash.heads.head import LIVE_HEADS

_WRITTEN_INPUT = "logits_cache"


def _call(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return function(*args, **options)


untraced: Callable[..., Any] = torch.compiler.disable(_call)


def is_traced(array: Any) -> bool:
    return bool(torch.compiler.is_compiling() and isinstance(array, torch.Tensor))


def allocate(like: Any, layouts: Layouts) -> list[Any]:
    return [like.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in layouts]


def trace(function: str, arguments: dict[str, Any], out: list[Any]) -> None:
    """Adds a call to the graph. An operator takes no objects, so a head goes by its key."""
    head = arguments.pop("self")._key if "self" in arguments else ""
    written = arguments.pop(_WRITTEN_INPUT, None)
    inputs = {name: _tensor(name, value) for name, value in arguments.items() if value is not None}
    torch.ops.pydflash.call(function, head, " ".join(inputs), list(inputs.values()), written, out)


def _tensor(name: str, value: Any) -> Any:
    """As a call with `out=` needs it, which cannot copy or convert on a GPU."""
    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value)
    return (tensor.float() if name == "temperatures" else tensor).contiguous()


def _run(function: str, head: str, names: str, inputs: list[Any], written: Any, out: list[Any]) -> None:
    arguments = dict(zip(names.split(), inputs, strict=True))
    if written is not None:
        arguments[_WRITTEN_INPUT] = written
    owner = [LIVE_HEADS[head]] if head else []
    OPERATORS[function](*owner, **arguments, out=out if len(out) > 1 else out[0])


_SCHEMA = "(str function, str head, str names, Tensor[] inputs, Tensor(a!)? written, Tensor(b!)[] out) -> ()"
torch.library.custom_op("pydflash::call", _run, mutates_args=("written", "out"), schema=_SCHEMA)
