"""llama-server's /tokenize and /detokenize."""

from pydantic import Field

from pydflash.generation import Generator
from pydflash.server.fields import Fields
from pydflash.server.reply import Json


class TokenizeBody(Fields):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    tokens: list[int] = Field(default_factory=list)


def tokenize(generator: Generator, body: TokenizeBody) -> Json:
    tokens = generator.tokenize(body.content, body.add_special, body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    entries = {token: {"id": token, "piece": _piece(generator.token_bytes(token))} for token in set(tokens)}
    return {"tokens": [entries[token] for token in tokens]}


def detokenize(generator: Generator, body: DetokenizeBody) -> Json:
    return {"content": generator.detokenize(body.tokens)}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
