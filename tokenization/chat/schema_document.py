"""Finds the parts of a JSON schema, and what its references stand for."""

import graphlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_SAME_VALUE = ("allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties")
_INNER_VALUE = ("items", "prefixItems", "additionalItems", "additionalProperties")
_MOST_STEPS = 1_000_000


class UnenforceableError(Exception):
    pass


class SchemaDocument:
    """Nothing here recurses, because a chain of references can be thousands long."""

    def __init__(self, root: Any) -> None:
        self.root = root
        found: dict[int, Schema] = {}
        pending = [root]
        while pending:
            if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending += [*self._same_value(schema), *_inner_values(schema)]
        self.schemas = list(found.values())  # Each that a reply can meet.
        self._steps = 0

    def spend(self, steps: int) -> None:
        """Count work that can grow faster than the document does."""
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise UnenforceableError("the schema is too complex")

    def target(self, schema: Schema) -> Any:
        """Return what the schema's `$ref` points at; None unless that is a JSON pointer into this document."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        found = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return found

    def alternatives(self, schema: Any) -> list[Schema]:
        """Open up references and unions. Whatever the schema admits, one of the results does. Empty if unknown."""
        found, pending, seen = [], [schema], set()
        while pending:
            self.spend(1)
            if not isinstance(schema := pending.pop(), dict):
                return []
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            if "$ref" in schema:
                pending.append(self.target(schema))
            elif isinstance(branches := schema.get("anyOf", schema.get("oneOf")), list):
                pending += reversed(branches)
            else:
                found.append(schema)
        return found

    def values(self, schema: Any) -> list[Any] | None:
        """Return a list that holds every value that the schema admits, or None if it does not list them."""
        values: list[Any] = []
        for option in self.alternatives(schema):
            if "const" in option:
                values.append(option["const"])
            elif isinstance(option.get("enum"), list):
                values += option["enum"]
            elif option.get("type") in ("boolean", "null"):
                values += [None] if option["type"] == "null" else [True, False]
            else:
                return None
        self.spend(len(values))
        return values or None

    def has_empty_loop(self) -> bool:
        """Say whether a reference leads back to itself without entering an object or an array."""
        graph = {id(schema): parts for schema in self.schemas if (parts := [*map(id, self._same_value(schema))])}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError:
            return True
        return False

    def _same_value(self, schema: Schema) -> Iterator[Any]:
        if "$ref" in schema:
            yield self.target(schema)
        for keyword in _SAME_VALUE:
            if isinstance(branches := schema.get(keyword), list):
                yield from branches


def _inner_values(schema: Schema) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            yield from value.values()
        elif keyword in _INNER_VALUE:
            yield from value if isinstance(value, list) else [value]
