"""The fields that all generating routes take, and what becomes of those that no route knows."""

import contextlib
import logging
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)

from pydflash.generation import Generator, Options
from pydflash.generation.options import declared_options
from pydflash.generation.samplers import sampler_names
from pydflash.generation.schema import schema_of_format
from pydflash.server import wire
from pydflash.server.errors import ApiError, refuse
from pydflash.server.foreign_fields import HARMLESS, OFF_AT, translate_constraints, unsupported
from pydflash.server.settings import Settings

_SYNONYMS = {
    "n": ("n_cmpl",),
    "reasoning_budget_tokens": ("thinking_budget_tokens", "thinking_token_budget"),
} | {name: option.field_synonyms for name, _, option in declared_options()}

_MAX_STOPS = 256  # each is sought at each token, while the other slots wait
_MAX_STOP_CHARACTERS = 1 << 16  # of all together, since each choice keeps a copy
_LLAMA_RANDOM_SEED = 2**32 - 1
_TOKEN_ID = re.compile("-?[0-9]{1,100}")


_MAX_NOTED = 1000
_noted: set[tuple[str, str]] = set()


def note_ignored(kind: str, names: Iterable[str]) -> None:
    """One line in the log, for the names that no earlier request had."""
    new = sorted({(kind, name[:60]) for name in names} - _noted)[: max(0, _MAX_NOTED - len(_noted))]
    if new:
        _noted.update(new)
        logging.getLogger(__package__).warning(
            "warning: ignoring the %s %s", kind, ", ".join(ascii(name) for _, name in new)
        )


def expecting(what: str) -> WrapValidator:
    """One plain error for a union, where pydantic gives one for each member."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        with contextlib.suppress(ValidationError):
            return handler(value)
        raise ValueError(f"expected {what}")

    return WrapValidator(validate)


class Fields(BaseModel):
    """A JSON object, in which null is the same as leaving a field out, and 1.0 the same as 1."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("expected an object")
        whole = {
            name: int(value) for name, value in data.items() if type(value) is float and value.is_integer()
        }
        return cls._known({name: value for name, value in data.items() if value is not None} | whole)

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            data = wire.load(body)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        return cls.of(data)

    @classmethod
    def of(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors()[0]
            path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in error["loc"])[1:]
            reason = error["msg"].removeprefix("Value error, ")
            reason = reason[0].lower() + reason[1:]
            raise (refuse(path, reason) if path else ApiError(400, f"the body: {reason}")) from None


class StreamOptions(Fields):
    include_usage: bool = False


class SchemaFormat(Fields):
    given: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(SchemaFormat):
    """OpenAI nests the schema under `json_schema`, and llama-server also takes it here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat = SchemaFormat(schema=None)

    def find_schema(self) -> dict[str, Any] | None:
        nested = {"schema": self.json_schema.given}
        found: dict[str, Any] | None = schema_of_format(
            {"type": self.type, "schema": self.given, "json_schema": nested}
        )
        return found


class Adapter(Fields):
    id: int
    scale: float = 0


Bias = float | Literal[False]


if TYPE_CHECKING:

    class _OptionFields(Fields):
        """A field for each of `Options`. A type checker needs to know those that are read by name."""

        top_k: int | None
        seed: int | None
        grammar: str | None
        post_sampling_probs: bool | None

else:
    _OptionFields = create_model(
        "OptionFields",
        __base__=Fields,
        **{name: (hint, None) for name, hint, option in declared_options() if option.field},
    )


class Sampling(_OptionFields):
    """Adds the fields that are no options, or have another form in JSON. The generator checks ranges."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1)
    stop: Annotated[
        str | Annotated[list[str], Field(max_length=_MAX_STOPS)] | None,
        expecting(f"a string or a list of at most {_MAX_STOPS} strings"),
    ] = None
    json_schema: dict[str, Any] | None = None
    response_format: ResponseFormat | None = None
    logit_bias: Annotated[
        dict[str, Bias] | list[Annotated[tuple[int | str, Bias], Field(strict=False)]] | None,
        expecting("a map from token to bias, or a list of such pairs"),
    ] = None
    n_probs: int | None = None
    dry_sequence_breakers: list[str] | None = None
    samplers: Annotated[str | list[str] | None, expecting("a list of names, or a string of letters")] = None
    sse_ping_interval: int | None = Field(None, ge=-1, lt=2**31)
    id_slot: int = Field(-1, ge=-1)
    cache_salt: str | None = Field(None, max_length=1024)
    skip_special_tokens: bool = True
    timings_per_token: bool = False
    return_progress: bool = False
    lora: list[Adapter] = Field(default_factory=list)

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, synonyms in _SYNONYMS.items():
            given = [data.pop(synonym) for synonym in synonyms if synonym in data]
            if given:
                data[name] = given[0]
        # Some clients send this list as JSON in a string.
        if isinstance(breakers := data.get("dry_sequence_breakers"), str):
            with contextlib.suppress(ValueError):
                data["dry_sequence_breakers"] = wire.load(breakers)
        translate_constraints(data)
        others = data.keys() - cls.model_fields.keys() - HARMLESS
        for name in sorted(others & OFF_AT.keys()):
            if data[name] not in OFF_AT[name]:
                raise unsupported(name)
        note_ignored("field", others - OFF_AT.keys())
        return data

    def options(self, generator: Generator, settings: Settings) -> Options:
        """The server's defaults, with this request's fields over them."""
        loaded = {id: scale for id, (_, scale) in enumerate(settings.lora) if scale}
        if self.lora and {adapter.id: adapter.scale for adapter in self.lora if adapter.scale} != loaded:
            raise refuse(
                "lora", "adapters keep the scales that they had at the start", "unsupported_parameter"
            )
        defaults = settings.defaults
        names = Sampling.model_fields.keys() & Options.__optional_keys__
        given = {name: getattr(self, name) for name in names & self.model_fields_set}
        if self.stop is not None:
            given["stop"] = [
                stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop
            ]
            if sum(map(len, given["stop"])) > _MAX_STOP_CHARACTERS:
                raise refuse("stop", f"the strings may have {_MAX_STOP_CHARACTERS} characters in all")
        if self.top_k == -1:
            given["top_k"] = 0
        if self.seed == _LLAMA_RANDOM_SEED:
            given["seed"] = -1
        if self.logit_bias is not None:
            given["logit_bias"] = self._biases(generator)
        given |= self._constraint() or {
            "grammar": defaults.get("grammar"),
            "json_schema": defaults.get("json_schema"),
        }
        given |= {"chat_template_kwargs": None, "logprobs": self.alternatives(defaults.get("logprobs"))}
        if self.samplers is not None:
            given["samplers"], unknown = sampler_names(self.samplers)
            note_ignored("sampler", unknown)
        return cast(Options, {**defaults, **given})

    def alternatives(self, default: int | None) -> int | None:
        """How many go with each token's log-probability. None asks for no log-probabilities."""
        return default if self.n_probs is None else self.n_probs or None

    def _constraint(self) -> dict[str, Any] | None:
        formatted = self.response_format and self.response_format.find_schema()
        schemas = [schema for schema in (self.json_schema, formatted) if schema is not None]
        if len(schemas) + bool(self.grammar) > 1:
            raise ApiError(400, "give only one of grammar, json_schema and response_format")
        if schemas or self.grammar:
            return {"grammar": self.grammar, "json_schema": schemas[0] if schemas else None}
        return None

    def _biases(self, generator: Generator) -> dict[int, float]:
        """A token is an id, or as in llama-server a text, which stands for its tokens. False forbids it."""
        pairs: Any = self.logit_bias
        if isinstance(pairs, dict):
            pairs = [(int(key) if _TOKEN_ID.fullmatch(key) else key, bias) for key, bias in pairs.items()]
        return {
            token: -math.inf if bias is False else bias
            for key, bias in pairs
            for token in (generator.tokenize(key, parse_special=False) if isinstance(key, str) else [key])
        }
