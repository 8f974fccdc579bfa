"""llama.cpp's LLAMA_ARG_* variables, each of which stands for a flag."""

import argparse
import os
from collections.abc import Iterator, Mapping

_PREFIX = "LLAMA_ARG_"

# Any other is named after its flag.
_FLAGS = {
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "N_PARALLEL": "--parallel",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "STATIC_PATH": "--path",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
    "DIO": "--direct-io",
}
_ON, _OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")


def from_environment(flags: Mapping[str, argparse.Action]) -> Iterator[tuple[str, str]]:
    """Each variable that stands for one of `flags`, with its word: `flag` or `flag=value`."""
    for variable, value in sorted(os.environ.items(), key=lambda item: "_NO_" in item[0]):
        if not variable.startswith(_PREFIX) or not value:  # A compose file passes an unset one as empty.
            continue
        name = variable.removeprefix(_PREFIX)
        positive = name if name == "NO_HOST" else name.removeprefix("NO_")  # It is no opposite of --host.
        flag = _FLAGS.get(positive) or "--" + positive.lower().replace("_", "-")
        negative = "--no-" + flag[2:]
        if name != positive:  # As in llama.cpp, it counts whatever value it has.
            word = negative
        elif flag in flags and flags[flag].nargs != 0:
            word = f"{flag}={value}"
        elif value in _ON + _OFF or flag not in flags:
            word = flag if value in _ON else negative
        else:
            raise ValueError(f"{variable} must be on or off, not {value!r}")
        if word.partition("=")[0] in flags:
            yield variable, word
