"""llama-server's POST /slots/{id}: a slot's conversation is saved to a file, restored from one, or erased."""

import asyncio
import errno
import os
import time
import unicodedata
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pydflash import _native
from pydflash.generation import Generator, Request
from pydflash.generation.images.prompt import PromptTokens, images_of
from pydflash.generation.saved_conversations import ConversationFile, restoring_request, write_conversation
from pydflash.server.errors import ApiError, refuse
from pydflash.server.fields import Fields
from pydflash.server.reply import Json
from pydflash.server.slot_texts import SlotText
from pydflash.server.worker import Job, Ticket, Worker

T = TypeVar("T")

_LONGEST_NAME = 200  # in bytes. A file that is being written has a longer one


class _FileBody(Fields):
    filename: str


class SlotFiles:
    def __init__(self, generator: Generator, worker: Worker, folder: str | None) -> None:
        self._generator, self._worker = generator, worker
        self._folder = None if folder is None else Path(folder).resolve()
        # A conversation in transit takes as much host memory as its file, so they take turns.
        self._turn = asyncio.Lock()
        self._disk = ThreadPoolExecutor(1, "pydflash-files")

    async def answer(self, ticket: Ticket, slot_id: str, action: str | None, body: bytes) -> Json:
        if self._folder is None:
            raise ApiError(501, "this server was started without --slot-save-path")
        slots = self._generator.info.n_parallel
        if slot_id not in map(str, range(slots)):
            raise refuse("id_slot", f"expected a number from 0 to {slots - 1}, not {slot_id!r:.40}")
        if action not in ("save", "restore", "erase"):
            raise refuse("action", f"expected save, restore or erase, not {action!r:.40}")
        slot, start = int(slot_id), time.monotonic()
        ticket.reserve(1)
        if action == "erase":
            await ticket.hold_slot(slot)
            labels = self._worker.slot_texts.clear(ticket.client, slot)
            return {"id_slot": slot, "n_erased": await self._worker.erase(labels)}

        name = _FileBody.parse(body).filename
        path = self._path(self._folder, ticket.client, name)
        await ticket.hold_slot(slot)
        async with self._turn:
            file = await (self._save if action == "save" else self._restore)(ticket, slot, path)
        tokens, size = ("n_saved", "n_written") if action == "save" else ("n_restored", "n_read")
        timings = {f"{action}_ms": 1e3 * (time.monotonic() - start), "prompt_n": file.read_tokens}
        return {"id_slot": slot, "filename": name, tokens: file.tokens, size: file.bytes, "timings": timings}

    @staticmethod
    def _path(folder: Path, client: str | None, name: str) -> Path:
        """Each API key has its own folder, since a restored conversation confirms guesses at its text."""
        plain = not name.startswith(".") and not any(
            c in "/\\" or unicodedata.category(c)[0] == "C" for c in name
        )
        if not plain or not 0 < len(name.encode()) <= _LONGEST_NAME:
            raise refuse(
                "filename",
                f"expected a name of 1 to {_LONGEST_NAME} bytes that has no slash or control character, "
                "and does not begin with a dot",
            )
        path = folder / (f".key-{client}" if client else "") / name
        if path.is_symlink() or path.is_dir():
            raise refuse("filename", "it names a link or a folder")
        return path

    async def _save(self, ticket: Ticket, slot: int, path: Path) -> ConversationFile:
        if (text := self._worker.slot_texts.get(ticket.client, slot)) is None:
            raise refuse("id_slot", f"slot {slot} has no conversation to save")
        if text.restored_with_images:
            raise refuse("id_slot", "its images came from a file; send the conversation's next turn first")
        if len(text.tokens) > self._generator.info.n_ctx:
            raise refuse(
                "id_slot", "its conversation has outgrown the context, so no prompt could go on from it"
            )
        request = await self._run(ticket, self._saving_request(text), text.label)

        def write() -> ConversationFile:
            path.parent.mkdir(0o700, exist_ok=True)
            return write_conversation(request, path)

        return await self._on_disk(write, f"write {path.name}")

    async def _restore(self, ticket: Ticket, slot: int, path: Path) -> ConversationFile:
        if not path.exists():
            raise ApiError(404, f"there is no saved conversation {path.name}", param="filename")
        native = await self._on_disk(lambda: restoring_request(path), f"read {path.name}")
        if len(native.prompt) >= (n_ctx := self._generator.info.n_ctx):
            raise refuse(
                "filename",
                f"{path.name} has {len(native.prompt)} tokens, too many for the context of {n_ctx}",
            )
        if not native.cache_salt.startswith(ticket.salt_prefix):  # It was saved without this key.
            native.cache_salt = ticket.salt_prefix + native.cache_salt
        texts = self._worker.slot_texts
        label = texts.new_label()
        file = ConversationFile.of(await self._run(ticket, native, label), path)
        texts.put(ticket.client, slot, SlotText.restored(native.prompt, native.cache_salt, label))
        return file

    def _saving_request(self, text: SlotText) -> _native.Request:
        """A reply may have filled the context, which a prompt must not."""
        tokens = text.tokens[: self._generator.info.n_ctx - 1]
        prompt = PromptTokens(tokens, images) if (images := images_of(text.tokens)) else tokens
        native = self._generator._native_request(prompt, {"max_tokens": 0, "cache_salt": text.salt})
        native.save_conversation = True
        return native

    async def _run(self, ticket: Ticket, native: _native.Request, label: int) -> Request:
        await ticket.start([Job(native.prompt, {"max_tokens": 0}, native, label)], "whole")
        async for _ in ticket.updates():
            pass
        assert ticket.native_request
        return ticket.native_request

    async def _on_disk(self, work: Callable[[], T], action: str) -> T:
        """A client is not told the server's paths."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._disk, work)
        except OSError as error:
            ApiError.fault(error)  # for the log
            raise ApiError(
                500, f"the server cannot {action}: {os.strerror(error.errno or errno.EIO)}"
            ) from None
        except Exception as error:
            raise ApiError.of(error) from None
