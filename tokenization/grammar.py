"""Writes llguidance grammars: an output format or tool calls, after any reasoning."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, grammar_from, regex_to_lark

from logitd.errors import InvalidRequestError
from logitd.tokenization.formats import OutputFormat
from logitd.tokenization.markup import CallFormat, Thinking
from logitd.tokenization.tools import Tools

# One spelling of JSON, that of `json.dumps`. Given free white space, a model can write it until the context ends.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The model picks its own tokens for fixed text too. Otherwise each step would tokenise all the fixed text ahead.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"


class GrammarWriter:
    """Collects the rules of one grammar. Each method adds some, and returns the Lark expression that uses them."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []  # Callers' schemas and grammars stay apart, so names cannot clash.

    def finish(self, alternatives: list[str], thinking: Thinking | None) -> str:
        start = f"({' | '.join(alternatives)})"
        if thinking:
            reasoning = f"{self._text_through(thinking.closer)} /\\n{{1,2}}/?"
            start = (
                f"{reasoning} {start}" if thinking.begun else f"({self._write([thinking.opener])} {reasoning})? {start}"
            )
        main = {"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._parts]})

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
            part = _read_part(kind, value)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequestError(f"{param} is not valid: {error!s:.500}", param) from None
        name = f"part_{len(self._parts)}"
        self._parts.append(part | {"name": name})
        return f"@{name}"


def _read_part(kind: str, value: Any) -> dict[str, Any]:
    if kind == "json":
        schema = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        part: dict[str, Any] = json.loads(LLMatcher.grammar_from_json_schema(schema, _JSON_STYLE))["grammars"][0]
        return part
    if kind == "regex":
        return {"lark_grammar": f"start: /{regex_to_lark(value, 'd')}/"}  # With "d", \d means 0 to 9 alone.
    if kind == "choice":
        # One terminal, not a rule of many: the parser bounds the alternatives of a rule, and the lexer does not.
        options = " | ".join(json.dumps(option, ensure_ascii=False) for option in value)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
    return {"lark_grammar": grammar_from("grammar", value)}
