"""JSON schemas: what their grammars write is valid, and what cannot be enforced is refused by name."""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import re
import uuid
from typing import Annotated, Literal

import pytest

from pydflash.generation.schema import schema_grammar
from tests.support.grammars import accepts, random_text


def texts(schema, count=30):
    grammar, generator = schema_grammar(schema), random.Random(0)
    found = [text for _ in range(count) if (text := random_text(grammar, generator, 3000)) is not None]
    assert len(found) > count / 2
    return found


def string(**keywords):
    return {"type": "string", **keywords}


def record(properties, required=None, **keywords):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, **keywords}


INTEGER = {"type": "integer"}
ADDRESS = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
TREE = record({"kids": {"type": "array", "items": {"$ref": "#"}}})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "number", "minimum": -1.5, "maximum": 20.25},
            [-1.5, 0, 3.125, 20, 20.25],
            [-1.51, 20.251, 21, 100],
        ),
        (
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 100},
            [0.001, 99.99],
            [0, 0.0, 100, -1],
        ),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        (
            {"type": "integer", "exclusiveMinimum": -7, "maximum": 2**53 - 1},
            [-6, 2**53 - 1],
            [-7, 2**53, 1.5],
        ),
        ({"type": "integer", "multipleOf": 12}, [0, -24, 1200], [18]),
        ({"type": "number", "multipleOf": 0.25}, [3, 0.5, -1.75], [0.1, 0.125]),
        ({"allOf": [INTEGER, {"maximum": 4}, {"minimum": 3}]}, [3, 4], [2, 5, {}]),
        ({"enum": [1, 7, "a", "long", None], "maximum": 5, "maxLength": 2}, [1, "a", None], [7, "long"]),
        ({"const": {"a": ['"\\']}}, [{"a": ['"\\']}], [{}]),
        (
            {"type": ["string", "null"], "minLength": 2, "maxLength": 3},
            ["é🙂", '"\n\0', None],
            ["🙂", "abcd"],
        ),
        (string(maxLength=10**6), ["a" * 3000], [1]),
        (string(pattern="^b+$", maxLength=3), ["b", "bbb"], ["", "bbbb"]),
        (string(pattern=r"\d{2}"), ["a12b"], ["1a2"]),
        (string(pattern=r'^["\\\n]\s\S$|^x'), ['" a', "\\\té", "\n\u2003.", "xyz"], ['"  ', "yx"]),
        (string(pattern=r"^(?=.*[A-Z])(?=.*\d).{4,}$"), ["ab1C"], ["abc1", "A1"]),
        (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["1.5", "-.5"], ["", "-."]),
        (string(format="email", pattern=ADDRESS, maxLength=254), ["a.b@c-d.org"], ["a..b@c.org", "a@b"]),
        (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
        (string(format="time", pattern=r"^\d\d:\d\d$"), ["12:30"], ["1230"]),
        (string(format="uri", maxLength=2083), ["https://a.org/b?c=%20#d", "urn:isbn:1"], ["a b", "a.org"]),
        (string(format="password"), ["a b"], [1]),
        ({"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2}, [[1], [1, 2]], [[], [1, 2, 3]]),
        ({"prefixItems": [INTEGER, string()], "items": False}, [[1, "a"]], [["a", 1], [1, "a", 2]]),
        ({"items": [INTEGER], "additionalItems": string()}, [[1], [1, "a"]], [[1, 2]]),
        ({"type": "object", "required": ["key"]}, [{"key": 1}, {"key": [], "b": 1}], [{}, {"b": 1}]),
        (record({"a": INTEGER, "b": INTEGER, "c": False}, []), [{}, {"b": 1}, {"a": 1, "b": 2}], [{"c": 1}]),
        (
            record({"a": INTEGER}, [], additionalProperties=string()),
            [{"a": 1, "ab": ""}],
            [{"a": ""}, {"b": 1}],
        ),
        (
            {"patternProperties": {"^n": INTEGER}, "additionalProperties": False},
            [{"n1": 1}],
            [{"n": ""}, {"m": 1}],
        ),
        (
            {"propertyNames": {"enum": ["x", "y"]}, "minProperties": 1, "maxProperties": 1},
            [{"y": 1}],
            [{}, {"z": 1}, {"x": 1, "y": 1}],
        ),
        ({"allOf": [record({"a": INTEGER}), record({"b": INTEGER})]}, [{"a": 1, "b": 2}], [{"a": 1}]),
        (TREE, [{"kids": [{"kids": []}]}], [{"kids": [{}]}]),
        ({"$ref": "#/$defs/a~1b%20c", "maximum": 1, "$defs": {"a/b c": INTEGER}}, [1], [2, ""]),
        (
            {"oneOf": [record({"is": {"const": n}}) for n in range(3)] + [INTEGER]},
            [{"is": 2}, 5],
            [{"is": 3}],
        ),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, [None], [1]),
        (record({'\0"é': {"const": "\0"}}), [{'\0"é': "\0"}], [{}]),
    ],
    ids=lambda value: json.dumps(value)[:50] if isinstance(value, dict) else "",
)
def test_a_schema_is_enforced(schema, good, bad):
    grammar = schema_grammar(schema)
    spelled = [json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in good + bad]
    assert [text for text in spelled if accepts(grammar, text)] == spelled[: len(good)]
    for value in good:
        assert accepts(grammar, json.dumps(value, ensure_ascii=False, indent=2)) or "const" in schema


def test_escapes_count_as_the_characters_that_they_stand_for():
    grammar = schema_grammar(string(minLength=1, maxLength=1))
    assert accepts(grammar, r'"\ud83d\ude42"')
    assert not accepts(grammar, r'"\ud83d"')


def test_a_unicode_category():
    grammar = schema_grammar(string(pattern=r"^\p{Lu}\p{L}+$"))
    assert [accepts(grammar, f'"{text}"') for text in ("Éa中", "éa", "É1")] == [True, False, False]


def test_a_number_never_rounds_to_an_exclusive_bound():
    grammar = schema_grammar({"type": "number", "exclusiveMaximum": 100})
    assert float("99." + "9" * 16) == 100
    assert not accepts(grammar, "99." + "9" * 16)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("date", datetime.date.fromisoformat),
        ("time", datetime.time.fromisoformat),
        ("date-time", datetime.datetime.fromisoformat),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
    ],
)
def test_a_format_is_read_by_the_standard_library(name, read):
    assert len({read(json.loads(text)) for text in texts(string(format=name))}) > 15


def test_pydantic_reads_what_its_schema_makes():
    pydantic = pytest.importorskip("pydantic")

    class Size(enum.Enum):
        SMALL, LARGE = "small", "large"

    class Parcel(pydantic.BaseModel):
        kind: Literal["parcel"] = "parcel"
        size: Size | None = None

    class Letter(pydantic.BaseModel):
        kind: Literal["letter"] = "letter"
        pages: pydantic.PositiveInt = 1

    class Order(pydantic.BaseModel):
        id: pydantic.UUID4
        placed: datetime.datetime
        wait: datetime.timedelta
        code: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}-\d+$", max_length=8)]
        share: Annotated[float, pydantic.Field(gt=0, le=1)]
        item: Annotated[Parcel | Letter, pydantic.Field(discriminator="kind")]
        place: tuple[int, bool]
        stock: dict[Size, int]
        link: pydantic.AnyUrl | None
        earlier: "Order | None" = None

    class Price(pydantic.BaseModel):
        amount: decimal.Decimal
        source: pydantic.HttpUrl

    orders = [Order.model_validate_json(text) for text in texts(Order.model_json_schema())]
    assert {type(order.item) for order in orders} == {Parcel, Letter}
    price = schema_grammar(Price.model_json_schema())
    for length, fits in (300, True), (2083, False):
        assert (
            accepts(price, json.dumps({"amount": "1.50", "source": "https://a.org/" + "b" * length})) == fits
        )


def references(count, step):
    steps = [step({"$ref": f"#/d/{i + 1}"}) for i in range(count)]
    return {"$ref": "#/d/0", "d": [*steps, {"type": "boolean"}]}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (references(60, lambda next: {"anyOf": [next, next]}), "true"),
        (references(60, lambda next: {"allOf": [next, next]}), "true"),
        (references(5000, lambda next: {"items": next}), "[[]]"),
        (record({f"p{i}": INTEGER for i in range(1000)}, []), '{"p3": 1, "p999": 2}'),
        ({"enum": [f"word {i}" for i in range(20_000)]}, '"word 19999"'),
    ],
    ids=["doubling anyOf", "doubling allOf", "chain", "many properties", "long enum"],
)
def test_a_large_schema(schema, text):
    assert accepts(schema_grammar(schema), text)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (string(minLength=4, maxLength=2), "minLength 4 is over maxLength 2"),
        ({"type": "array", "minItems": 2, "maxItems": 1}, "minItems 2 is over maxItems 1"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value meets it"),
        (record({"self": {"$ref": "#"}}), "no value meets it"),
        ({"uniqueItems": True}, "uniqueItems true: it cannot be enforced"),
        *(
            ({keyword: {}}, keyword)
            for keyword in ("if", "contains", "dependentRequired", "unevaluatedItems")
        ),
        ({"not": INTEGER}, "not {"),
        ({"oneOf": [INTEGER, {"minimum": 0}]}, "oneOf cannot be enforced"),
        ({"minProperties": 2}, "minProperties"),
        (string(format="regex"), 'format "regex"'),
        (string(pattern=r"(a)\1"), "backreferences"),
        (string(pattern=r"(?<=a)b"), "lookbehind"),
        (string(pattern=r"\bword"), "word boundaries"),
        (string(pattern="(?i)a"), "flags"),
        (string(pattern="a{3,1}"), "minimum is over its maximum"),
        (string(pattern="^[ab]*a[ab]{30}$"), "pattern, format and maxLength: "),
        (string(pattern="a" * 5000), "longer than 4096"),
        ({"multipleOf": 0}, "multipleOf 0"),
        ({"minLength": -1}, "minLength -1: it must be a count"),
        ({"properties": {"a": 1}}, "a schema must be an object"),
        ({"$ref": "other.json"}, '$ref "other.json"'),
        ({"$ref": "#/missing"}, "nothing at that place"),
        ({"$ref": "#/d", "d": {"$ref": "#/d"}}, "in a circle"),
        (references(300, lambda next: next), "more than 256 follow"),
        ({"allOf": [{"anyOf": [{"minLength": i}, {"maxLength": 99}]} for i in range(40)]}, "too much work"),
        ({"anyOf": [{"pattern": f"[{i}" + r"\p{L}" * 800 + "]"} for i in range(50)]}, "too much work"),
        (record({str(i): {} for i in range(1001)}), "more than 1000 entries"),
        (json.loads('{"items":' * 70 + "{}" + "}" * 70), "nests deeper than 64"),
        ({"title": "x" * 2**20}, "longer than 1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_is_refused_by_name(schema, named):
    with pytest.raises(ValueError, match=f"^json_schema .*{re.escape(named)}"):
        schema_grammar(schema)
