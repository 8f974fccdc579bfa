"""The types of the `openai` and `anthropic` packages: strict checks of replies, and samples of requests."""

import collections.abc
import functools
import json
import types
import typing

import pytest

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

_adapter = functools.cache(pytest.importorskip("pydantic").TypeAdapter)
_typing = pytest.importorskip("typing_extensions")


def check(kind, value):
    """The clients themselves check nothing."""
    _adapter(kind).validate_json(json.dumps(value), strict=True)
    return value


def response(client, stream, **body):
    """A checked answer of /v1/responses. If it is streamed, its events are checked and must add up to it."""
    from openai.types.responses import Response, ResponseStreamEvent

    if not stream:
        return check(Response, client.post("/v1/responses", **body))
    events = [check(ResponseStreamEvent, event) for event in client.events("/v1/responses", **body)]
    output = events[-1]["response"]["output"]
    added, done = (
        [event["item"] for event in events if event["type"] == f"response.output_item.{stage}"]
        for stage in ("added", "done")
    )
    assert done == output
    assert [(item["id"], item["type"]) for item in added] == [(item["id"], item["type"]) for item in output]
    for item in output:
        text = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        if item["type"] in ("function_call", "custom_tool_call") and text:
            assert text == item.get("input", item.get("arguments"))
    return events[-1]["response"]


def samples(union):
    """The smallest value of each member of a union of request types."""
    return [_sample(member) for member in typing.get_args(union)]


def _sample(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if _typing.is_typeddict(hint):
        fields = _typing.get_type_hints(hint, include_extras=True)
        return {
            name: _sample(own) for name, own in fields.items() if typing.get_origin(own) is typing.Required
        }
    if origin is typing.Literal:
        return arguments[0]
    if origin in (typing.Required, typing.Annotated, typing.Union, types.UnionType):
        return _sample(arguments[0])
    if hint is object or origin in (dict, collections.abc.Mapping):
        return {}
    return [_sample(arguments[0])] if origin else {str: "a", int: 1, float: 1.0, bool: False}[hint]
