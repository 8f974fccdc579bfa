"""The options of a request. Each is declared once, here: its keyword, flag and request field follow.

An option is set on the native request's field of the same name, which also holds its default.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict, cast, get_args

from pydflash import _native
from pydflash.core.arguments import assign, whole_number
from pydflash.core.text import well_formed
from pydflash.errors import BadValueError
from pydflash.generation.chat.tools import Tool
from pydflash.generation.samplers import sampler_names
from pydflash.generation.schema import Schema, schema_grammar


@dataclass(frozen=True)
class Option:
    """How an option appears in the command and in the server."""

    help: str
    """`{default}` stands for the native request's default."""
    flags: str | None = ""
    """Its spellings, if there are others than the option's name with dashes. None: it has no flag."""
    group: str = "sampling"
    """Its heading in --help."""
    field: bool = True
    """False for one that each route spells in its own way."""
    field_synonyms: tuple[str, ...] = ()


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream`, `generate_batch` and `submit`. None gives an option its default.

    The sampling options have llama.cpp's meanings and defaults.
    """

    max_tokens: Annotated[
        int | None,
        Option(
            "the most tokens (default: {default}, until an end token or a full context)",
            "-n --predict --n-predict",
            field_synonyms=("n_predict", "max_completion_tokens"),
        ),
    ]
    stop: Annotated[
        str | Sequence[str] | None, Option("end the text before this", "-r --reverse-prompt --stop")
    ]
    stop_token_ids: Annotated[
        Sequence[int] | None, Option("end the text after one of these tokens", flags=None)
    ]
    temperature: Annotated[float | None, Option("(default: {default}; 0 is greedy)", "--temp --temperature")]
    top_k: Annotated[int | None, Option("(default: {default}; 0 is off)")]
    top_p: Annotated[float | None, Option("(default: {default}; 1 is off)")]
    min_p: Annotated[float | None, Option("(default: {default}; 0 is off)")]
    repeat_penalty: Annotated[
        float | None, Option("(default: {default}, off)", field_synonyms=("repetition_penalty",))
    ]
    repeat_last_n: Annotated[
        int | None, Option("the tokens that the penalties look back over (default: {default}; -1 is all)")
    ]
    presence_penalty: Annotated[float | None, Option("(default: {default}, off)")]
    frequency_penalty: Annotated[float | None, Option("(default: {default}, off)")]
    post_sampling_probs: Annotated[
        bool | None, Option("logprobs are those of the final draw, after all samplers", flags=None)
    ]
    samplers: Annotated[
        str | Sequence[str] | None, Option("those that run, in order (default: llama.cpp's)", field=False)
    ]
    typical_p: Annotated[
        float | None, Option("(default: {default}, off)", "--typical --typical-p", field_synonyms=("typ_p",))
    ]
    top_n_sigma: Annotated[float | None, Option("(default: {default}, off)", "--top-nsigma --top-n-sigma")]
    min_keep: Annotated[int | None, Option("the fewest tokens that a sampler leaves", flags=None)]
    xtc_probability: Annotated[float | None, Option("(default: {default}, off)")]
    xtc_threshold: Annotated[float | None, Option("(default: {default})")]
    dry_multiplier: Annotated[float | None, Option("(default: {default}, off)")]
    dry_base: Annotated[float | None, Option("(default: {default})")]
    dry_allowed_length: Annotated[int | None, Option("(default: {default})")]
    dry_penalty_last_n: Annotated[int | None, Option("(default: {default}; -1 is all)")]
    dry_sequence_breakers: Annotated[
        Sequence[str] | None,
        Option("ends a repeat, in place of {default}; or none", "--dry-sequence-breaker"),
    ]
    dynatemp_range: Annotated[float | None, Option("(default: {default}, off)")]
    dynatemp_exponent: Annotated[float | None, Option("(default: {default})", "--dynatemp-exp")]
    mirostat: Annotated[int | None, Option("version 1 or 2 (default: {default}, off)")]
    mirostat_tau: Annotated[float | None, Option("(default: {default})", "--mirostat-ent")]
    mirostat_eta: Annotated[float | None, Option("(default: {default})", "--mirostat-lr")]
    adaptive_target: Annotated[float | None, Option("of the sampler adaptive_p (default: {default}, off)")]
    adaptive_decay: Annotated[float | None, Option("(default: {default})")]
    seed: Annotated[int | None, Option("fixes the sampler's noise (default: -1, a random one)", "-s --seed")]
    grammar: Annotated[str | None, Option("a GBNF grammar that the text must follow", group="constraints")]
    json_schema: Annotated[
        Schema | None,
        Option("a JSON schema that the text must follow", "-j --json-schema", "constraints"),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Option("added to a token's logit, as in 15043+1 or 15043-inf", "-l --logit-bias"),
    ]
    ignore_eos: Annotated[bool | None, Option("never draw an end token")]
    logprobs: Annotated[
        int | None, Option("log-probabilities, with N alternatives each", "--logprobs --n-probs", field=False)
    ]
    prompt_logprobs: Annotated[
        int | None, Option("the same for the prompt's tokens after the first", flags=None, field=False)
    ]
    prompt_logprobs_start: Annotated[
        int | None, Option("the place of the first token that gets them", flags=None, field=False)
    ]
    speculation: Annotated[
        Literal["auto", "chain", "tree", "off"] | None,
        Option(
            "auto (default) takes whichever is fastest, and finds out as it goes",
            "--spec-mode",
            "speculation",
        ),
    ]
    draft_max: Annotated[
        int | None,
        Option(
            "the most tokens on a draft's path (default: the drafter's whole block; see --lookup-max)",
            "--spec-draft-n-max --draft-max --draft-n --draft",
            "speculation",
            field_synonyms=("speculative.n_max",),
        ),
    ]
    lookup_max: Annotated[
        int | None,
        Option(
            "the same for the lookup (default: --draft-max if given, else the budget; 0 is off)",
            "--lookup-max --spec-ngram-mod-n-max --spec-ngram-simple-size-m --spec-ngram-map-k-size-m "
            "--spec-ngram-map-k4v-size-m --spec-ngram-size-m",
            "speculation",
        ),
    ]
    draft_p_min: Annotated[
        float | None,
        Option(
            "end a draft where the drafter's confidence is below this (default: {default})",
            "--spec-draft-p-min --draft-p-min",
            "speculation",
            field_synonyms=("speculative.p_min",),
        ),
    ]
    tree_budget: Annotated[
        int | None,
        Option(
            "the most tokens in a tree (default: 31; in auto, up to 64)", "--ddtree-budget", "speculation"
        ),
    ]
    cache_prompt: Annotated[bool | None, Option("reuse the cache of an earlier prompt (default: on)")]
    cache_salt: Annotated[
        str | None,
        Option(
            "requests share the prompt cache and the lookup's memory only if this is the same",
            flags=None,
            field=False,
        ),
    ]
    context_shift: Annotated[
        bool | None, Option("when the context is full, drop old tokens and go on (default: off)", field=False)
    ]
    n_keep: Annotated[
        int | None, Option("the first tokens, which stay (default: {default}; -1 is the prompt)", "--keep")
    ]
    n_discard: Annotated[int | None, Option("the tokens to drop; 0 is half of the others", flags=None)]
    n_indent: Annotated[int | None, Option("end the text before a line that is indented less", flags=None)]
    t_max_predict_ms: Annotated[int | None, Option("after so long, end the text with its line", flags=None)]
    markup: Annotated[
        _native.Markup | None, Option("the server's, for a chat format", flags=None, field=False)
    ]
    tools: Annotated[Sequence[Tool] | None, Option("for the chat template", flags=None, field=False)]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None, Option("its variables", group="chat template", field=False)
    ]


def declared_options() -> list[tuple[str, Any, Option]]:
    """Each option's name, type and declaration."""
    parts = {name: get_args(annotation) for name, annotation in Options.__annotations__.items()}
    return [(name, hint, option) for name, (hint, option) in parts.items()]


def with_defaults(options: Options, defaults: Options) -> Options:
    unset = {name: value for name, value in defaults.items() if options.get(name) is None}
    return options | cast(Options, unset)


def native_request(options: Options) -> _native.Request:
    """All of a request but its prompt."""
    values: dict[str, Any] = dict(options) | {"tools": None, "chat_template_kwargs": None}

    seed = values.get("seed")
    seed = -1 if seed is None else whole_number(seed, "seed", low=-(2**63), high=2**64 - 1)
    values["seed"] = secrets.randbits(32) if seed == -1 else seed % 2**64
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if isinstance(stops := values.get("stop"), Sequence):
        values["stop"] = [well_formed(stop) if isinstance(stop, str) else stop for stop in stops]
    if isinstance(samplers := values.get("samplers"), Sequence) and all(isinstance(s, str) for s in samplers):
        values["samplers"], unknown_samplers = sampler_names(samplers)
        if unknown_samplers:
            raise BadValueError(f"there is no sampler {unknown_samplers[0]!r:.60}")
    if isinstance(grammar := values.get("grammar"), str):
        values["grammar"] = well_formed(grammar)
    if (mode := values.get("speculation")) is not None:
        if not isinstance(mode, str) or mode not in _native.Speculation.__members__:
            raise BadValueError(f"speculation must be auto, chain, tree or off, not {mode!r}")
        values["speculation"] = _native.Speculation[mode]
    if (schema := values.pop("json_schema", None)) is not None:
        if values.get("grammar"):
            raise BadValueError("give grammar or json_schema, not both")
        values["grammar"] = schema_grammar(schema)

    request = _native.Request()
    assign(request, **values)
    return request
