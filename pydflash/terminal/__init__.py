"""The parser, the flags that load a model, and messages to the user, for all commands."""
