"""llama.cpp's flags that have no counterpart here, so that a pasted command line runs or says why not."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

from pydflash.terminal.console import warn

# Each asks for what happens anyway.
_IMPLIED = (
    "--jinja --no-display-prompt --no-context-shift --no-warmup --no-mmproj --simple-io --mmap --swa-full"
)

# These tune speed or logging, and leave the text alone.
_IGNORED_SWITCHES = "--mlock --no-mmap --warmup --perf --no-perf --log-disable -v --verbose"
_IGNORED_WITH_VALUE = """
    -tb --threads-batch --prio --poll --numa -fit --fit -fitt --fit-target -cram --cache-ram
    -dt --defrag-thold -lv --verbosity -td --threads-draft --spec-draft-threads -cd --ctx-size-draft
    -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft --spec-draft-device
    -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v
    --draft-min --draft-n-min --spec-draft-n-min --draft-p-split --spec-draft-p-split
    --spec-ngram-mod-n-match --spec-ngram-mod-n-min --spec-ngram-size-n --spec-ngram-min-hits
    --spec-ngram-simple-size-n --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n
    --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-min-hits
    -lcs --lookup-cache-static -lcd --lookup-cache-dynamic
"""

# These change the text, unless they are given the value that turns them off.
_UNSUPPORTED_UNLESS = {
    "--typical --typical-p": 1,
    "--top-nsigma --top-n-sigma --adaptive-target --reasoning-budget": -1,
    "--xtc-probability --dry-multiplier --dynatemp-range --mirostat": 0,
}
_UNSUPPORTED = """
    --samplers --sampler-seq --sampling-seq --xtc-threshold --dry-base --dry-allowed-length
    --dry-penalty-last-n --dry-sequence-breaker --adaptive-decay --dynatemp-exp --mirostat-lr --mirostat-ent
    --rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor
    --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast -gan --grp-attn-n -gaw --grp-attn-w
    --lora --lora-scaled --control-vector --control-vector-scaled --control-vector-layer-range --override-kv
    --chat-template --chat-template-file --no-jinja --in-prefix --in-suffix --in-prefix-bos -sp --special
    --context-shift --keep -mm --mmproj --image --audio --video
"""
_REPLACED = {
    "-mg --main-gpu": "name the GPU with -dev",
    "-i --interactive -if --interactive-first": "-cnv chats",
    "-hff --hf-file": "name the file by its quantisation, as in -hf user/model:Q4_K_M",
    "-hft --hf-token": "set HF_TOKEN",
    "--offline": "a model that is in the cache is used offline; HF_HUB_OFFLINE=1 forbids downloads",
}


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    def add(flags: str, action: type[argparse.Action], nargs: int | str | None, const: object = None) -> None:
        for flag in flags.split():
            hidden = argparse.SUPPRESS
            parser.add_argument(flag, action=action, nargs=nargs, const=const, default=hidden, help=hidden)

    add(_IMPLIED, _Foreign, 0)
    add(_IGNORED_SWITCHES, _Ignored, 0)
    add(_IGNORED_WITH_VALUE, _Ignored, None)
    add(_UNSUPPORTED, _Unsupported, "?")
    for flags, off in _UNSUPPORTED_UNLESS.items():
        add(flags, _Unsupported, None, off)
    for flags, remedy in _REPLACED.items():
        add(flags, _Replaced, "?", remedy)


class _Foreign(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        if problem := self.problem(self.option_strings[0], str(values)):
            parser.error(problem)

    def problem(self, flag: str, value: str) -> str | None:
        return None


class _Ignored(_Foreign):
    def problem(self, flag: str, value: str) -> None:
        warn(f"{flag} has no effect in pydflash")


class _Unsupported(_Foreign):
    def problem(self, flag: str, value: str) -> str | None:
        with contextlib.suppress(ValueError):
            if float(value) == self.const:
                return None
        return f"{flag} would change the text, and pydflash does not have it"


class _Replaced(_Foreign):
    def problem(self, flag: str, value: str) -> str:
        return f"pydflash does not have {flag}; {self.const}"
