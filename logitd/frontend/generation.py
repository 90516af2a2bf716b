"""A generation job, read as deltas or all at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.engine.request import Request
from logitd.engine.scores import ScoreRows, blank, fitted
from logitd.engine.updates import Update
from logitd.errors import AbortedError
from logitd.frontend.job import Job, Prompt
from logitd.frontend.outputs import CompletionOutput, Logprobs
from logitd.frontend.params import GenerationParams
from logitd.frontend.reporting import Reporting
from logitd.tokenization.chat.reply import ReplyRules
from logitd.tokenization.text import ReplyText


class Source(NamedTuple):
    """Where one choice comes from. The integers are indices of the request's sequences."""

    prompt: Prompt
    sequence: int
    lead: int  # The prompt's first sample, which has the rows of `prompt_logprobs`.
    echo: int  # That one too, unless the echoed rows differ from those.
    routes: int  # That one too, unless the experts are asked for.


class _Choice:
    """One sample's reading state."""

    def __init__(self, source: Source, text: ReplyText, rules: ReplyRules) -> None:
        self.source = source
        self.stream = text.new_stream()
        self.parser = rules.parser()
        self.opened = False
        self.taken = 0  # Tokens.
        self.weight_versions: list[tuple[int, int]] = []
        self.held: list[Update] = []  # Tokens whose text a stop string may yet claim.
        self.experts: list[NDArray[np.int32]] = []


class Generation(Job):
    def __init__(
        self,
        request: Request,
        sources: list[Source],
        text_settings: str,
        params: GenerationParams,
        reporting: Reporting,
        rules: ReplyRules,
        text: ReplyText,
    ) -> None:
        super().__init__(request, {source.lead: source.prompt for source in sources}, text_settings)
        self.params = params
        self.reporting = reporting
        self.n_choices = len(sources)
        # Each choice spells out the echo again, and the prompt's experts.
        self.input_bytes += sum(4 * len(source.prompt.echo.text) for source in sources if source.prompt.echo)
        self.input_bytes += sum(reporting.replay.prompt_bytes(source.prompt.ids) for source in sources)
        self._asked_stop_ids = frozenset(() if params.stop_token_ids is None else map(int, params.stop_token_ids))
        self._choices = [_Choice(source, text, rules) for source in sources]

    def prompt_of(self, output: CompletionOutput) -> Prompt:
        return self._choices[output.index].source.prompt

    def prompt_logprobs(self, output: CompletionOutput) -> Logprobs | None:
        """They go with a choice's first output."""
        if not (output.first and self.reporting.prompt):
            return None
        return self.reporting.prompt_view(self._prompt_rows(self._choices[output.index].source.lead))

    def read(self) -> list[CompletionOutput]:
        """Return what is new, by choice index. A first read after `done` is the whole reply."""
        self.raise_failure()
        outputs = []
        for index, choice in enumerate(self._choices):
            if self._unread[choice.source.sequence] and (choice.opened or self._may_open(index)):
                output = self._read_choice(index)
                news = output.token_ids or output.text or output.reasoning or output.tool_calls
                if news or output.first or output.finish_reason:
                    outputs.append(output)
        self.raise_failure()  # It may have arrived during the read.
        return outputs

    def _may_open(self, index: int) -> bool:
        """Samples open in order, which also means that the first one's prompt rows are there for the rest."""
        if index % self.params.n:
            return self._choices[index - 1].opened
        source = self._choices[index].source
        return bool(self._unread[source.echo] and self._unread[source.routes])

    def _read_choice(self, index: int) -> CompletionOutput:
        choice = self._choices[index]
        updates = self._take(choice.source.sequence)
        tokens = [update for update in updates if update.token_id is not None]
        self._note_versions(choice, tokens)
        reason, cause = updates[-1].finish_reason, updates[-1].cause
        stopped_by = cause if reason == "stop" and isinstance(cause, int | str) else None
        text, offsets = choice.stream.finish(_ids(tokens), stopped_by) if reason else choice.stream.push(_ids(tokens))
        held = choice.held + tokens
        ready, choice.held = held[: len(offsets)], held[len(offsets) :]
        spec, shown = self.request.scores, self.reporting.generated
        wide = np.frombuffer(bytearray().join([update.row for update in ready]), spec.dtype) if spec else None
        rows = fitted(wide, shown) if shown and wide is not None else None

        first, choice.opened = not choice.opened, True
        if echo := choice.source.prompt.echo:
            offsets = [offset + len(echo.text) for offset in offsets]
            if first:
                text, offsets = echo.text + text, echo.offsets + offsets
                if rows is not None:
                    echoed = self._prompt_rows(choice.source.echo)
                    rows = np.concatenate([echoed, rows]) if len(rows) else echoed
        logprobs = None if rows is None else self.reporting.generated_view(rows)
        # The model's own end token is no stop reason, as in vLLM.
        stop_reason = stopped_by if isinstance(stopped_by, str) or stopped_by in self._asked_stop_ids else None
        output = CompletionOutput(index, text, _ids(ready), logprobs, reason, stop_reason)
        output.weight_versions, output.first, output.text_offsets = choice.weight_versions[:], first, offsets
        if spec is not shown and wide is not None:
            self._add_replay(output, choice, wide)
        if choice.parser:
            output.text, output.reasoning, output.tool_calls = choice.parser.feed(text, final=bool(reason))
            output.finish_reason = reason and choice.parser.finish_reason(reason)
        return output

    def _add_replay(self, output: CompletionOutput, choice: _Choice, rows: ScoreRows) -> None:
        replay, source = self.reporting.replay, choice.source
        output.hidden_states = rows["hidden"] if replay.hidden else None
        output.sampling_mask = replay.sampling_mask(rows) if replay.mask else None
        if replay.experts:
            choice.experts.append(rows["experts"].copy())
            if output.finish_reason and (of_prompt := self._openings[source.routes].prompt_rows) is not None:
                output.routed_experts = replay.routed_experts(
                    source.prompt.ids, [of_prompt["experts"], *choice.experts]
                )

    def _note_versions(self, choice: _Choice, tokens: list[Update]) -> None:
        versions = choice.weight_versions
        if tokens and not (versions and versions[-1][1] == tokens[-1].weights.version):
            for place, update in enumerate(tokens, choice.taken):
                if not versions or versions[-1][1] != update.weights.version:
                    versions.append((place, update.weights.version))
        choice.taken += len(tokens)

    def _prompt_rows(self, sequence: int) -> ScoreRows:
        """If the sequence was aborted before it had them, they are blank, unless they were all that it was for."""
        opening, given = self._openings[sequence], self.request.sequences[sequence]
        if opening.prompt_rows is not None:
            return opening.prompt_rows
        if given.max_tokens <= 1:
            raise AbortedError
        assert given.prompt_scores
        blank(rows := np.empty(len(given.prompt), given.prompt_scores.dtype))
        rows["token_id"] = given.prompt.between()
        self._openings[sequence] = opening._replace(prompt_rows=rows)
        return rows


def _ids(updates: list[Update]) -> list[int]:
    return [update.token_id for update in updates if update.token_id is not None]
