"""The tools that a request offers, and what it demands of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from logitd.errors import InvalidRequestError

NAME_PATTERN = r"[\w.:/-]{1,128}"
_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    schema: dict[str, Any]  # Of the arguments.
    strict: bool


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: list[Mapping[str, Any]]  # As sent, for the prompt.
    functions: list[Function]  # Those that the reply may call: none under "none", one under a named choice.
    required: bool
    parallel: bool

    @classmethod
    def from_request(
        cls,
        tools: Sequence[Mapping[str, Any]] | None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
    ) -> Self | None:
        if not tools:
            if tool_choice not in (None, "none", "auto"):
                raise InvalidRequestError("tool_choice demands a call, but there are no tools.", "tool_choice")
            return None
        functions = {function.name: function for function in map(_function, tools)}
        if len(functions) < len(tools):
            raise InvalidRequestError("Two tools have the same name.", "tools")
        match tool_choice:
            case "none":
                return cls(list(tools), [], required=False, parallel=False)
            case None | "auto" | "required":
                return cls(
                    list(tools), [*functions.values()], tool_choice == "required", parallel_tool_calls is not False
                )
            case {"type": "function", "function": {"name": str(name)}}:
                if name not in functions:
                    raise InvalidRequestError(f"tool_choice names {name!r:.200}, which is not in tools.", "tool_choice")
                return cls(list(tools), [functions[name]], required=True, parallel=False)
        raise InvalidRequestError(
            'tool_choice must be none, auto, required or {"type": "function", "function": {"name": ...}}.',
            "tool_choice",
        )


def _function(tool: Mapping[str, Any]) -> Function:
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}} if re.fullmatch(NAME_PATTERN, name):
            parameters = rest.get("parameters") or {"properties": {}}
            if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
                raise InvalidRequestError(f"The parameters of {name} must be the JSON schema of an object.", "tools")
            # An argument that the function does not declare would break the caller's own call.
            closed = "properties" in parameters and not _COMBINING_KEYWORDS.intersection(parameters)
            schema = {"type": "object", "additionalProperties": not closed, **parameters}
            return Function(name, schema, strict=rest.get("strict") is True)
    raise InvalidRequestError(
        'Each of tools must be {"type": "function", "function": {"name": ...}}, '
        "with a name of up to 128 letters, digits and _.:/- signs.",
        "tools",
    )
