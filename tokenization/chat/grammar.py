"""Writes llguidance grammars: an output format or tool calls, after any reasoning."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, grammar_from, regex_to_lark

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.markup import CallFormat, Thinking
from logitd.tokenization.chat.narrowing import narrow
from logitd.tokenization.chat.rehearsal import may_be_costly
from logitd.tokenization.chat.schema_document import SchemaDocument, UnenforceableError
from logitd.tokenization.chat.tools import Tools

CACHED_GRAMMARS = 32
_MAX_CHARACTERS = 400_000

# One spelling of JSON, that of `json.dumps`. Given free white space, a model can write it until the context ends.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The model picks its own tokens for fixed text too. Otherwise each step would tokenise all the fixed text ahead.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"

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
    """Collects the rules of one grammar. Each method adds some, and returns the Lark expression that uses them."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._rules: list[str] = []
        self._parts: list[_Part] = []  # Callers' schemas and grammars stay apart, so names cannot clash.
        self._doubtful: list[str] = []

    def finish(self, alternatives: list[str], thinking: Thinking | None) -> Grammar:
        start = f"({' | '.join(alternatives)})"
        if thinking:
            reasoning = f"{self._text_through(thinking.closer)} /\\n{{1,2}}/?"
            start = (
                f"{reasoning} {start}" if thinking.begun else f"({self._write([thinking.opener])} {reasoning})? {start}"
            )
        main = {"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *self._rules])}
        return Grammar(_joined(main, *self._parts), tuple(dict.fromkeys(self._doubtful)))

    def output(self, wanted: OutputFormat) -> str:
        return self._part(wanted.kind, wanted.value, wanted.param)

    def calls(self, form: CallFormat, tools: Tools, *, after_text: bool = False) -> str:
        """One or more calls; with `after_text`, after any text if the format has room for that."""
        options = []
        for function in tools.functions:
            head = self._write(function.name if piece == "NAME" else piece for piece in form.written_head)
            schema = function.schema if tools.required or function.strict else {"type": "object"}
            options.append(f"{head} {self._part('json', schema, 'tools')} {self._write(form.written_tail)}")
        call = self._rule(" | ".join(options))
        opener = self._text_through(form.opener) if after_text and form.opener else self._write([form.opener])
        more = f"({self._write(form.written_separator)} {call})*" if tools.parallel and form.written_separator else ""
        return f"{opener} {self._write(form.written_lead)} {call} {more} {self._write(form.written_closer)}"

    def text_without_calls(self, form: CallFormat) -> str:
        # Where there is an opener, the lazy rule of `_text_through` takes the text over as soon as it appears.
        return _ANY_TEXT if form.opener else r"/\s*[^{\s](?s:.*)/"

    def _text_through(self, marker: str) -> str:
        if marker in self._special_ids:
            return f"{_ANY_TEXT} {self._write([marker])}"
        return self._rule(f"{_ANY_TEXT} {self._write([marker])}", "[lazy]")

    def _write(self, pieces: Iterable[str]) -> str:
        return " ".join(
            f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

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
    """Return the part, and the pieces of it that are worth a rehearsal."""
    if kind == "json":
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        check_length(text, param)
        return _read_schema(text)
    if kind == "regex":
        part = {"lark_grammar": f"start: /{regex_to_lark(value, 'd')}/"}  # With "d", \d means 0 to 9 alone.
        return part, [part] if may_be_costly(value) else []
    if kind == "choice":
        # One terminal, not a rule of many: the parser bounds the alternatives of a rule, and the lexer does not.
        options = " | ".join(json.dumps(option, ensure_ascii=False) for option in value)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}, []
    part = {"lark_grammar": grammar_from("grammar", value)}
    return part, [part]


@functools.lru_cache(CACHED_GRAMMARS)
def _read_schema(text: str) -> tuple[_Part, list[_Part]]:
    document = SchemaDocument(json.loads(text))
    # Each alone, because a short walk through the whole schema would seldom reach it.
    doubtful = [
        _schema_part({"type": "string", "pattern": pattern})
        for schema in document.schemas
        for pattern in (schema.get("pattern"), *schema.get("patternProperties", ()))
        if isinstance(pattern, str) and may_be_costly(pattern)
    ]
    narrow(document)
    return _schema_part(document.root), doubtful


def _schema_part(schema: Any) -> _Part:
    part: _Part = json.loads(LLMatcher.grammar_from_json_schema(json.dumps(schema), _JSON_STYLE))["grammars"][0]
    return part
