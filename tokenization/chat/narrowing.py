"""Rewrites a JSON schema in the keywords that llguidance enforces. It may then admit less, but never more.

A keyword that has no such rewriting stays in place, for llguidance to refuse by name.
"""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher

from logitd.tokenization.chat.matcher import BYTES, failure, start_matcher
from logitd.tokenization.chat.schema_document import Schema, SchemaDocument, UnenforceableError
from logitd.tokenization.chat.string_formats import without_format

# On a union, pydantic writes a bound under its own name.
_BOUNDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}
_DECIMAL_PATTERN_START = "^(?!^[-+.]*$)"  # As pydantic 2.12 writes it.
_LARGEST_EXACT_NUMBER = 10**15  # Any bounds rule out exponents, with which a Decimal or a Fraction can overflow.
_MOST_LISTED_ARRAYS = 400
_STEPS_PER_MATCHER = 500
_ONE_REPEATED_CLASS = re.compile(r"\^(\[[^\[\]]+\]|\\[dws]|[\w.])([*+])\$")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}


def narrow(document: SchemaDocument) -> None:
    """Change the document in place."""
    if document.has_empty_loop():
        raise UnenforceableError("a $ref leads back to itself without entering an object or an array")
    if any("$id" in schema for schema in document.schemas[1:]):
        return  # Its references have other roots than the one that they were followed from.
    # A reference into a union needs its branches to stay where they are.
    movable = not any(re.search("/(any|one)Of/", str(schema.get("$ref"))) for schema in document.schemas)
    for schema in document.schemas:
        if "oneOf" in schema and _require_tag(document, schema) and movable and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        for note in ("discriminator", "deprecated"):  # llguidance takes them for conditions, which bar recursion.
            schema.pop(note, None)
    if any("oneOf" in schema for schema in document.schemas):
        _check_exclusive(document)
    # Closing one part of an allOf would shut out the properties of the others.
    closable = not any("allOf" in schema for schema in document.schemas)
    for schema in document.schemas:
        if "contentSchema" in schema:
            raise UnenforceableError("contentSchema is not supported; describe the value itself, not a string of it")
        for alias in sorted(_BOUNDS.keys() & schema.keys()):
            _add_condition(schema, {_BOUNDS[alias]: schema.pop(alias)})
        if movable and "anyOf" in schema:
            _narrow_exact_number(schema)
        if "uniqueItems" in schema:
            _list_unique_arrays(document, schema)
        if "propertyNames" in schema:
            _restrict_names(document, schema)
        if schema.get("patternProperties"):
            if declared := _declared_names(schema):
                document.spend(len(schema["patternProperties"]) * (len(declared) + _STEPS_PER_MATCHER))
                _drop_spent_patterns(schema, declared)
            elif closable and not schema.keys() & {"$ref", "anyOf", "oneOf"}:
                schema.setdefault("additionalProperties", False)  # pydantic means that every key must match.
    for schema in document.schemas:
        if "format" in schema:
            rewritten = without_format(schema)
            schema.clear()
            schema.update(rewritten)


def _add_condition(schema: Schema, condition: Schema) -> None:
    schema["allOf"] = [*schema.get("allOf", ()), condition]


def _require_tag(document: SchemaDocument, union: Schema) -> bool:
    """Find a property whose value tells the branches apart, and demand it even where it has a default."""
    branches = [document.alternatives(branch) for branch in union["oneOf"]]
    objects = [option for branch in branches for option in branch]
    if not (branches and all(branches)) or not all(
        option.get("type") == "object" and isinstance(option.get("properties"), dict) for option in objects
    ):
        return False
    declared = union["discriminator"].get("propertyName") if isinstance(union.get("discriminator"), dict) else None
    for name in sorted(objects[0]["properties"], key=lambda name: name != declared):
        tags = [_tags(document, branch, name) for branch in branches]
        if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
            for option in objects:
                if name not in option.get("required", ()):
                    option["required"] = [*option.get("required", ()), name]
            return True
    return False


def _tags(document: SchemaDocument, objects: list[Schema], name: str) -> set[Any]:
    tags: set[Any] = set()
    for option in objects:
        values = document.values(option["properties"].get(name))
        if not values or any(isinstance(value, list | dict) for value in values):
            return set()
        tags.update(values)
    return tags


def _check_exclusive(document: SchemaDocument) -> None:
    """Narrowing could part the branches of a oneOf that overlap. So have llguidance judge them widened instead."""
    widened = SchemaDocument(json.loads(json.dumps(document.root)))
    for schema in widened.schemas:
        for keyword in ("format", "pattern", "uniqueItems", "propertyNames"):
            schema.pop(keyword, None)
    if (matcher := _matcher(widened.root)).is_error():
        raise UnenforceableError(failure(matcher))


def _narrow_exact_number(union: Schema) -> None:
    """pydantic's Decimal is a number or a string, and does not give the string's bounds.

    Some releases give it no pattern either. Without bounds it is then the same as `float | str`, whose string stays.
    """
    match union["anyOf"]:
        case [{"type": "number"} as number, {"type": "string", **text}, *rest] if rest in ([], [{"type": "null"}]):
            is_decimal = str(text.get("pattern")).startswith(_DECIMAL_PATTERN_START) if text else len(number) > 1
            if is_decimal:
                union["anyOf"] = [number, *rest]
            if is_decimal or text.get("format") == "fraction":
                if not number.keys() & {"minimum", "exclusiveMinimum"}:
                    number["minimum"] = -_LARGEST_EXACT_NUMBER
                if not number.keys() & {"maximum", "exclusiveMaximum"}:
                    number["maximum"] = _LARGEST_EXACT_NUMBER


def _list_unique_arrays(document: SchemaDocument, array: Schema) -> None:
    """A grammar cannot remember earlier items, so it needs a list of all the arrays: in any order, if they are few."""
    most = array.get("maxItems")
    if array.pop("uniqueItems") is False or most in (0, 1):
        return
    values = None if "prefixItems" in array else document.values(array.get("items"))
    if values and not any(isinstance(value, list | dict) for value in values):
        values = list({(isinstance(value, bool), value): value for value in values}.values())  # 1 is 1.0, but not true.
        sizes = range(array.get("minItems", 0), min(len(values), most or len(values)) + 1)
        for arrange in (itertools.permutations, itertools.combinations):
            every = (list(items) for size in sizes for items in arrange(values, size))
            if len(arrays := list(itertools.islice(every, _MOST_LISTED_ARRAYS + 1))) <= _MOST_LISTED_ARRAYS:
                document.spend(sum(map(len, arrays)))
                others = [{"type": kind} for kind in ("null", "boolean", "number", "string", "object")]
                _add_condition(array, {"anyOf": [{"enum": arrays}, *others]})
                return
    raise UnenforceableError("uniqueItems needs items from a short enum; use a list, and drop its repeats afterwards")


def _restrict_names(document: SchemaDocument, schema: Schema) -> None:
    names = _referenced(document, schema.pop("propertyNames"))
    if isinstance(names, bool):
        if not names:
            _add_condition(schema, {"additionalProperties": False})
        return
    if isinstance(names, dict):
        rules = {keyword: value for keyword, value in names.items() if keyword not in ANNOTATIONS}
        if rules in ({}, {"type": "string"}):
            return
        if (listed := _listed_names(document, rules)) is not None:
            _add_condition(schema, {"properties": dict.fromkeys(listed, True), "additionalProperties": False})
            return
        if rules.pop("type", "string") == "string" and _match_names(schema, without_format(rules)):
            return
    raise UnenforceableError("propertyNames needs just one of an enum, a pattern, a format or bounds on length")


def _referenced(document: SchemaDocument, schema: Any) -> Any:
    return document.target(schema) if isinstance(schema, dict) and schema.keys() - ANNOTATIONS == {"$ref"} else schema


def _listed_names(document: SchemaDocument, rules: Schema) -> list[str] | None:
    names = []
    for written in rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]:
        option = _referenced(document, written)
        if not isinstance(option, dict) or not option.keys() <= {"enum", "const", "type", *ANNOTATIONS}:
            return None
        document.spend(_STEPS_PER_MATCHER)
        if not (values := document.values(option)):
            return None
        # A key is always a string. pydantic lists those of an IntEnum as numbers, and reads them from their digits.
        names += [value if isinstance(value, str) else json.dumps(value) for value in _admitted(option, values)]
    return names


def _match_names(schema: Schema, rules: Schema) -> bool:
    """Say in one pattern which names are allowed, as llguidance cannot intersect two."""
    patterns = schema.get("patternProperties")
    if rules.keys() == {"pattern"} and not patterns:
        pattern = rules["pattern"]
    elif rules.keys() <= {"minLength", "maxLength", "pattern"}:
        given = [*(patterns or ()), *([rules["pattern"]] if "pattern" in rules else ())] or [r"^[\s\S]*$"]
        if len(given) > 1 or not (simple := _ONE_REPEATED_CLASS.fullmatch(given[0])):
            return False
        least = max(rules.get("minLength", 0), int(simple[2] == "+"))
        pattern = f"^{simple[1]}{{{least},{rules.get('maxLength', '')}}}$"
    else:
        return False
    if patterns and _declared_names(schema):
        return False
    value = next(iter(patterns.values())) if patterns else schema.get("additionalProperties", True)
    if declared := _declared_names(schema):
        allowed = set(_admitted({"pattern": pattern}, declared))
        schemas = schema.get("properties", {})
        schema["properties"] = {name: schemas.get(name, value) if name in allowed else False for name in declared}
    # A pattern's schema binds declared names too, so it may leave them fewer values.
    schema |= {"patternProperties": {pattern: value}, "additionalProperties": False}
    return True


def _drop_spent_patterns(schema: Schema, declared: list[str]) -> None:
    """llguidance offers one more key for a pattern even if all its names are declared, and then has none to write."""
    for pattern in list(schema["patternProperties"]):
        if (named := _admitted({"pattern": pattern}, declared)) and not _has_other_names(pattern, named):
            value, properties = schema["patternProperties"].pop(pattern), schema.setdefault("properties", {})
            for name in named:
                properties[name] = {"allOf": [properties[name], value]} if name in properties else value


def _declared_names(schema: Schema) -> list[str]:
    return list(dict.fromkeys([*schema.get("properties", ()), *schema.get("required", ())]))


def _has_other_names(pattern: str, names: list[str]) -> bool:
    others = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: True}}
    matcher = _matcher({"type": "object", "additionalProperties": False, **others})
    return matcher.validate_tokens(list(b'{"')) == 2


def _admitted(schema: Schema, values: Iterable[Any]) -> list[Any]:
    """Ask llguidance, so that a pattern means the same here as in the grammar."""
    if (matcher := _matcher(schema)).is_error():
        raise UnenforceableError(failure(matcher))
    texts = ((value, [*json.dumps(value, ensure_ascii=False).encode(), BYTES.eos_token]) for value in values)
    return [value for value, text in texts if matcher.validate_tokens(text) == len(text)]


def _matcher(schema: Any) -> LLMatcher:
    return start_matcher(BYTES, LLMatcher.grammar_from_json_schema(json.dumps(schema)))
