"""A generation request in flight, read as deltas or all at once."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from logitd.engine.scores import ScoreRows, blank
from logitd.engine.task import Task, Update
from logitd.frontend.job import Job, Prompt
from logitd.frontend.params import GenerationParams
from logitd.frontend.reporting import Reporting
from logitd.tokenization.chat.parsing import ToolCallDelta
from logitd.tokenization.chat.reply import ReplyRules
from logitd.tokenization.text import TextStream
from logitd.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from logitd.engine.engine import Engine


@dataclass(slots=True)
class Output:
    """What one choice has gained since it was last read."""

    index: int
    prompt: Prompt
    first: bool
    text: str
    token_ids: list[int]  # Generated tokens only, while `text`, `rows` and `text_offsets` start with any echo.
    rows: ScoreRows | None
    text_offsets: list[int]
    weight_versions: list[tuple[int, int]]
    prompt_rows: ScoreRows | None = None  # Only when `first`.
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _Choice:
    """One sample's reading state."""

    def __init__(self, task: Task, prompt: Prompt, stream: TextStream, plan: ReplyRules) -> None:
        self.task = task
        self.prompt = prompt
        self.stream = stream
        self.parser = plan.parser()
        self.opened = False
        self.echo_length = 0
        self.held: list[Update] = []  # Tokens whose text a stop string may yet claim.


class Generation(Job):
    def __init__(
        self, engine: "Engine", tokenizer: Tokenizer, params: GenerationParams, reporting: Reporting, plan: ReplyRules
    ) -> None:
        super().__init__(engine)
        self.params = params
        self.selected = reporting.selected_ids is not None
        self.entropy = params.return_entropy
        # A special token in a stop string has to be seen, though the text skips it.
        self._hidden_ids = tokenizer.specials_in(params.stop if params.skip_special_tokens else []) - plan.keep
        self.text_table = tokenizer.text_table(params.skip_special_tokens, keep=plan.keep | self._hidden_ids)
        self._reporting = reporting
        self._plan = plan
        self._asked_stop_ids = frozenset(() if params.stop_token_ids is None else map(int, params.stop_token_ids))
        self._choices: list[_Choice] = []
        self._echo_tasks: dict[Prompt, Task] = {}  # Only where the first sample cannot carry the echoed rows.
        self._prompt_rows: dict[Task, ScoreRows] = {}

    @property
    def n_choices(self) -> int:
        return len(self._choices)

    def add_choice(self, task: Task) -> None:
        include_stop = self.params.include_stop_str_in_output
        stream = TextStream(self.text_table, self.params.stop, include_stop=include_stop, hidden=self._hidden_ids)
        self._choices.append(_Choice(task, self.prompts[-1], stream, self._plan))

    def add_echo(self, task: Task) -> None:
        self._echo_tasks[self.prompts[-1]] = task

    def read(self) -> list[Output]:
        """Return what is new, by choice index. A first read after `done` is the whole reply."""
        self.raise_failure()
        outputs = []
        for index, choice in enumerate(self._choices):
            if self._unread[choice.task] and (choice.opened or self._may_open(index)):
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
        echo = self._echo_tasks.get(self._choices[index].prompt)
        return echo is None or bool(self._unread[echo])

    def _read_choice(self, index: int) -> Output:
        choice = self._choices[index]
        task, updates = choice.task, self._take(choice.task)
        last = updates[-1]
        tokens = [update for update in updates if update.token_id is not None]
        ids = _ids(tokens)
        text, offsets = choice.stream.finish(ids, last.stop_reason) if last.finish_reason else choice.stream.push(ids)
        held = choice.held + tokens
        ready, choice.held = held[: len(offsets)], held[len(offsets) :]

        rows = np.frombuffer(bytearray().join([u.row for u in ready]), task.scores.dtype) if task.scores else None
        token_ids = _ids(ready)
        offsets = [offset + choice.echo_length for offset in offsets] if choice.echo_length else offsets
        output = Output(
            index, choice.prompt, not choice.opened, text, token_ids, rows, offsets, task.weight_versions[:]
        )
        if output.first:
            self._open(choice, output, updates[0])
        if output.rows is not None:
            output.rows = self._reporting.shown(output.rows)
        if choice.parser:
            output.text, output.reasoning, output.tool_calls = choice.parser.feed(text, final=bool(last.finish_reason))
        if reason := last.finish_reason:
            output.finish_reason = choice.parser.finish_reason(reason) if choice.parser else reason
            # The model's own end token is no stop reason, as in vLLM.
            asked = isinstance(last.stop_reason, str) or last.stop_reason in self._asked_stop_ids
            output.stop_reason = last.stop_reason if asked else None
        return output

    def _open(self, choice: _Choice, output: Output, first_update: Update) -> None:
        choice.opened = True
        lead = self._choices[output.index - output.index % self.params.n].task
        echo = self._echo_tasks.get(choice.prompt, lead)
        if choice.task is lead:
            self._keep_prompt_rows(first_update)
            if echo is not lead:
                self._keep_prompt_rows(self._unread[echo][0])
        if self._reporting.prompt:
            output.prompt_rows = self._prompt_rows[lead]
        if choice.prompt.echo:
            text, offsets = choice.prompt.echo
            choice.echo_length = len(text)
            output.text = text + output.text
            output.text_offsets = offsets + [offset + len(text) for offset in output.text_offsets]
            if output.rows is not None:
                echoed = self._prompt_rows[echo]
                output.rows = np.concatenate([echoed, output.rows]) if len(output.rows) else echoed

    def _keep_prompt_rows(self, first_update: Update) -> None:
        task = first_update.task
        if task.prompt_scores is None:
            return
        rows = task.prompt_rows
        if rows is None or (first_update.finish_reason == "abort" and first_update.token_id is None):
            rows = np.empty(len(task.prompt), task.prompt_scores.dtype)
            blank(rows)
            rows["token_id"] = task.prompt
        self._prompt_rows[task] = rows


def _ids(updates: list[Update]) -> list[int]:
    return [update.token_id for update in updates if update.token_id is not None]
