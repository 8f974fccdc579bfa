"""llama.cpp's flags, for every command that generates.

A flag's `dest` is its keyword in the API, and one that is not given is None, so the defaults are the API's.
Use them with `pydflash.terminal.parser.Parser`, which takes no abbreviations.
"""

import argparse
import inspect
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial
from typing import Any, Literal, cast, get_args, get_origin

from pydflash import _native
from pydflash.core.hardware import devices
from pydflash.generation import Generator, GeneratorInfo, Options
from pydflash.generation.load_options import LoadOptions
from pydflash.generation.options import declared_options
from pydflash.terminal import values
from pydflash.terminal.console import counted, log, size, warn
from pydflash.terminal.foreign import add_foreign_flags
from pydflash.terminal.load_flags import add_hub_flags, add_load_flags, load_keywords
from pydflash.terminal.parser import Group, flag_adder

_GENERATOR = inspect.signature(Generator).parameters

# How argparse reads an option's value: by its type, unless llama.cpp has a spelling of its own for it.
_USUAL_SYNTAX: dict[type, dict[str, Any]] = {
    int: {"type": values.integer, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    str: {"type": values.text, "metavar": "TEXT"},
    bool: {"action": "store_true", "default": None},
}
_OWN_SYNTAX: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": values.integer, "metavar": "N"},
    "stop": {"type": values.text, "metavar": "TEXT", "action": "append"},
    "logit_bias": {"type": values.logit_bias, "metavar": "ID+X", "action": "append"},
    "json_schema": {"type": values.text, "metavar": "SCHEMA"},
    "samplers": {"type": values.samplers, "metavar": "NAME;..."},
    "dry_sequence_breakers": {"type": values.text, "metavar": "TEXT", "action": "append"},
    "context_shift": {"action": argparse.BooleanOptionalAction},
    "cache_prompt": {"action": argparse.BooleanOptionalAction},
    "chat_template_kwargs": {"type": values.json_object, "metavar": "JSON"},
}


class _Joined(argparse.Action):
    """Adds to a list that has commas between its items."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier, value = getattr(namespace, self.dest), self.const or values
        setattr(namespace, self.dest, value if earlier is None else f"{earlier},{value}")


class _Drafter(argparse.Action):
    """With -hfd, -md names a file in that repository."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.const, values)
        repo, file = getattr(namespace, "draft_repo", None), getattr(namespace, "draft_file", None)
        if repo and file and not file.endswith(".gguf"):
            parser.error(f"with -hfd, -md names a GGUF file in that repository, not {file!r}")
        namespace.draft = f"{repo.partition(':')[0]}:{file}" if repo and file else values


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `make_generator` reads."""
    add_pair_flags(parser)
    flag = flag_adder(parser.add_argument_group("running the target"))
    flag("-t --threads", "n_threads", values.count_or_auto, "N", "CPU threads (default: one for each core)")
    flag("-b --batch-size", "n_batch", values.integer, "N", "the most tokens in a batch (default: 2048)")
    flag("-ub --ubatch-size", "n_ubatch", values.integer, "N", "the most that run at once (default: 512)")
    flag(
        "-ngl --gpu-layers --n-gpu-layers",
        "n_gpu_layers",
        values.gpu_layers,
        "N",
        "layers on the GPU: a number, all, or auto (default) for as many as fit",
    )
    flag("-fa --flash-attn", "flash_attn", values.switch, "on|off|auto", "flash attention", bare=True)
    flag("-ctk --cache-type-k", "cache_type_k", str, "TYPE", "of the cached keys: f32, f16, q8_0, ...")
    flag("-ctv --cache-type-v", "cache_type_v", str, "TYPE", "of the cached values")
    flag("-sm --split-mode", "split_mode", str, "none|layer|row", "how to span GPUs (default: layer)")
    flag("-ts --tensor-split", "tensor_split", values.shares, "N0,N1", "each GPU's share of the target")

    spec_types = dict.fromkeys(f"draft-{kind.spec_type}" for kind in _native.drafter_kinds())
    group = parser.add_argument_group("running the drafter")
    flag = flag_adder(group)
    group.add_argument(
        "--spec-type",
        action=_Joined,
        metavar="TYPE,...",
        help=f"where drafts come from: none; the kind that the drafter must be ({', '.join(spec_types)}); "
        "ngram-mod or any other ngram-* for the lookup (default: the drafter, if any, and the lookup)",
    )
    group.add_argument(
        "--spec-default", action=_Joined, nargs=0, const="ngram-mod", dest="spec_type", help="adds ngram-mod"
    )
    group.add_argument(
        "--draft-screen",
        action="store_true",
        help="draft from a small copy of the target's head: faster, for some memory; the text is the same",
    )
    flag(
        "--draft-sample-from-anchor",
        "sample_from_anchor",
        values.switch,
        "on|off|auto",
        "whether the block's first row drafts too (default: as the file says)",
    )
    add_load_flags(parser)
    add_foreign_flags(parser)


def add_pair_flags(parser: argparse.ArgumentParser) -> None:
    """Those of the model flags that decide which files are read, and how much memory they need."""
    group = parser.add_argument_group("models")
    flag = flag_adder(group.add_mutually_exclusive_group())
    flag("-m --model", "target", str, "MODEL", "the target: a GGUF file, a Hugging Face folder or a hub name")
    flag("-hf -hfr --hf-repo", "target", values.hub_name, "REPO", "the target on the hub: user/model[:quant]")
    drafter = partial(group.add_argument, dest="draft", action=_Drafter)
    names, help = "-md --model-draft --spec-draft-model", "the drafter, likewise; or its file in -hfd"
    drafter(*names.split(), const="draft_file", metavar="MODEL", help=help)
    names, help = "-hfd -hfrd --hf-repo-draft --spec-draft-hf", "the drafter on the hub"
    drafter(*names.split(), const="draft_repo", type=values.hub_name, metavar="REPO", help=help)
    flag = flag_adder(group)
    flag("-dev --device", "device", values.devices, "DEV,...", "auto (default), none or cpu, CUDA0 or cuda:0")
    usual = parser.get_default("n_ctx") or "as many as fit"
    flag(
        "-c --ctx-size",
        "n_ctx",
        values.context,
        "N",
        f"tokens of cache, which all slots share (default: {usual}; 0: the model's own)",
    )
    flag("-np --parallel", "n_parallel", values.count_or_auto, "N", "slots: requests that advance together")
    add_hub_flags(parser)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `request_options` reads: one for each of `Options`, and a few that feed those."""
    groups: dict[str, Group] = {
        "sampling": parser.add_argument_group("sampling"),
        "constraints": parser.add_argument_group("constraints").add_mutually_exclusive_group(),
        "chat template": parser.add_argument_group("chat template"),
        "speculation": parser.add_argument_group("speculation"),
    }
    defaults = _native.Request()
    for name, hint, option in declared_options():
        if option.flags is None:
            continue
        flags = option.flags.split() or ["--" + name.replace("_", "-")]
        default = getattr(defaults, name, None)
        help = option.help.format(default=f"{default:g}" if isinstance(default, float) else default)
        syntax = _OWN_SYNTAX.get(name) or _syntax_of_type(get_args(hint)[0])
        groups[option.group].add_argument(*flags, dest=name, help=help, **syntax)

    groups["sampling"].add_argument(
        "-e",
        "--escape",
        action=argparse.BooleanOptionalAction,
        help=r"""read \n \r \t \' \" \\ \xNN in the prompt and in stop strings """
        "(default: in flags, but not in files or standard input)",
    )
    flag = flag_adder(groups["constraints"])
    flag("--grammar-file", "grammar", values.grammar_file, "FILE", "the grammar, from a file")
    flag("-jf --json-schema-file", "json_schema", values.file_text, "FILE", "the schema, from a file")
    flag = flag_adder(groups["chat template"])
    flag("-rea --reasoning", "reasoning", values.switch, "on|off|auto", "sets its enable_thinking")
    flag("--reasoning-effort", "reasoning_effort", values.text, "LEVEL", "sets its reasoning_effort")
    groups["chat template"].add_argument(
        "--reasoning-preserve", action=argparse.BooleanOptionalAction, help="sets its preserve_reasoning"
    )
    flag(
        "--reasoning-budget",
        "reasoning_budget",
        values.limit,
        "N",
        "the most tokens of reasoning (default: -1)",
    )
    flag(
        "--reasoning-budget-message",
        "reasoning_budget_message",
        values.text,
        "TEXT",
        "ends one that is cut off",
    )
    flag(
        "--chat-template",
        "chat_template",
        values.template,
        "JINJA",
        "or a name such as llama3, in place of the model's",
    )
    flag("--chat-template-file", "chat_template", values.template_file, "FILE", "the same, from a file")
    groups["chat template"].add_argument(
        "--jinja",
        action=argparse.BooleanOptionalAction,
        help="--no-jinja uses the built-in template that resembles the model's",
    )
    flag = flag_adder(groups["sampling"])
    flag(
        "--sampler-seq --sampling-seq",
        "samplers",
        values.sampler_letters,
        "LETTERS",
        "--samplers, in letters",
    )


def _syntax_of_type(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    return _USUAL_SYNTAX[kind]


def make_generator(args: argparse.Namespace, **overrides: Any) -> Generator:
    """Loads the models, and names them on standard error. `overrides` are `Generator`'s keywords."""
    keywords = given(args, {*_GENERATOR, *LoadOptions.__optional_keys__}) | load_keywords(args) | overrides
    if "device" in keywords:
        keywords["device"] = _own_device(keywords["device"])
    budget = getattr(args, "tree_budget", None) or 0
    if budget > keywords.get("max_tree_budget", _native.TargetOptions().max_tree_budget):
        keywords["max_tree_budget"] = budget
    generator = Generator(**keywords)
    for line in _summary(generator.info):
        log.info(line)
    return generator


def _own_device(name: str) -> str:
    """llama.cpp has builds for more kinds of GPU, and the device does not change the answer."""
    other = re.match(r"(Vulkan|ROCm|SYCL|MTL|Metal|MUSA|CANN|OpenCL|GPUOpenCL)", name)
    if not other or any(device.name.startswith(other[0]) for device in devices()):
        return name
    warn(f"pydflash has no {other[0]} backend, so -dev {name} is taken as auto")
    return "auto"


def request_options(args: argparse.Namespace) -> Options:
    """The options that were given. Of them, `chat_template_kwargs` needs a prompt of messages."""
    options = given(args, Options.__optional_keys__)
    unescape = str if args.escape is False else values.unescape
    if args.stop:
        options["stop"] = [unescape(stop) for stop in args.stop if stop]
    if args.max_tokens == -2:  # until the context is full
        options["max_tokens"] = -1
        options.pop("context_shift", None)
    if breakers := args.dry_sequence_breakers:
        after_none = breakers[len(breakers) - [*breakers[::-1], "none"].index("none") :]
        options["dry_sequence_breakers"] = list(map(unescape, after_none))
    if args.logit_bias:
        biases: dict[int, float] = defaultdict(float)
        for token, bias in args.logit_bias:
            biases[token] += bias
        options["logit_bias"] = dict(biases)
    variables = {
        "enable_thinking": args.reasoning,
        "reasoning_effort": None if args.reasoning_effort == "default" else args.reasoning_effort,
        "preserve_reasoning": args.reasoning_preserve,
    }
    if variables := {name: value for name, value in variables.items() if value is not None}:
        options["chat_template_kwargs"] = (args.chat_template_kwargs or {}) | variables
    return cast(Options, options)


def given(args: argparse.Namespace, keywords: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in keywords and value is not None}


def describe_kernels(kernels: str, inexact_reason: str | None) -> str:
    return f"{kernels}, not exact, since {inexact_reason}" if inexact_reason else f"{kernels}, exact"


def _summary(info: GeneratorInfo) -> Iterator[str]:
    yield f"device:  {info.device} ({info.device_description})"
    slots = f", shared by {info.n_parallel} slots" if info.n_parallel > 1 else ""
    limit = f" of at most {info.n_ctx} each" if info.n_ctx < info.n_ctx_pool else ""
    yield f"target:  {info.target.name}, context {info.n_ctx_pool}{slots}{limit}"
    if info.device != "cpu" and (info.n_gpu_layers >= 0 or info.override_tensor):
        layers = "all layers" if info.n_gpu_layers < 0 else f"at most {counted(info.n_gpu_layers, 'layer')}"
        yield f"split:   {layers} on the GPU, {counted(len(info.override_tensor), 'tensor override')}"
    if info.host_expert_bytes:
        cached = info.expert_cache_bytes >> 20
        yield f"experts: {info.host_expert_bytes >> 20} MiB in host memory, {cached} MiB cached on the GPU"
    if info.mmproj:
        yield f"images:  {info.mmproj.name}"
    yield f"kernels: {describe_kernels(info.kernels, info.inexact_reason)}"
    if info.draft is None:
        yield f"drafter: {' and '.join(info.draft_sources) or 'none'}"
        return
    facts = [f"{info.draft_kind}", f"{info.draft_path} path", f"{counted(info.draft_max, 'token')} deep"]
    if info.draft_kernels:
        facts.insert(2, f"{info.draft_kernels} layers")
    if info.draft_kind in ("dflash", "dflash2", "dspark"):
        facts.append(f"drafts {'from' if info.sample_from_anchor else 'after'} the anchor's row")
    if info.screen_bytes:
        facts.append(f"screen {size(info.screen_bytes)}")
    yield f"drafter: {info.draft.name} ({', '.join(facts)}){' and lookup' if info.lookup_max else ''}"
