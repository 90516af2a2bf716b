"""Decides, for one request, which grammar binds the reply and how its text is split."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.constraint import GrammarCompiler, GrammarConstraint
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.grammar import GrammarWriter
from logitd.tokenization.chat.markup import HERMES, CallFormat, Thinking, find_thinking
from logitd.tokenization.chat.parsing import ReplyParser
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from logitd.tokenization.chat.tools import Tools


@dataclass(frozen=True, slots=True)
class ReplyRules:
    stop_ids: frozenset[int]
    keep: frozenset[int]  # Special tokens that the parser must see.
    new_constraint: Callable[[], GrammarConstraint] | None  # Makes one for each sequence.
    parser: Callable[[], ReplyParser | None]  # Makes one for each choice; None where all text is content.


class RuleMaker:
    """Safe to share between threads. Its methods block while a grammar compiles."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiler = GrammarCompiler(tokenizer)
        self._special_ids = {text: i for text, i in tokenizer.added_ids.items() if i in tokenizer.special_ids}

    def completion(self, output_format: OutputFormat | None, stop_ids: Collection[int]) -> ReplyRules:
        return self._rules(output_format, None, None, stop_ids)

    def chat(
        self, turn: str, output_format: OutputFormat | None, tools: Tools | None, stop_ids: Collection[int]
    ) -> ReplyRules:
        """`turn` is what the prompt holds of the reply."""
        template = self._tokenizer.chat.choose(tools.definitions if tools else None)
        thinking = find_thinking(*template.thinking_tags, turn) if template and template.thinking_tags else None
        return self._rules(output_format, tools if tools and tools.functions else None, thinking, stop_ids)

    def _rules(
        self, wanted: OutputFormat | None, tools: Tools | None, thinking: Thinking | None, stop_ids: Collection[int]
    ) -> ReplyRules:
        tokenizer, template = self._tokenizer, self._tokenizer.chat.with_tools
        form = ((template and template.call_format) or HERMES) if tools else None
        names = {function.name for function in tools.functions} if tools else ()
        markers = [*(form.markers if form else ()), *(thinking[:2] if thinking else ())]
        keep = frozenset(self._special_ids[marker] for marker in markers if marker in self._special_ids)

        def parser() -> ReplyParser | None:
            return ReplyParser(thinking, form, names) if thinking or form else None

        writer = GrammarWriter(self._special_ids)
        alternatives = []
        if wanted:
            alternatives.append(writer.output(wanted))
            if tools or thinking:  # Alone first, so that its faults are found now and under its own name.
                self._compiler.compile(writer.finish(alternatives, None), wanted.param)
        if tools and form:
            alternatives = _with_calls(writer, alternatives, form, tools)
        if not alternatives:
            return ReplyRules(frozenset(stop_ids), keep, None, parser)

        param = wanted.param if wanted and not tools else "tools"
        start = self._compiler.compile(writer.finish(alternatives, thinking), param)
        # A complete grammar must be able to end the reply, even under `ignore_eos`.
        ends = frozenset(i for i in (*stop_ids, tokenizer.eos_token_id) if i is not None)
        if not ends:
            raise InvalidRequestError(f"{param} needs stop_token_ids, because this model has no end token.", param)
        return ReplyRules(ends, keep, lambda: GrammarConstraint(start, tokenizer.vocab_size, ends, param), parser)


def _with_calls(writer: GrammarWriter, answers: list[str], form: CallFormat, tools: Tools) -> list[str]:
    """Return what a reply may be, given the forms that an answer without calls may take; nothing if it is free."""
    if tools.required:
        return [writer.calls(form, tools)]
    if answers:
        return [*answers, writer.calls(form, tools)]
    if not tools.parallel or any(function.strict for function in tools.functions):
        return [writer.text_without_calls(form), writer.calls(form, tools, after_text=True)]
    return []
