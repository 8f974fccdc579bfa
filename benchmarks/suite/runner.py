"""Runs one case: llama.cpp's side first and then ours, never both at once."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf

from pydflash import formats
from pydflash.bench import pairs
from pydflash.formats import reader, writer

from . import loads, passes, restoring, servers
from .cases import CLIENT_PROMPT, CLIENT_REPLY, DRAFTED, Case, Figures, Measure
from .crowding import with_free_memory
from .floors import Limits, Work
from .worker import Worker

MEMORY = Measure("memory")


@dataclass(frozen=True)
class Result:
    measure: str
    unit: str
    ours: float | None
    stock: float | None
    floor: float | None  # the best that is possible


def random_files(case: Case, folder: Path) -> dict[str, Path]:
    roles = ["target", "drafter"] if case.drafts else ["target"]
    return {role: folder / case.model.file_name(role) for role in roles} if case.model else {}


def write_missing(case: Case, folder: Path) -> None:
    for role, path in random_files(case, folder).items():
        assert case.model
        if path.exists():
            continue
        if role == "target":
            pairs.write_target(path, case.model.sizes, case.model.weights, case.model.even_routing)
        else:
            pairs.write_drafter(path, case.model.sizes)


class Runner:
    """`errors` gets what went wrong. A side that fails leaves the other's figures standing."""

    def __init__(self, case: Case, args: argparse.Namespace, worker: Worker) -> None:
        self._case, self._args, self._worker = case, args, worker
        self.errors: list[str] = []
        if files := random_files(case, args.folder):
            self._target, self._draft = files["target"], files.get("drafter")
        else:
            self._target = formats.resolve_target(args.model)
            named = args.model_draft != "none" and (args.model_draft or not args.model)
            self._draft = formats.resolve_draft(args.model_draft, target=self._target) if named else None

    def results(self, limits: Limits) -> Iterator[Result]:
        if self._case.measures[0].kind == "same-bits":
            yield self._same_bits()
            return
        flags = [*self._case.flags, *self._args.flags]
        work = Work(self._target, self._draft, flags[flags.index("-ctk") + 1] if "-ctk" in flags else "f16")
        peer = self._args.stock and self._case.peer
        ours, settings = self._case.split.flags(self._target) if self._case.split else ([], [[]])
        stock: dict[Measure, float] = {}
        for setting in settings if peer else ():
            for measure, figure in self._guarded(" ".join([peer, *setting]), self._stock(setting)):
                stock[measure] = min(figure, stock.get(measure, figure))

        def result(measure: Measure, ours: float | None) -> Result:
            if measure.kind == "gemm":  # a whole pass, so the matmuls alone are faster
                rate = ours and work.token_flop * measure.sizes[0] / ours / 1e9
                return Result(str(measure), "TFLOP/s", rate, None, limits.flops and limits.flops / 1e12)
            floor = work.floor_ms(measure, limits)
            return Result(str(measure), measure.unit, ours, stock.pop(measure, None), floor)

        for measure, figure in self._guarded("pydflash", self._ours(ours)):
            yield result(measure, figure)
        yield from [result(measure, None) for measure in list(stock)]

    def _guarded(self, side: str, figures: Figures) -> Figures:
        try:
            yield from figures
        except Exception as error:
            self.errors.append(f"{side}: {error}")

    def _ours(self, placement: list[str]) -> Figures:
        args, measures = self._args, self._case.measures
        if measures[0].kind in ("rows", "gemm"):
            rows = [measure.sizes[0] for measure in measures]
            times = self._worker.call(
                passes.our_passes, self._target, rows, args.repeats, args.device, args.threads
            )
            yield from zip(measures, times, strict=True)
        elif measures[0].kind == "load":
            yield from loads.first_and_second_load(self._worker, self._target, args.device, args.threads)
        else:
            yield from self._served([sys.executable, "-m", "pydflash", "serve", *placement], self._draft)

    def _stock(self, placement: list[str]) -> Figures:
        args, case = self._args, self._case
        program = str(args.stock / str(case.peer))
        if case.peer == "llama-bench":
            rows = [measure.sizes[0] for measure in case.measures]
            command = [
                program,
                *self._model_flags(),
                *(["-ngl", "0"] if args.device == "cpu" else ["-fa", "on"]),
            ]
            # On a GPU, llama-bench's first runs of a size are slow, and the best run counts.
            runs = args.repeats * (1 if args.device == "cpu" else 4)
            yield from zip(case.measures, passes.llama_bench(command, rows, runs, args.timeout), strict=True)
        elif case.peer == "llama-batched-bench":
            command = [program, *self._model_flags(), "-c", str(case.slots * self._context())]
            yield case.measures[0], passes.llama_batched_bench(command, case.slots, args.timeout)
        else:
            yield from self._served([program, *placement], self._draft_with_tokenizer())

    def _served(self, program: list[str], draft: Path | None) -> Figures:
        args, case = self._args, self._case
        fitted = case.measures[0].kind == "fill" and not args.tiny
        context = [] if fitted else ["-c", str(case.slots * self._context())]
        flags = [*context, "-np", str(case.slots), *case.flags]
        if draft:
            described = formats.describe(draft)
            model_kind = "mtp" if described.settings.get("mtp_layers") else "simple"
            kind = described.kind if described.role == "drafter" else model_kind
            flags += ["-md", str(draft), "--spec-type", f"draft-{kind}", "--spec-draft-n-max", str(DRAFTED)]
        elif "--spec-type" not in args.flags:
            flags += ["--spec-type", "ngram-mod" if case.drafts else "none"]
        # Left to itself, pydflash would stop drafting for a random pair. llama-server ignores the field.
        fields = {"speculation": "chain"} if draft and case.model else {}
        command = [*program, *self._model_flags(), *flags, *args.flags]
        serve = partial(
            servers.serve, fields=fields, repeats=args.repeats, timeout=args.timeout, texts=args.texts
        )
        if case.measures[0].kind == "restore":
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                saving = partial(serve, [*command, "--slot-save-path", folder])
                yield from restoring.save_and_restore(saving, Path(folder), *case.measures[0].sizes)
            return
        with with_free_memory(args.device, case.free_gib, args.timeout):
            wants_memory = args.device != "cpu" and (case.slots == 1 or case.free_gib)
            before = servers.gpu_memory() if wants_memory else None
            with serve(command) as client:
                for measure in case.measures:
                    yield from client.take(measure)
                if before is not None:
                    yield MEMORY, (servers.gpu_memory() or 0) - before

    def _same_bits(self) -> Result:
        args, chats = self._args, 1 if self._args.tiny else 10
        arguments = self._target, self._draft, args.texts, args.device, args.threads, chats
        return Result("same-bits", "turns", self._worker.call(passes.same_bits, *arguments), None, 2 * chats)

    def _model_flags(self) -> list[str]:
        args = self._args
        device = "none" if args.device == "cpu" else args.device.upper().replace(":", "")
        return ["-m", str(self._target), "-dev", device, *(["-t", str(args.threads)] if args.threads else [])]

    def _context(self) -> int:
        """Tokens for a slot, which is also enough for the warm-up."""

        def needed(measure: Measure) -> int:
            if measure.kind == "clients":
                return CLIENT_PROMPT + CLIENT_REPLY
            if measure.kind == "turn":
                return measure.sizes[0] + self._args.repeats * measure.sizes[1]
            return 1024 + sum(measure.sizes) if measure.kind in ("chat", "stall") else sum(measure.sizes)

        return (max(map(needed, self._case.measures)) + 256) // 1024 * 1024 + 1024

    def _draft_with_tokenizer(self) -> Path | None:
        """llama.cpp loads a drafter only if it holds its target's tokenizer."""
        if self._case.model or not self._draft:
            return self._draft
        model = reader.read_model(self._draft, "drafter")
        if gguf.Keys.Tokenizer.LIST in model.keys:
            return self._draft
        reader.add_tokenizer(model, self._target)
        writer.write_gguf(model, copy := self._args.folder / "drafter-with-tokenizer.gguf", None)
        return copy
