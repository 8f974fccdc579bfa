"""What all commands share: the parser, the flags that load a model, and messages to the user."""
