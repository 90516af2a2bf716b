"""The tools that a request offers, and what it demands of them."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from logitd.errors import InvalidRequestError

NAME_PATTERN = r"[\w.:/-]{1,128}"
_NAMED_FUNCTION = '{"type": "function", "function": {"name": ...}}'
_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    schema: dict[str, Any]  # Of the arguments.
    strict: bool


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: list[Mapping[str, Any]]  # As sent, for the prompt.
    functions: list[Function]  # Those that `tool_choice` lets the reply call.
    required: bool
    parallel: bool

    @property
    def need_grammar(self) -> bool:
        """Only a grammar keeps the model from the other tools in its prompt, too."""
        some_barred = len(self.functions) < len(self.definitions)
        return self.required or not self.parallel or some_barred or any(tool.strict for tool in self.functions)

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
        parallel = parallel_tool_calls is not False
        match tool_choice:
            case "none":
                return cls(list(tools), [], required=False, parallel=False)
            case None | "auto" | "required":
                return cls(list(tools), [*functions.values()], tool_choice == "required", parallel)
            case {"type": "function"}:
                return cls(
                    list(tools), [functions[_chosen_name(tool_choice, functions)]], required=True, parallel=False
                )
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*chosen]}}:
                names = {_chosen_name(tool, functions) for tool in chosen}
                allowed = [function for function in functions.values() if function.name in names]
                if mode == "required" and not allowed:
                    raise InvalidRequestError("tool_choice demands a call, but allows no tools.", "tool_choice")
                return cls(list(tools), allowed, mode == "required", parallel)
        raise InvalidRequestError(
            f"tool_choice must be none, auto, required, {_NAMED_FUNCTION} or "
            '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}.',
            "tool_choice",
        )


def _chosen_name(choice: Any, offered: Container[str]) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in offered:
                raise InvalidRequestError(f"tool_choice names {name!r:.200}, which is not in tools.", "tool_choice")
            return name
    raise InvalidRequestError(f"tool_choice must name a function as {_NAMED_FUNCTION}.", "tool_choice")


def _function(tool: Mapping[str, Any]) -> Function:
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}} if re.fullmatch(NAME_PATTERN, name):
            parameters = rest.get("parameters") or {"properties": {}}
            if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
                raise InvalidRequestError(f"The parameters of {name} must be the JSON schema of an object.", "tools")
            # An argument that the function does not declare would break the caller's own call.
            closed = "properties" in parameters and not _COMBINING_KEYWORDS.intersection(parameters)
            schema = {"type": "object", **({"additionalProperties": False} if closed else {}), **parameters}
            return Function(name, schema, strict=rest.get("strict") is True)
    raise InvalidRequestError(
        f"Each of tools must be {_NAMED_FUNCTION}, with a name of up to 128 letters, digits and _.:/- signs.",
        "tools",
    )
