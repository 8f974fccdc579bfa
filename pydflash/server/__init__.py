"""`pydflash serve`: OpenAI's routes and llama-server's, over one generator."""

from pydflash.server.command import main

__all__ = ["main"]
