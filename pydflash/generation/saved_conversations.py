"""Conversations in files: their tokens, and the caches of the target and the drafter."""

import os
from dataclasses import dataclass
from pathlib import Path

from pydflash import _native
from pydflash.errors import BadValueError
from pydflash.formats.files import written_whole
from pydflash.formats.resolve import StrPath
from pydflash.generation.results import Request


@dataclass(frozen=True)
class ConversationFile:
    """What was saved or restored."""

    tokens: int
    bytes: int
    read_tokens: int
    """The tokens that had to be read, because neither a cache nor the file had them in a form to use."""

    @classmethod
    def of(cls, request: Request, path: StrPath) -> "ConversationFile":
        stats = request.result().stats
        # A cache never holds a text's last token.
        return cls(stats.prompt_tokens, os.path.getsize(path), stats.prompt_tokens - 1 - stats.cached_tokens)


def write_conversation(request: Request, path: StrPath) -> ConversationFile:
    """Writes what a finished request with `save_conversation` has brought, for the file's owner alone."""
    request.result()
    conversation = request._newest.conversation if request._newest else None
    assert conversation
    with written_whole(Path(path), private=True) as partial:
        conversation.write(partial)
    return ConversationFile.of(request, path)


def restoring_request(path: StrPath) -> _native.Request:
    """Reads and checks a file, and gives the request that brings its conversation into the prompt cache."""
    try:
        return _native.Conversation.read(path).request()
    except BadValueError as error:
        raise BadValueError(f"{Path(path).name}: {error}") from None
