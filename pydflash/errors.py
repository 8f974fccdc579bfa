"""The errors and warnings that pydflash adds to Python's own."""


class ModelError(ValueError):
    """A model file is broken, unsupported, or does not fit its partner."""


class DraftWarning(UserWarning):
    """The text is right, but drafting is not speeding it up as it should."""
