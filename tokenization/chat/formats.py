"""The six spellings of a structured output request, read into one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from logitd.errors import InvalidRequestError

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class OutputFormat:
    kind: str  # "json", "regex", "choice" or "grammar".
    value: Any
    param: str  # The field that the caller sent.

    @classmethod
    def from_request(
        cls,
        *,
        response_format: Mapping[str, Any] | None = None,
        structured_outputs: Mapping[str, Any] | None = None,
        guided_json: Mapping[str, Any] | str | None = None,
        guided_regex: str | None = None,
        guided_choice: list[str] | None = None,
        guided_grammar: str | None = None,
    ) -> Self | None:
        guided = {"json": guided_json, "regex": guided_regex, "choice": guided_choice, "grammar": guided_grammar}
        asked = [cls(kind, value, f"guided_{kind}") for kind, value in guided.items() if value is not None]
        if response_format is not None and (schema := _response_schema(response_format)) is not None:
            asked.append(cls("json", schema, "response_format"))
        for kind, value in (structured_outputs or {}).items():
            param = f"structured_outputs.{kind}"
            if value is None or value is False:
                continue
            if kind not in _KINDS:
                raise InvalidRequestError(f"{param} is not supported; use one of {', '.join(_KINDS)}.", param)
            asked.append(cls("json", _ANY_OBJECT, param) if kind == "json_object" else cls(kind, value, param))
        if len(asked) > 1:
            first, second = asked[0].param, asked[1].param
            raise InvalidRequestError(f"Send one output format, not both {first} and {second}.", second)
        return asked[0] if asked else None

    def __post_init__(self) -> None:
        value = self.value
        if self.kind == "json":
            valid, expected = isinstance(value, Mapping | str), "a JSON schema"
        elif self.kind == "choice":
            valid = isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)
            expected = "a list of at least one string"
        else:
            valid, expected = isinstance(value, str) and bool(value), "a string that is not empty"
        if not valid:
            raise InvalidRequestError(f"{self.param} must hold {expected}.", self.param)


def _response_schema(response_format: Mapping[str, Any]) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": {**schema}} | {
            "type": "json_schema",
            "json_schema": {"schema": {**schema}},
        }:
            return schema
        case {"type": "json_object"}:
            return _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {**described}} if "schema" not in described:
            return _ANY_OBJECT
        case {"type": "json_schema"}:
            raise InvalidRequestError("response_format.json_schema and its schema must be objects.", "response_format")
    raise InvalidRequestError("response_format.type must be text, json_object or json_schema.", "response_format")
