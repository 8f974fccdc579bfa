"""A server's settings, from its flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydflash.generation import Options


@dataclass(frozen=True)
class Settings:
    model: str
    """The name that replies carry."""
    defaults: Options = field(default_factory=Options)
    """The options of a request that does not set them."""
    aliases: Sequence[str] = ()
    """Its other names."""
    hosts: Sequence[str] = ()
    api_keys: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    max_body: int = 8 << 20
    max_queue: int = 128
    shutdown_timeout: int = 0
    timeout: int = 60
    sse_ping_interval: int = 30
    prefill_assistant: bool = True
    reasoning_format: str = "auto"
    reasoning_budget: int = -1
    reasoning_budget_message: str = ""
    slots: bool = True
    slot_save_path: str | None = None
    api_prefix: str = ""
    lora: Sequence[tuple[str, float]] = ()
    path: str | None = None
    """A folder whose files are served."""
