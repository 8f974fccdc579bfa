"""The target as a teacher: its features from our engine's prompt pass, and its token tables."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pydflash import _native
from pydflash.arrays import Call, Quantized
from pydflash.errors import ModelError
from pydflash.formats.cache import cache_dir
from pydflash.formats.header import Entry, read_header
from pydflash.formats.model import row_runs
from pydflash.generation import Generator
from pydflash.train.batches import Batch
from pydflash.train.model import VOCAB_GROUP

_SLOTS = 6
_GPU_PASS_ROWS = 2048
_USUAL_CHAT = 512  # tokens


@dataclass(frozen=True)
class Target:
    """A GGUF file, and where it runs."""

    path: Path
    device: str
    n_threads: int | None

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def dtype(self) -> torch.dtype:
        """Of the drafter's matmuls. float16 will not do, since activations pass its range."""
        has_bfloat16 = self.on_gpu and torch.cuda.get_device_capability(self.device)[0] >= 8
        return torch.bfloat16 if has_bfloat16 else torch.float32

    def options(self, n_ctx: int, slots: int) -> _native.TargetOptions:
        options = _native.TargetOptions()
        options.device, options.n_threads = self.device, self.n_threads or 0
        options.n_ctx, options.n_ctx_per_slot, options.n_parallel = n_ctx * slots, n_ctx, slots
        options.max_tree_budget = options.ctx_checkpoints = 0
        options.set_check_folder(cache_dir() / "checked")
        return options

    def generator_bytes(self, n_ctx: int, slots: int) -> int:
        options = self.options(n_ctx, slots)
        options.n_ctx = _pool_tokens(n_ctx, slots)
        return _native.FeatureReader(self.path, options, [], dry_run=True).device_bytes

    def generator(self, n_ctx: int, slots: int) -> Generator:
        """For plain decoding in large batches, without the sampling that the file recommends."""
        generator = Generator(
            self.path,
            False,
            device=self.device,
            n_ctx=_pool_tokens(n_ctx, slots),
            n_ctx_per_slot=n_ctx,
            n_parallel=slots,
            max_tree_budget=0,
            n_threads=self.n_threads,
            n_gpu_layers=-1,
            ctx_checkpoints=0,
        )
        generator.defaults = {}
        return generator

    def reader(self, layers: list[int], n_ctx: int, *, dry_run: bool = False) -> _native.FeatureReader:
        # A pass has no more rows than a slot's context.
        n_ctx = max(n_ctx, _GPU_PASS_ROWS) if self.on_gpu else n_ctx
        return _native.FeatureReader(self.path, self.options(n_ctx, _SLOTS), layers, dry_run)

    def mask_token(self) -> int:
        """The file's own, or else its last token that has an embedding of a usual size."""
        header = read_header(self.path)
        table = header.tensors["token_embd.weight"]
        if 0 <= (stated := header.keys.get("tokenizer.ggml.mask_token_id", -1)) < table.shape[0]:
            return int(stated)
        tail = slice(max(0, table.shape[0] - 4096), table.shape[0])
        norms = _read_rows(table, tail).norm(dim=1)
        return int(tail.start + (norms >= norms.max() / 10).nonzero()[-1])


class Teacher:
    """Holds the target in memory. It reads in a thread and a stream of its own, beside the drafter's step."""

    def __init__(self, target: Target, feature_layers: list[int], final_layer: int, n_ctx: int) -> None:
        self.device = target.device
        self._reader = target.reader([*feature_layers, final_layer], n_ctx)
        self._stream = torch.cuda.Stream(target.device) if target.on_gpu else None
        self._thread = ThreadPoolExecutor(1)
        self._ahead: dict[Batch, Future[Tensor]] = {}
        self._hidden = self._reader.hidden_size
        self._width = (len(feature_layers) + 1) * self._hidden

        header, vocab = read_header(target.path), self._reader.vocab_size
        self.head = _read_table(
            header.tensors.get("output.weight", header.tensors["token_embd.weight"]), target
        )
        """[V, H], with rows of zeros up to a multiple of `VOCAB_GROUP`."""
        tied = "output.weight" not in header.tensors
        self.embedding = (self.head if tied else _read_table(header.tensors["token_embd.weight"], target))[
            :vocab
        ]
        if scale := header.tensors.get("output.scale"):
            self.head = self.head * float(_read_rows(scale, slice(0, 1)))

        self.soft_cap = float(header.keys.get(f"{header.architecture}.final_logit_softcapping", 0))
        self.output_multiplier = self._measure_multiplier()
        if not 0 < self.output_multiplier < np.inf:
            raise ModelError(
                f"{target.path}: its logits do not follow from its final hidden state and its head"
            )

    def read_ahead(self, batch: Batch) -> None:
        if batch not in self._ahead:
            texts = [chat.tokens.tolist() for chat in batch.chats]
            self._ahead[batch] = self._thread.submit(self._read, texts, len(batch.tokens))

    def read(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each token's features [T, F], and its state [T, H] after the final norm. Padding gets zeros."""
        self.read_ahead(batch)
        rows = self._ahead.pop(batch).result()
        if rows.is_cuda:  # Its memory must not be used again before the caller's kernels have ended.
            rows.record_stream(torch.cuda.current_stream(self.device))
        return rows[:, : -self._hidden], rows[:, -self._hidden :]

    def _read(self, texts: list[list[int]], size: int) -> Tensor:
        with torch.cuda.stream(self._stream):
            rows = torch.zeros(size, self._width, device="cpu" if self._reader.on_host else self.device)
            call = Call(rows)
            out = call.output(rows[: sum(map(len, texts))], "features")
            call.framework.finish()  # The engine writes on a stream of its own.
            self._reader.read(texts, out)
            return rows.to(self.device)

    def _measure_multiplier(self) -> float:
        """Each architecture scales its logits in its own way, so this compares them with the head's."""
        token = self._reader.vocab_size // 2
        logits = torch.tensor(self._reader.logits_after(token))
        if self.soft_cap:
            logits = self.soft_cap * torch.atanh(logits / self.soft_cap)
        final = self._read([[token]], 1)[0, -self._hidden :]
        products = (self.head @ final.to(self.head.dtype)).float().cpu()
        return float((logits / products[: len(logits)]).nanmedian())


def _pool_tokens(n_ctx: int, slots: int) -> int:
    """Chats begin and end at different times, so on average they have less than half of their room."""
    return max(n_ctx, slots * max(n_ctx // 2, min(n_ctx, _USUAL_CHAT)))


def _read_table(entry: Entry, target: Target) -> Tensor:
    rows, columns = entry.shape
    table = torch.zeros(rows + -rows % VOCAB_GROUP, columns, dtype=target.dtype, device=target.device)
    for run in row_runs(entry.shape):
        table[run] = _read_rows(entry, run)
    return table


def _read_rows(entry: Entry, rows: slice) -> Tensor:
    row_bytes = entry.nbytes // entry.shape[0]
    start, count = entry.start + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes
    data = np.fromfile(entry.file, np.uint8, count, offset=start).reshape(-1, row_bytes)
    return torch.from_numpy(Quantized(data, entry.type.lower()).dequantize())
