"""Random walks through the grammars of schemas, judged by pydantic and by jsonschema."""

import datetime as dt
import enum
import ipaddress as ip
import json
import re
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from uuid import UUID

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field

from logitd.errors import InvalidRequestError
from tests.support.tokenizers import PIECES_VOCAB_SIZE, pieces_tokenizer
from tests.tokenization.test_reply import accepts, random_replies, rules_for, schema_format

WALKS = 8


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Point(NamedTuple):
    x: int
    label: str = ""


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class WhiteCat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["white"] = "white"


class Dog(BaseModel):
    age: int = 1
    kind: Literal["dog", "puppy"] = "dog"


class Pair(BaseModel):
    kind: Literal["pair"] = "pair"
    left: "Annotated[Cat | Dog | Pair, Field(discriminator='kind')]"


class Tree(BaseModel):
    id: pydantic.UUID4
    child: "Tree | None" = Field(None, deprecated=True)


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


FIELDS = {
    "tagged union": bounded(Cat | Dog, discriminator="kind"),
    "nested tagged union": bounded(bounded(Cat | WhiteCat, discriminator="coat") | Dog, discriminator="kind"),
    "optional tagged unions": list[bounded(Cat | Dog, discriminator="kind") | None],
    "recursive tagged union": Pair,
    "recursive": Tree,
    "enum keys": dict[Colour, bool],
    "some enum keys": bounded(dict[Colour, bool], min_length=1),
    "integer enum keys": dict[Level, Colour],
    "literal keys": dict[Literal["a", "b"], dict[Literal["c"], int]],
    "uuid keys": dict[UUID, int],
    "address keys": dict[ip.IPv4Address, int],
    "date keys": dict[dt.date, int],
    "pattern keys": dict[bounded(str, pattern="^[a-c]+_id$"), int],
    "short keys": dict[bounded(str, min_length=2, max_length=3), int],
    "short pattern keys": dict[bounded(str, pattern="^[a-z]+$", max_length=3), int],
    "uuids": tuple[UUID, pydantic.UUID1, pydantic.UUID3, pydantic.UUID4, pydantic.UUID5],
    "decimals": tuple[bounded(Decimal, ge=0) | None, bounded(Decimal, gt=0, le=5), bounded(Decimal, multiple_of=2)],
    "numbers": tuple[bounded(int, gt=2, multiple_of=3), bounded(float, ge=-1, lt=0.5), bounded(int | float, gt=3)],
    "fraction": Fraction,
    "strings": tuple[bounded(str, min_length=2, max_length=4), bounded(str, pattern=r"^\d{3}-\w+$")],
    "free text": tuple[Path, pydantic.SecretStr, bytes, bounded(bytes, max_length=3)],
    "base64": tuple[pydantic.Base64Str, pydantic.Base64Bytes, pydantic.Base64UrlStr],
    "urls": tuple[pydantic.AnyUrl, pydantic.HttpUrl],
    "times": tuple[dt.date, dt.time, dt.datetime, pydantic.AwareDatetime, dt.timedelta],
    "addresses": tuple[ip.IPv4Address, ip.IPv6Address, pydantic.IPvAnyAddress],
    "networks": tuple[ip.IPv4Network, ip.IPv6Network, pydantic.IPvAnyNetwork],
    "interfaces": tuple[ip.IPv4Interface, ip.IPv6Interface, pydantic.IPvAnyInterface],
    "regex": re.Pattern,
    "sequences": tuple[Point, tuple[()], tuple[int, ...], deque[bool]],
    "sets": tuple[set[Colour], frozenset[bool], bounded(set[Colour | None], min_length=2), set[Level] | None],
    "larger set": bounded(set[Literal[*"abcdef"]], min_length=3),
}


def short_replies(rules, count=WALKS):
    """Lean towards the signs that close a value, so that walks through open objects end soon."""
    weights = np.ones(PIECES_VOCAB_SIZE)
    weights[[i for i, token in enumerate(pieces_tokenizer().token_bytes) if token in (b'"', b"}", b"]")]] = 5
    return random_replies(rules, count, weights)


def as_tool(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


def check_model(model):
    strict = openai.pydantic_function_tool(model)["function"]["parameters"]
    for schema in (model.model_json_schema(), strict):
        for content, *_ in short_replies(rules_for(**schema_format(schema))):
            model.model_validate_json(content)
        for _, _, [call], _ in short_replies(rules_for("hermes", as_tool(schema), "required", False)):
            model.model_validate_json(call.arguments)


@pytest.mark.parametrize("name", FIELDS)
# Python warns of sets in a regex that a later version may read differently.
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pydantic_accepts_every_reply(name):
    check_model(pydantic.create_model("Reply", value=(FIELDS[name], ...)))


@pytest.mark.parametrize("model", [Tree, Pair])
def test_a_recursive_model_may_be_the_root(model):
    check_model(model)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (FIELDS["tagged union"], [{"kind": "cat"}, {"age": 2, "kind": "puppy"}], [{}, {"kind": "cow"}]),
        (dict[Colour, bool], [{}, {"grün": True}, {"red": True, "blue": False}], [{"pink": True}, {"red": 2}]),
        (set[Colour], [[], ["blue", "red"], ["red", "grün", "blue"]], [["red", "pink"]]),
        (float | str, [12.5, "none given"], [None]),
        (str | float, ["twelve", 12.5], [None]),
        (dt.date, ["2024-02-29", "2000-02-29", "1999-12-31"], ["2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31"]),
        (dt.datetime, ["2024-05-01T12:30:00Z", "2024-05-01T12:30:00.25+02:00"], ["2024-05-01T23:59:60Z"]),
        (dt.timedelta, ["P3D", "PT1H30M", "P1DT5S", "PT604800S"], ["P", "P9999999999D"]),
        (pydantic.HttpUrl, ["https://a-b.example.org:8080/x/y?q=1#z"], ["ftp://example.org", "http://a:99999"]),
        (pydantic.AnyUrl, ["s3://bucket/key", "file:///tmp/a", "mailto:a@example.org"], ["http://", "text"]),
        (ip.IPv4Network, ["10.0.0.0/8", "172.16.0.0/12"], ["10.0.0.1/8"]),
        (pydantic.Base64Str, ["SGVsbG8sIHdvcmxkIQ==", "SGk="], ["/w==", "SGk"]),
    ],
)
def test_narrowing_keeps_ordinary_values(kind, good, bad):
    adapter = pydantic.TypeAdapter(kind)
    rules = rules_for(guided_json=adapter.json_schema())
    for value in good:
        adapter.validate_json(text := json.dumps(value, ensure_ascii=False))
        assert accepts(rules, text), text
    for value in bad:
        with pytest.raises(pydantic.ValidationError):
            adapter.validate_json(text := json.dumps(value))
        assert not accepts(rules, text), text


INTEGER = {"type": "integer"}
CLOSED = {"type": "object", "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        (CLOSED | {"properties": {"a": INTEGER}, "patternProperties": {"^a$": {"minimum": 5}}}, {"a": 5}),
        (CLOSED | {"properties": {"a": INTEGER, "b": {}}, "patternProperties": {"^(a|b)$": INTEGER}}, {"b": 1}),
        (CLOSED | {"required": ["a"], "patternProperties": {"^a$": INTEGER}}, {"a": 1}),
        (CLOSED | {"properties": {"a": INTEGER}, "patternProperties": {"^ab?$": INTEGER}}, {"a": 1, "ab": 2}),
        ({"type": "object", "properties": {"a": INTEGER, "B": {}}, "propertyNames": {"pattern": "^[a]$"}}, {"a": 1}),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": INTEGER}, {"any": 1}),
        ({"type": "array", "items": {"enum": [1, 2, 1.0, True]}, "uniqueItems": True}, [2, 1]),
        (
            {"type": "object", "allOf": [{"required": ["a"]}, {"patternProperties": {"^x": INTEGER}}]},
            {"a": 1, "x": 2},
        ),
        ({"type": "array", "items": INTEGER, "uniqueItems": False}, [1, 1]),
        ({"oneOf": [INTEGER, {"type": "string", "format": "path"}]}, "a/b"),
        (
            CLOSED | {"properties": {"format": {"const": {"format": "path"}}, "gt": INTEGER}},
            {"format": {"format": "path"}},
        ),
        (CLOSED | {"properties": {f"k{i}": INTEGER for i in range(600)}}, {"k1": 1, "k599": 2}),
    ],
)
def test_jsonschema_accepts_every_reply(schema, example):
    rules, validator = rules_for(guided_json=schema), jsonschema.Draft202012Validator(schema)
    assert accepts(rules, json.dumps(example))
    for content, *_ in short_replies(rules, 20):
        validator.validate(json.loads(content))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (pydantic.TypeAdapter(set[str]).json_schema(), "uniqueItems"),
        (pydantic.TypeAdapter(pydantic.FilePath).json_schema(), "format"),
        (pydantic.TypeAdapter(pydantic.Json[int]).json_schema(), "contentSchema"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        # Its branches overlap only until the second is closed to other keys.
        ({"type": "object", "oneOf": [{"required": ["a"]}, {"patternProperties": {"^b": INTEGER}}]}, "oneOf"),
        ({"propertyNames": {"pattern": "^a.*b$", "maxLength": 5}}, "propertyNames"),
        ({"not": INTEGER}, "not"),
        ({"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"anyOf": [{"$ref": "#/$defs/x"}]}}}, r"\$ref"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, keyword):
    for request in (
        schema_format(schema),
        {"tools": as_tool({"properties": {"a": schema}, "$defs": schema.get("$defs", {})}), "choice": "required"},
    ):
        with pytest.raises(InvalidRequestError, match=f"cannot be enforced: .*{keyword}") as caught:
            rules_for(**request)
        assert not re.search("coerce|lenient|option", str(caught.value))


def test_a_schema_that_needs_endless_rewriting_is_refused():
    schema = {"required": [f"a{i}" for i in range(2000)], "patternProperties": {f"^b{i}$": {} for i in range(2000)}}
    with pytest.raises(InvalidRequestError, match="too complex"):
        rules_for(guided_json=schema)
