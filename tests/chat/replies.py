"""Following and reading a reply with no model."""

from collections import defaultdict

import pydflash
from pydflash import _native
from tests.support.grammars import END


def load(target, **options):
    return pydflash.Generator(target, False, **{"device": "cpu", "n_ctx": 64, "n_threads": 1} | options)


def markup_of(prompt, **options):
    return prompt.options(options)["markup"]


def longest_reply(markup, reply):
    """The longest start of `reply` after which the grammar lets the model stop."""
    matcher, start, longest = _native.ByteMatcher(markup.grammar), len(markup.lead_in.encode()), None
    data = (markup.lead_in + reply).encode()
    for length, byte in enumerate(data, 1):
        if not matcher.allows(byte):
            break
        matcher.accept(byte)
        longest = data[start:length] if length >= start and matcher.allows(END) else longest
    return None if longest is None else longest.decode()


def read(prompt, pieces):
    """Each kind of the reader's parts, joined."""
    reader, message = prompt.reader(), defaultdict(str)
    for number, piece in enumerate(pieces, 1):
        for part in reader.feed(piece, last=number == len(pieces)):
            key = getattr(part, "field", type(part).__name__)
            message[key] += part[-1]
    return dict(message)
