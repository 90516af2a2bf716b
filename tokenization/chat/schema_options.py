"""Opens a JSON schema up into plain alternatives, for notations of arguments that llguidance does not know."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from logitd.tokenization.chat.schema_document import Schema, SchemaDocument, UnenforceableError

Types = frozenset[str]  # An integer counts as a number.

ALL_TYPES: Types = frozenset({"null", "boolean", "number", "string", "array", "object"})
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def type_of(value: Any) -> str | None:
    return _TYPE_NAMES.get(type(value))


class Option(NamedTuple):
    """One way to satisfy a schema: by satisfying all of `parts`, whose references and unions are already followed."""

    parts: tuple[Schema, ...]

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def listed(self) -> list[Any] | None:
        """The values that its enums and consts leave, if it has any."""
        lists = [*self.each("enum"), *([value] for value in self.each("const"))]
        return [value for value in lists[0] if all(value in other for other in lists[1:])] if lists else None

    @property
    def types(self) -> Types:
        types = ALL_TYPES if (listed := self.listed) is None else ALL_TYPES.intersection(map(type_of, listed))
        for named in self.each("type"):
            types &= {
                "number" if name == "integer" else name for name in (named if isinstance(named, list) else [named])
            }
        return types

    @property
    def required(self) -> set[str]:
        return set().union(*self.each("required"))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.each("properties") + self.each("required") for name in names))

    def member(self, name: str | None) -> list[Any]:
        """The schemas that bind a property. None stands for any that is not declared."""
        return [part.get("properties", {}).get(name, part.get("additionalProperties", True)) for part in self.parts]


def options(document: SchemaDocument, schemas: Iterable[Any]) -> list[Option]:
    """The ways to satisfy all of the schemas at once."""
    found: list[tuple[Schema, ...]] = [()]
    for schema in schemas:
        if schema is False:
            return []
        if not isinstance(schema, dict):
            continue
        factors = [[Option((schema,))]]
        if inner := [*schema.get("allOf", ()), *([document.target(schema)] if "$ref" in schema else ())]:
            factors.append(options(document, inner))
        for union in filter(schema.__contains__, ("anyOf", "oneOf")):
            factors.append([option for branch in schema[union] for option in options(document, [branch])])
        for factor in factors:
            document.spend(len(factor) * sum(len(parts) + 1 for parts in found))
            found = [parts + option.parts for parts in found for option in factor]
    return list(map(Option, found))


class ArgumentTypes:
    """What each of a function's arguments may be. In a tag, only that tells the string `5` from the number."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def of(self, name: str | None) -> Types:
        """None stands for any that is not declared. A schema that is not enforced may be faulty, and tells nothing."""
        with suppress(UnenforceableError, TypeError, AttributeError, LookupError, RecursionError):
            objects = options(self._document, [self._schema])
            holders = [option for option in objects if any(name in names for names in option.each("properties"))]
            values = [value for holder in holders or objects for value in options(self._document, holder.member(name))]
            return frozenset().union(*(value.types for value in values)) or ALL_TYPES
        return ALL_TYPES

    @cached_property
    def _document(self) -> SchemaDocument:
        return SchemaDocument(self._schema)
