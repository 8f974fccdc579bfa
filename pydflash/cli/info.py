"""With no model: this build and its devices. With one: what it is.
With a target and a drafter: whether they fit, and the memory that they need."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

from pydflash import formats
from pydflash._version import __version__
from pydflash.core.hardware import build_info, devices, gpu_problem
from pydflash.errors import ModelError
from pydflash.terminal.console import print_json, size
from pydflash.terminal.flags import add_pair_flags, describe_kernels, given
from pydflash.terminal.load_flags import hub_keywords
from pydflash.terminal.parser import Parser

Record = dict[str, Any]
Rows = Iterator[tuple[str, object]]


def main(argv: Sequence[str]) -> int:
    args = _arguments(argv)
    models = given(args, ("target", "draft")) | hub_keywords(args)
    sizing = given(args, ("n_ctx", "n_parallel", "device"))
    if len(models) == 2 or sizing:
        pair = formats.fit(**models, **sizing)
        _print(_pair_record(pair), _pair_rows(pair), args.json)
        if not pair.fits:
            raise ModelError(f"the drafter does not fit the target: {'; '.join(pair.problems)}")
    elif models:
        [name] = models.values()
        model = formats.describe(name, "drafter" if "draft" in models else "any")
        _print(_model_record(model), _model_rows(model), args.json)
    else:
        _print(_build_record(), _build_rows(), args.json)
    return 0


def _arguments(argv: Sequence[str]) -> argparse.Namespace:
    usage = "%(prog)s [MODEL | TARGET DRAFTER] [flags]"
    parser = Parser(prog="pydflash info", usage=usage, description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_pair_flags(parser)
    args = argparse.Namespace()
    _, models = parser.parse_known_args(argv, args)
    for model in models:
        if args.target is None:
            args.target = model
        elif args.draft is None:
            args.draft = model
        else:
            parser.error("name at most a target and a drafter")
    return args


def _print(record: Record, rows: Rows, as_json: bool) -> None:
    if as_json:
        print_json(record)
        return
    table = list(rows)
    width = max(len(name) for name, _ in table)
    print("\n".join(f"{name:{width}}  {value}".rstrip() for name, value in table))


def _build_record() -> Record:
    return {
        "version": __version__,
        "build": build_info(),
        "devices": [asdict(device) for device in devices()],
        "gpu_problem": gpu_problem(),
        "cache": formats.cache_dir(),
    }


def _build_rows() -> Rows:
    yield "pydflash", __version__
    for name, value in sorted(build_info().items(), reverse=True):
        yield f"{name} build" if name in ("cpu", "cuda") else name, value
    yield "cache", formats.cache_dir()
    yield "", ""
    for device in devices():
        memory = f"{size(device.memory_free)} free of {size(device.memory_total)}"
        yield device.name, f"{device.description}, {memory}, {'fused' if device.fused else 'ggml'} heads"
    if problem := gpu_problem():
        yield "GPU problem", problem


def _model_record(model: formats.Description) -> Record:
    return {field.name: getattr(model, field.name) for field in fields(model) if field.repr}


def _model_rows(model: formats.Description) -> Rows:
    yield model.role, model.path
    yield "kind", model.kind
    yield "format", model.format
    yield "parameters", f"{model.parameters:,}"
    types = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in model.types.items())
    yield "weights", f"{size(model.weight_bytes)} ({types})"
    sizes = {"layers": model.layers or None, "hidden_size": model.hidden_size, "vocab_size": model.vocab_size}
    for name, value in (sizes | model.settings).items():
        if value is not None:
            yield name.replace("_", " "), _setting(value)


def _setting(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.7g}"
        case list():
            return ", ".join(map(_setting, value))
    return str(value)


def _pair_record(pair: formats.Fit) -> Record:
    return {
        "target": _model_record(pair.target),
        "draft": pair.draft and _model_record(pair.draft),
        "fits": pair.fits,
        "problems": pair.problems,
        "n_ctx": pair.n_ctx,
        "memory": pair.memory,
        "total_bytes": pair.total_bytes,
        "kernels": pair.kernels,
        "exact": pair.inexact_reason is None,
        "inexact_reason": pair.inexact_reason,
    }


def _pair_rows(pair: formats.Fit) -> Rows:
    for model in filter(None, (pair.target, pair.draft)):
        yield from _model_rows(model)
        yield "", ""
    yield "context", pair.n_ctx
    for name, nbytes in pair.memory.items():
        yield name, size(nbytes)
    yield "memory", size(pair.total_bytes)
    yield "kernels", describe_kernels(pair.kernels, pair.inexact_reason)
    if pair.draft:
        yield "they fit", _setting(pair.fits)
