"""The `pydflash` command."""
