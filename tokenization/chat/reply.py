"""Decides, for one request, which grammar binds the reply and how its text is split."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.budget import Budget, BudgetConstraint
from logitd.tokenization.chat.channels import ChannelParser, channel_grammar, open_header
from logitd.tokenization.chat.constraint import GrammarCompiler, GrammarConstraint
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.grammar import GrammarWriter
from logitd.tokenization.chat.markup import HARMONY, HERMES
from logitd.tokenization.chat.parsing import ReplyParser
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from logitd.tokenization.chat.tools import Tools


@dataclass(frozen=True, slots=True)
class ReplyRules:
    stop_ids: frozenset[int]
    keep: frozenset[int]  # Special tokens that the parser must see.
    new_constraint: Callable[[], GrammarConstraint] | None  # Makes one for each sequence.
    parser: Callable[[], ReplyParser | None]  # Makes one for each choice; None where all text is content.
    budget: Callable[[GrammarConstraint | None], BudgetConstraint] | None = None  # Wraps a sequence's grammar.

    @property
    def constraint_maker(self) -> Callable[[], GrammarConstraint | BudgetConstraint] | None:
        budget, grammar = self.budget, self.new_constraint
        return (lambda: budget(grammar() if grammar else None)) if budget else grammar


class RuleMaker:
    """Safe to share between threads. Its methods block while a grammar compiles."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiler = GrammarCompiler(tokenizer)
        self._special_ids = {text: i for text, i in tokenizer.added_ids.items() if i in tokenizer.special_ids}

    def completion(self, output_format: OutputFormat | None, stop_ids: Collection[int]) -> ReplyRules:
        return self._rules(output_format, None, stop_ids, (), lambda: None, lambda _, answer: answer or "")

    def chat(
        self, turn: str, output_format: OutputFormat | None, tools: Tools | None, stop_ids: Collection[int]
    ) -> ReplyRules:
        """`turn` is what the prompt holds of the reply."""
        template = self._tokenizer.chat.choose(tools.definitions if tools else None)
        tools = tools if tools and tools.functions else None
        if template and template.has_channels and (not tools or template.call_format is HARMONY):
            header = open_header(turn)
            grammar = partial(channel_grammar, header=header, tools=tools)
            parser = partial(ChannelParser, header, tools)
            return self._rules(output_format, tools, stop_ids, HARMONY.markers, parser, grammar)
        thinking = template.thinking.after(turn) if template and template.thinking else None
        if not (thinking or tools):
            return self.completion(output_format, stop_ids)
        form = (template and template.call_format) or HERMES
        markers = [*(form.markers if tools else ()), *(thinking.markers if thinking else ())]
        return self._rules(
            output_format,
            tools,
            stop_ids,
            markers,
            partial(ReplyParser, thinking, form if tools else None, tools),
            lambda writer, answer: writer.reply(thinking, answer, form, tools),
        )

    def with_budget(self, rules: ReplyRules, tokens: int, turns: list[str], tools: Tools | None) -> ReplyRules:
        """`turns` has what each prompt holds of its reply."""
        budget, *others = (self._budget(tokens, turn, tools) for turn in turns)
        if any(other != budget for other in others):
            message = "with thinking_token_budget, all prompts must leave their reasoning open, or closed, or unbegun"
            raise InvalidRequestError(message, "thinking_token_budget")
        return (
            replace(rules, budget=partial(BudgetConstraint, budget, self._tokenizer.token_bytes)) if budget else rules
        )

    def _budget(self, tokens: int, turn: str, tools: Tools | None) -> Budget | None:
        """None if the prompt has ended the reasoning."""
        template = self._tokenizer.chat.choose(tools.definitions if tools else None)

        def ids(text: str) -> list[int]:
            return self._tokenizer.mid_text.encode([text])[0][0]

        if template and template.has_channels:
            begun, opener = "analysis" in (open_header(turn) or ""), rb"<\|channel\|>analysis<\|message\|>"
            closing = "<|end|><|start|>assistant" + ("" if tools else "<|channel|>final<|message|>")
            return Budget(tokens, begun, re.compile(opener), False, b"<|end|>", ids(closing))
        if not (template and template.thinking):
            message = "thinking_token_budget needs a chat template that marks reasoning, and this model's does not"
            raise InvalidRequestError(message, "thinking_token_budget")
        if not (thinking := template.thinking.after(turn)) or thinking.ended:
            return None
        opener = rb"\A\s*" + re.escape(thinking.opener.encode())
        return Budget(tokens, thinking.begun, re.compile(opener), True, thinking.closer.encode(), ids(thinking.closer))

    def _rules(
        self,
        wanted: OutputFormat | None,
        tools: Tools | None,
        stop_ids: Collection[int],
        markers: Collection[str],
        parser: Callable[[], ReplyParser | None],
        around: Callable[[GrammarWriter, str | None], str],
    ) -> ReplyRules:
        """`around` writes the grammar of a whole reply, given that of its answer."""
        tokenizer = self._tokenizer
        marker_ids = {marker: self._special_ids.get(marker) for marker in markers}
        keep = frozenset(i for i in marker_ids.values() if i is not None)
        if not (wanted or (tools and tools.need_grammar)):
            return ReplyRules(frozenset(stop_ids), keep, None, parser)

        writer = GrammarWriter(marker_ids)
        answer = writer.output(wanted) if wanted else None
        if wanted and answer and (tools or markers):
            # Alone first, so that its faults are found now and under its own name.
            self._compiler.compile(writer.finish(answer), wanted.param)
        param = wanted.param if wanted and not tools else "tools"
        start = self._compiler.compile(writer.finish(around(writer, answer)), param)
        # A complete grammar must be able to end the reply, even under `ignore_eos`.
        ends = frozenset(i for i in (*stop_ids, tokenizer.eos_token_id) if i is not None)
        if not ends:
            raise InvalidRequestError(f"{param} needs stop_token_ids, because this model has no end token.", param)
        return ReplyRules(ends, keep, lambda: GrammarConstraint(start, tokenizer.vocab_size, ends, param), parser)
