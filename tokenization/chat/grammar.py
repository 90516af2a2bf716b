"""Writes llguidance grammars: an output format or tool calls, after any reasoning."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, grammar_from

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.argument_grammar import argument_grammar
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.lark import ANY_TEXT, JSON_STYLE, LarkRules, containing, literal, pattern
from logitd.tokenization.chat.markup import CallFormat, Tags, Thinking
from logitd.tokenization.chat.matcher import BYTES, failure, start_matcher
from logitd.tokenization.chat.narrowing import narrow
from logitd.tokenization.chat.schema_document import SchemaDocument, UnenforceableError
from logitd.tokenization.chat.tools import Function, Tools
from logitd.tokenization.chat.walks import may_be_costly

CACHED_GRAMMARS = 32
_CACHED_SCHEMAS = 256  # Each of a request's tools has one.
_MAX_CHARACTERS = 400_000

# The model picks its own tokens for fixed text too. Otherwise each step would tokenise all the fixed text ahead.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LINE_BREAKS = r"/\n{1,2}/?"

_Part = dict[str, Any]


class Grammar(NamedTuple):
    text: str
    doubtful: tuple[str, ...]  # Pieces that might fail in mid-reply, each as a grammar of its own.


def check_length(text: str, param: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise InvalidRequestError(f"{param} makes a grammar of over {_MAX_CHARACTERS} characters.", param)


def unenforceable(reason: str, param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} cannot be enforced: {reason:.500}", param)


class GrammarWriter:
    """Writes one grammar. Each method adds to it, and returns the Lark expression that uses what it added."""

    def __init__(self, markers: Mapping[str, int | None]) -> None:
        self.rules = LarkRules(markers)
        self._parts: list[_Part] = []  # Callers' schemas and grammars stay apart, so names cannot clash.
        self._doubtful: list[str] = []

    def finish(self, start: str) -> Grammar:
        main = {"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *self.rules.lines])}
        return Grammar(_joined(main, *self._parts), tuple(dict.fromkeys(self._doubtful)))

    def reply(self, thinking: Thinking | None, answer: str | None, form: CallFormat, tools: Tools | None) -> str:
        """Any reasoning, and then calls or an answer. `answer` binds that, and None leaves it free."""
        if tools is None:
            forms = [answer]
        elif tools.required:
            forms = [self._calls(form, tools, self.rules.text(form.opener))]
        elif answer:
            forms = [answer, self._calls(form, tools, self.rules.text(form.opener))]
        elif form.opener:
            text = (
                self.rules.terminal(f"{ANY_TEXT} & ~{containing([form.head_start])}") if form.head_start else ANY_TEXT
            )
            # The lazy rule of `text_through` takes the text over as soon as the opener appears.
            forms = [text, self._calls(form, tools, self.rules.text_through(form.opener, text))]
        else:
            forms = [r"/\s*[^{\s](?s:.*)/", self._calls(form, tools, "")]
        return f"{self._reasoning(thinking) if thinking else ''} ({' | '.join(filter(None, forms))})"

    def output(self, wanted: OutputFormat) -> str:
        return self._part(wanted.kind, wanted.value, wanted.param)

    def arguments(self, form: CallFormat, function: Function, tools: Tools) -> str:
        schema = function.schema if tools.required or function.strict else {"type": "object"}
        if form.arguments == "json":
            return self._part("json", schema, "tools")
        tags = form.arguments if isinstance(form.arguments, Tags) else None
        return self._part("arguments", (schema, tags, tuple(self.rules.markers.items())), "tools")

    def _reasoning(self, thinking: Thinking) -> str:
        if thinking.ended:
            return _LINE_BREAKS
        rest = f"{self.rules.text_through(thinking.closer)} {_LINE_BREAKS}"
        indent = f"{literal(thinking.indent)}?" if thinking.indent else ""
        return rest if thinking.begun else f"({indent} {self.rules.text(thinking.opener)} {rest})?"

    def _calls(self, form: CallFormat, tools: Tools, opener: str) -> str:
        text = self.rules.text
        call = self.rules.rule(
            " | ".join(
                f"{text(form.written_head.replace('NAME', function.name))} {self.arguments(form, function, tools)} "
                f"{text(form.written_tail)}"
                for function in tools.functions
            )
        )
        more = (
            f"({text(form.written_separator)} {call})*" if tools.parallel and form.written_separator is not None else ""
        )
        return f"{opener} {text(form.written_lead)} {call} {more} {text(form.written_closer)}"

    def _part(self, kind: str, value: Any, param: str) -> str:
        try:
            part, doubtful = _read_part(kind, value, param)
        except UnenforceableError as error:
            raise unenforceable(str(error), param) from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidRequestError(f"{param} is not valid: {error!s:.500}", param) from None
        name = f"part_{len(self._parts)}"
        self._parts.append(part | {"name": name})
        self._doubtful += map(_joined, doubtful)
        return f"@{name}"


def _joined(*parts: _Part) -> str:
    return json.dumps({"grammars": parts})


def _read_part(kind: str, value: Any, param: str) -> tuple[_Part, list[_Part]]:
    """Return the part, and the pieces of it that are worth walking through first."""
    if kind == "json":
        return _read_schema(_schema_text(value, param))
    if kind == "arguments":
        schema, tags, markers = value
        return _read_arguments(_schema_text(schema, param), tags, markers)
    if kind == "regex":
        part = {"lark_grammar": f"start: {pattern(value, 'd')}"}
        return part, [part] if may_be_costly(value) else []
    if kind == "choice":
        # One terminal, not a rule of many: the parser bounds the alternatives of a rule, and the lexer does not.
        options = " | ".join(map(literal, value))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}, []
    part = {"lark_grammar": grammar_from("grammar", value)}
    return part, [part]


def _schema_text(schema: Any, param: str) -> str:
    text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    check_length(text, param)
    return text


@functools.lru_cache(_CACHED_SCHEMAS)
def _read_arguments(
    text: str, tags: Tags | None, markers: tuple[tuple[str, int | None], ...]
) -> tuple[_Part, list[_Part]]:
    # As JSON first, so that llguidance names any keyword that is faulty or that it cannot enforce.
    as_json, doubtful = _read_schema(text)
    if (matcher := start_matcher(BYTES, _joined(as_json))).is_error():
        raise UnenforceableError(failure(matcher))
    return {"lark_grammar": argument_grammar(json.loads(text), tags, dict(markers))}, doubtful


@functools.lru_cache(_CACHED_SCHEMAS)
def _read_schema(text: str) -> tuple[_Part, list[_Part]]:
    document = SchemaDocument(json.loads(text))
    # Each alone, because a short walk through the whole schema would seldom reach it.
    doubtful = [
        _schema_part({"type": "string", "pattern": given})
        for schema in document.schemas
        for given in (schema.get("pattern"), *schema.get("patternProperties", ()))
        if isinstance(given, str) and may_be_costly(given)
    ]
    narrow(document)
    return _schema_part(document.root), doubtful


def _schema_part(schema: Any) -> _Part:
    part: _Part = json.loads(LLMatcher.grammar_from_json_schema(json.dumps(schema), JSON_STYLE))["grammars"][0]
    return part
