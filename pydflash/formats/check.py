"""What is asked of every GGUF model before anything loads it: the right role, and sane sizes."""

from pathlib import Path
from typing import Literal

from pydflash.errors import ModelError
from pydflash.formats.config import Config
from pydflash.formats.files import naming
from pydflash.formats.header import Header, read_header

Role = Literal["target", "drafter", "tokenizer", "any"]

FORMAT_VERSION = 1
ARCTIC = "arctic-speculator"
LUCEBOX = ("qwen35-dflash-draft", "dflash-draft", "gemma4-dflash-draft")
DRAFTERS = ("dflash", ARCTIC, *LUCEBOX)

LIMITS = {
    "block_count": 512,
    "context_length": 1 << 30,
    "embedding_length": 1 << 17,
    "feed_forward_length": 1 << 20,
    "attention.head_count": 1 << 10,
    "attention.head_count_kv": 1 << 10,
    "attention.key_length": 1 << 12,
    "attention.value_length": 1 << 12,
    "expert_count": 1 << 14,
    "vocab_size": 1 << 22,
}


def checked_header(path: Path, role: Role, *, vocabulary: bool = False) -> Header:
    with naming(path):
        header = read_header(path)
        check_role(role, header.architecture in DRAFTERS, f"the architecture {header.architecture!r}")
        version = Config(header.keys).integer("pydflash.format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise ModelError(
                f"pydflash.format_version is {version}, and this pydflash reads {FORMAT_VERSION}: upgrade it"
            )
        for name, limit in LIMITS.items():
            value = header.keys.get(key := f"{header.architecture}.{name}")
            size = max(value, default=0) if isinstance(value, list) else value  # Some come one a layer.
            Config({key: size}).integer(key, 0, low=0, high=limit)
        if not header.tensors and role != "tokenizer":
            raise ModelError("the file has no tensors")
        # Strings are costly, so a file earns their reading by passing first.
        return read_header(path, vocabulary=True) if vocabulary else header


def check_role(role: Role, is_drafter: bool, found: str) -> None:
    if is_drafter and role in ("target", "tokenizer"):
        raise ModelError("this is a drafter, not a target; name it with -md or draft=")
    if not is_drafter and role == "drafter":
        raise ModelError(
            f"{found} is not a DFlash, DFlash2, DSpark or Arctic drafter; name a target with -m or target="
        )
