"""Decorators that let a call stand inside `torch.compile`, which cannot trace native code."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

Layouts = Sequence[tuple[tuple[int, ...], str]]
"""The shape and the element type of each of a call's results."""

OPERATORS: dict[str, Callable[..., Any]] = {}
"""The undecorated function behind each name that a compiled graph may hold."""


def graph_break(function: Function) -> Function:
    """For a call that gives Python objects: `torch.compile` ends its graph there, and does not trace it."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if "torch._dynamo" not in sys.modules:  # Nothing has been compiled, and torch may not be installed.
            return function(*args, **options)
        from pydflash.heads.torch_op import untraced

        return untraced(function, *args, **options)

    return cast(Function, call)


def graph_operator(
    layouts: Callable[..., Layouts], results: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """For a call that can write into `out`: `torch.compile` keeps it in the graph, as a custom operator.

    `layouts` takes the call's arguments by name. `results` is the named tuple that holds several results.
    """

    def decorate(function: Function) -> Function:
        name, parameters = function.__qualname__, tuple(inspect.signature(function).parameters)
        main_input = parameters[parameters[0] == "self"]
        OPERATORS[name] = function

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **options)
            from pydflash.heads import torch_op

            arguments = dict(zip(parameters, args, strict=False)) | options
            if not torch_op.is_traced(arguments.get(main_input)) or len(args) > len(parameters):
                return torch_op.untraced(function, *args, **options)
            out = arguments.pop("out", None)
            if out is None:
                arrays = torch_op.allocate(arguments[main_input], layouts(**arguments))
            else:
                arrays = list(out) if results else [out]
            torch_op.trace(name, arguments, arrays)
            return results(*arrays) if results else arrays[0]

        return cast(Function, call)

    return decorate
