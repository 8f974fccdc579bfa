"""llama.cpp's flags for where a target's weights and caches go, and for what changes the model itself."""

import argparse
import contextlib
import os
from collections.abc import Callable
from typing import Any

from pydflash.formats import hub
from pydflash.terminal import values
from pydflash.terminal.parser import flag_adder

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE = r"\.ffn_(up|down|gate)\."
_MOST_LAYERS = 512


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    """With the other model flags, `load_keywords` reads them."""
    _add_memory_flags(parser)
    _add_model_changes(parser)
    _add_projector_flags(parser)

    flag = flag_adder(parser.add_argument_group("prompt cache"))
    checkpoints = "-ctxcp --ctx-checkpoints --swa-checkpoints"
    flag(checkpoints, "ctx_checkpoints", values.integer, "N", "for a hybrid or sliding target (default: 32)")
    step = "-cms --checkpoint-min-step"
    flag(step, "checkpoint_min_step", values.integer, "N", "tokens between them in a prompt (default: 8192)")
    ram = "for chats that lose their slot (default: 8192 for serve; -1 is any)"
    flag("-cram --cache-ram", "cache_ram", values.integer, "MIB", ram)


def add_hub_flags(parser: argparse.ArgumentParser) -> None:
    """`hub_keywords` reads them."""
    group = parser.add_argument_group("the hub")
    flag = flag_adder(group)
    flag("-hff --hf-file", "hf_file", str, "FILE", "the GGUF file of -hf, by its path in the repository")
    flag("-hft --hf-token", "hf_token", str, "TOKEN", "(default: $HF_TOKEN)")
    group.add_argument("--offline", action="store_true", help="download nothing")


def _add_memory_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("memory")
    flag, add = flag_adder(group), group.add_argument
    flag("-fit --fit", "fit", values.switch, "on|off", "fit -c and -ngl, if unset, to memory (default: on)")
    flag(
        "-fitt --fit-target",
        "fit_target",
        values.integers,
        "MIB,...",
        "leave free on each GPU (default: 1024)",
    )
    flag("-fitc --fit-ctx", "fit_ctx", values.integer, "N", "the least context that it sets (default: 4096)")
    flag("-mg --main-gpu", "main_gpu", values.integer, "N", "the GPU of -sm none (default: 0)")

    def overrides(names: str, type: Callable[[str], Any], value: str, help: str) -> None:
        add(*names.split(), dest="override_tensor", action="extend", type=type, metavar=value, help=help)

    overrides("-ot --override-tensor", _overrides, "REGEX=DEV,...", "where the matching tensors go")
    overrides(
        "-ncmoe --n-cpu-moe", _first_layers(_EXPERTS), "N", "keep the first N layers' experts on the CPU"
    )
    overrides("-ncffn --n-cpu-ffn", _first_layers(_DENSE), "N", "the same for dense feed-forward weights")
    add(
        "-cmoe",
        "--cpu-moe",
        dest="override_tensor",
        action="append_const",
        const=(_EXPERTS, "cpu"),
        help="keep all experts on the CPU",
    )

    cache = "the GPU's cache of experts that are on the CPU (default: the free memory; 0 is none)"
    flag("--moe-cache-mib", "moe_cache_mib", values.integer, "MIB", cache)
    flag("-lm --load-mode", "load_mode", str, "MODE", "auto, none, mmap, mlock, mmap+mlock or dio")
    for names, dest, value, help in (
        ("-kvo --kv-offload", "kv_offload", True, "keep the cache on the GPU (default)"),
        ("-nkvo --no-kv-offload", "kv_offload", False, "keep it on the host"),
        ("--mmap", "mmap", True, "map the file (default)"),
        ("--no-mmap", "mmap", False, "read it"),
        ("--mlock", "mlock", True, "lock the weights in memory"),
        ("-dio --direct-io", "direct_io", True, "read past the page cache"),
        ("-ndio --no-direct-io", "direct_io", False, "do not (default)"),
    ):
        add(*names.split(), dest=dest, action="store_const", const=value, help=help)


def _add_model_changes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("adapters and rope (default: the model's own)")
    flag, add = flag_adder(group), group.add_argument
    add("--lora", action="extend", type=_adapters, metavar="FILE,...", help="GGUF or PEFT LoRA adapters")
    add("--lora-scaled", dest="lora", action="extend", type=_scaled_adapters, metavar="FILE:X", help="scaled")
    flag("--rope-scaling", "rope_scaling", str, "none|linear|yarn", "how to stretch the context")
    flag("--rope-scale", "rope_freq_scale", _inverse, "X", "by how much")
    flag("--rope-freq-scale", "rope_freq_scale", float, "X", "or its inverse")
    flag("--rope-freq-base", "rope_freq_base", float, "X", "rope's base")
    flag("--yarn-orig-ctx", "yarn_orig_ctx", values.integer, "N", "the context that the model was trained on")
    flag("--yarn-ext-factor", "yarn_ext_factor", float, "X", "0 slows all frequencies alike")
    flag("--yarn-attn-factor", "yarn_attn_factor", float, "X", "scales attention")
    flag("--yarn-beta-fast", "yarn_beta_fast", float, "X", "where YaRN's ramp begins")
    flag("--yarn-beta-slow", "yarn_beta_slow", float, "X", "where it ends")


def _add_projector_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("images")
    flag = flag_adder(group)
    flag("-mm --mmproj", "mmproj", str, "MODEL", "the projector (default: the one beside a hub model)")
    for names, dest, value, help in (
        ("--mmproj-auto", "mmproj_auto", True, "look for that one (default)"),
        ("--no-mmproj --no-mmproj-auto", "mmproj_auto", False, "load no projector"),
        ("--mmproj-offload", "mmproj_offload", True, "run it on the target's GPU (default)"),
        ("--no-mmproj-offload", "mmproj_offload", False, "run it on the CPU"),
    ):
        group.add_argument(*names.split(), dest=dest, action="store_const", const=value, help=help)
    flag(
        "--image-min-tokens", "image_min_tokens", values.integer, "N", "of an image, if its size decides them"
    )
    flag("--image-max-tokens", "image_max_tokens", values.integer, "N", "(default for both: the projector's)")


def load_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """`Generator`'s keywords that follow from several flags."""
    keywords: dict[str, Any] = {}
    if args.fit is False and args.n_gpu_layers is None:
        keywords["n_gpu_layers"] = -1
    if args.fit is False and args.n_ctx in (None, "auto"):
        keywords["n_ctx"] = 0
    if args.mmproj_auto is False:
        keywords["mmproj"] = False
    if args.load_mode is None and args.direct_io:
        keywords["load_mode"] = "dio"
    elif args.load_mode is None and args.mlock:
        keywords["load_mode"] = "mlock" if args.mmap is False else "mmap+mlock"
    elif args.load_mode is None and args.mmap is False:
        keywords["load_mode"] = "none"
    return keywords | hub_keywords(args)


def hub_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The target, if -hff names it. The token and --offline go to the hub client's variables."""
    keywords: dict[str, Any] = {}
    if args.hf_file:
        repo = (args.target or "").partition(":")[0]
        keywords["target"] = f"{repo}:{args.hf_file}"
        if not args.hf_file.endswith(".gguf") or not hub.is_name(keywords["target"]):
            raise ValueError("-hff names a GGUF file in the repository of -hf")
    if args.hf_token:
        os.environ["HF_TOKEN"] = args.hf_token
    if args.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    return keywords


def _overrides(value: str) -> list[tuple[str, str]]:
    parts = [part.rpartition("=") for part in values.text(value).split(",")]
    if not all(pattern for pattern, _, _ in parts):
        raise argparse.ArgumentTypeError(f"expected a pattern and a device, as in exps=CPU, not {value!r}")
    return [(pattern, device) for pattern, _, device in parts]


def _first_layers(pattern: str) -> Callable[[str], list[tuple[str, str]]]:
    def overrides(value: str) -> list[tuple[str, str]]:
        if (layers := values.integer(value)) < 0:
            raise argparse.ArgumentTypeError(f"expected a number of layers, not {value}")
        return [(rf"blk\.{layer}{pattern}", "cpu") for layer in range(min(layers, _MOST_LAYERS))]

    return overrides


def _adapters(value: str) -> list[tuple[str, float]]:
    return [(path, 1.0) for path in value.split(",")]


def _scaled_adapters(value: str) -> list[tuple[str, float]]:
    try:
        return [(path, float(scale)) for path, scale in (part.rsplit(":", 1) for part in value.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected FILE:SCALE, not {value!r}") from None


def _inverse(value: str) -> float:
    with contextlib.suppress(ValueError, ZeroDivisionError):
        return 1 / float(value)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {value!r}")
