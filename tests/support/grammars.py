"""Following a grammar byte by byte, with no model."""

from pydflash import _native

END = 256


def accepts(gbnf, text):
    matcher = _native.ByteMatcher(gbnf)
    for byte in text.encode() if isinstance(text, str) else text:
        if not matcher.allows(byte):
            return False
        matcher.accept(byte)
    return matcher.allows(END)


def random_text(gbnf, random, most=400):
    """A text of the grammar, or None if it is not over after `most` bytes. A dead end raises."""
    matcher, text = _native.ByteMatcher(gbnf), bytearray()
    while len(text) < most:
        allowed = [token for token, is_allowed in enumerate(matcher.allowed_tokens()) if is_allowed]
        closers = [token for token in allowed if token == END or token in b'"]},']
        token = random.choice(closers if closers and random.random() < 0.25 else allowed)
        if token == END:
            return text.decode()
        matcher.accept(token)
        text.append(token)
    return None
