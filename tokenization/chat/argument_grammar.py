"""Grammars for arguments in a model's own notation. Read back as JSON, whatever they admit is valid under the schema.

Strings, and the objects and arrays around them, are written here. All else is left to llguidance, as JSON.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from logitd.tokenization.chat.arguments import non_string_pattern
from logitd.tokenization.chat.lark import ANY_TEXT, JSON_STYLE, LarkRules, containing, either, literal, pattern
from logitd.tokenization.chat.markup import GEMMA_KEY, GEMMA_QUOTE, TAGGED_KEY, Tags
from logitd.tokenization.chat.narrowing import ANNOTATIONS, narrow
from logitd.tokenization.chat.schema_document import Schema, SchemaDocument, UnenforceableError
from logitd.tokenization.chat.schema_options import ArgumentTypes, Option, Types, options, type_of
from logitd.tokenization.chat.string_formats import format_pattern

_FREE_KEY = r"[\w$@][\w.$@ -]{0,63}"
_BEYOND_OBJECTS = ("enum", "const", "patternProperties", "minProperties", "maxProperties")
_BEYOND_ARRAYS = ("enum", "const", "prefixItems", "additionalItems")
_FOLLOWED = {"$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions"}
_START_ANCHOR, _END_ANCHOR = re.compile(r"(?<!\[)\^|\\A"), re.compile(r"\$|\\z")


def argument_grammar(schema: Schema, tags: Tags | None, markers: Mapping[str, int | None]) -> str:
    """For `tags`, or else for Gemma. The schema is changed."""
    writer = _Tagged(schema, markers, tags) if tags else _Gemma(schema, markers)
    if (start := writer.arguments()) is None:
        raise UnenforceableError("no call in this model's format can satisfy the schema")
    return "\n".join([f"start: {start}", *writer.rules.lines])


class _Writer(ABC):
    """Its methods return None for what no value can satisfy."""

    def __init__(self, schema: Schema, markers: Mapping[str, int | None]) -> None:
        self.rules = LarkRules(markers)
        narrow(SchemaDocument(schema))
        self._document = SchemaDocument(schema)
        # A part of the schema has to stand alone, so all references go by one table.
        targets = [(part, self._document.target(part)) for part in self._document.schemas if "$ref" in part]
        if any(target is None for _, target in targets) or any("$id" in part for part in self._document.schemas[1:]):
            raise UnenforceableError("in this model's call format, each $ref must be a path from the schema's root")
        definitions: dict[int, tuple[str, Any]] = {}
        for part, target in targets:
            name, _ = definitions.setdefault(id(target), (f"d{len(definitions)}", target))
            part["$ref"] = f"#/$defs/{name}"
        for part in self._document.schemas:
            for keyword in ("$defs", "definitions", *ANNOTATIONS):
                part.pop(keyword, None)
        self._root, self._definitions = schema, dict(definitions.values())
        self._document.root = {"$defs": self._definitions}

    @abstractmethod
    def arguments(self) -> str | None: ...

    @abstractmethod
    def _member(self, name: str | None, schemas: list[Any]) -> str | None:
        """A key with its value. None stands for any key."""

    def _members(self, option: Option, names: Sequence[str], comma: str) -> str | None:
        """The declared properties in the order of `names`. Others are written only where none is declared."""
        if not names:
            member = self._member(None, option.member(None))
            return "" if member is None else f"({member} ({comma} {member})*)?"
        # The ways to go on from each property, as the first that is written, and after another.
        first = later = ""
        required = option.required
        for name in reversed(names):
            if (member := self._member(name, option.member(name))) is None:
                if name in required:
                    return None
                continue
            optional = name not in required
            if comma:
                first = self.rules.rule(
                    f"{member} {later} | {first or literal('')}" if optional else f"{member} {later}"
                )
            later = self.rules.rule(f"({comma} {member}){'?' if optional else ''} {later}")
        return first if comma else later

    def _string(self, option: Option, ends: Sequence[str], end: str, unless: str = "") -> str | None:
        """A raw string that holds none of `ends`, and then `end`. The two must not match `unless`."""
        if "string" not in option.types:
            return None
        conditions = [f"~{containing(ends)}", *map(_search, option.each("pattern"))]
        if (listed := option.listed) is not None:
            conditions.append(f"({' | '.join(literal(value) for value in listed if isinstance(value, str))})")
        else:
            conditions += [pattern(format_pattern(name)) for name in option.each("format")]
        least, most = max(option.each("minLength"), default=0), min(option.each("maxLength"), default="")
        plain, rest = self.rules.split_at_special(end)
        body = f"(/(?s:.{{{least},{most}}})/ & {' & '.join(conditions)}) {literal(plain) if plain else ''}"
        return f"{self.rules.terminal(f'({body}) & ~{unless}' if unless else body)} {self.rules.text(rest)}"

    def _json(self, option: Option, types: Types) -> str | None:
        if not types:
            return None
        parts = [{key: value for key, value in part.items() if key not in _FOLLOWED} for part in option.parts]
        schema: Schema = {"allOf": [*filter(None, parts), {"type": sorted(types)}]}
        reached = SchemaDocument(schema | {"$defs": self._definitions}).schemas
        self._document.spend(len(reached))
        names = sorted({part["$ref"].rpartition("/")[2] for part in reached if "$ref" in part})
        schema |= {"$defs": {name: self._definitions[name] for name in names}, "x-guidance": JSON_STYLE}
        # Several templates write these as Python does, so the model may too.
        constants = [value for value in option.listed or (None, True, False) if isinstance(value, bool | None)]
        as_python = [literal(str(value)) for value in constants if type_of(value) in types]
        return either([self.rules.rule(f"%json {json.dumps(schema)}"), *as_python])


class _Tagged(_Writer):
    def __init__(self, schema: Schema, markers: Mapping[str, int | None], tags: Tags) -> None:
        self._tags, self._types = tags, ArgumentTypes(deepcopy(schema))  # As the parser has them, before narrowing.
        super().__init__(schema, markers)

    def arguments(self) -> str | None:
        objects = [option for option in options(self._document, [self._root]) if "object" in option.types]
        for option in objects:
            if keyword := next(filter(option.each, _BEYOND_OBJECTS), None):
                raise UnenforceableError(
                    f"this model's call format cannot enforce {keyword} on the arguments themselves"
                )
            if odd := [name for name in option.names if not re.fullmatch(TAGGED_KEY, name)]:
                raise UnenforceableError(f"this model's call format cannot write an argument named {odd[0]!r}")
        end = self.rules.text(self._tags.written_end)
        lists = (self._members(option, option.names, "") for option in objects)
        return either(f'{members} "\\n"? {end}' for members in lists if members is not None)

    def _member(self, name: str | None, schemas: list[Any]) -> str | None:
        tags, values = self._tags, options(self._document, schemas)
        unless = ""
        unbound = name is None and all(schema is True for schema in schemas)  # Then it is valid however it is read.
        if not (tags.written_json_key or unbound):  # A string must not look like another type that it may have.
            plain, _ = self.rules.split_at_special(tags.written_value_end)
            types = self._types.of(name)
            exact = non_string_pattern(types - {"array", "object"}, "")
            start = non_string_pattern(types, re.escape(plain[:1] or "<"))
            unless = either(map(pattern, filter(None, [exact, start and f"({start})(?s:.*)"]))) or ""
        forms, text = [], self.rules.text
        if string := either(self._string(value, tags.value_ends, tags.written_value_end, unless) for value in values):
            forms.append(f"{self._key(tags.written_key, name)} {string}")
        if other := either(self._json(value, value.types - {"string"}) for value in values):
            key = self._key(tags.written_json_key or tags.written_key, name)
            forms.append(f"{key} {other} {text(tags.written_value_end)}")
        return self.rules.rule(f"{either(forms)} {text(tags.written_gap)}") if forms else None

    def _key(self, written: str, name: str | None) -> str:
        before, _, after = written.partition("KEY")
        if name is not None:
            return self.rules.text(before + name + after)
        plain, rest = self.rules.split_at_special(after)
        key = self.rules.terminal(f"{pattern(_FREE_KEY)} {literal(plain)}")
        return f"{self.rules.text(before)} {key} {self.rules.text(rest)}"


class _Gemma(_Writer):
    def __init__(self, schema: Schema, markers: Mapping[str, int | None]) -> None:
        super().__init__(schema, markers)
        self._values: dict[tuple[int, ...], str | None] = {}

    def arguments(self) -> str | None:
        return self._value([self._root])

    def _member(self, name: str | None, schemas: list[Any]) -> str | None:
        key = self.rules.terminal(f'{pattern(_FREE_KEY)} ":"') if name is None else literal(f"{name}:")
        return (value := self._value(schemas)) and f"{key} {value}"

    def _value(self, schemas: list[Any]) -> str | None:
        schemas = [schema for schema in schemas if schema is not True]
        if (key := tuple(map(id, schemas))) not in self._values:
            name = self._values[key] = f"value_{len(self._values)}"  # Named first, since it may hold itself.
            if body := either(
                written for option in options(self._document, schemas) for written in self._forms(option)
            ):
                self.rules.lines.append(f"{name}: {body}")
            else:
                self._values[key] = None
        return self._values[key]

    def _forms(self, option: Option) -> list[str | None]:
        string = self._string(option, [GEMMA_QUOTE], GEMMA_QUOTE)
        forms, as_json = [string and f"{self.rules.text(GEMMA_QUOTE)} {string}"], option.types - {"string"}
        bare_keys = all(re.fullmatch(GEMMA_KEY, name) and name == name.strip() for name in option.names)
        if "object" in as_json and bare_keys and not any(map(option.each, _BEYOND_OBJECTS)):
            # Its templates sort all keys, so that is the order which the model knows.
            members = self._members(option, sorted(option.names, key=str.lower), '","')
            forms.append(None if members is None else f'"{{" {members} "}}"')
            as_json -= {"object"}
        if "array" in as_json and not any(map(option.each, _BEYOND_ARRAYS)):
            forms.append(self._array(option))
            as_json -= {"array"}
        return [*forms, self._json(option, as_json)]

    def _array(self, option: Option) -> str | None:
        least, most = max(option.each("minItems"), default=0), min(option.each("maxItems"), default=None)
        if most == 0 or (item := self._value(option.each("items"))) is None:
            return None if least else '"[" "]"'
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _search(expression: str) -> str:
    """A schema's pattern may match anywhere in the string, while a terminal matches all of it and ignores anchors."""
    before, after = ("" if anchor.search(expression) else ANY_TEXT for anchor in (_START_ANCHOR, _END_ANCHOR))
    return f"({before} {pattern(expression or '.*', 'dw')} {after})"
