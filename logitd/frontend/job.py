"""A request in flight: its tasks, and the way their updates reach it."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from logitd.engine.task import Task, Update
from logitd.errors import EngineError, InvalidRequestError
from logitd.tokenization.text import TextPiece

if TYPE_CHECKING:
    from logitd.engine.engine import Engine

Deliver = Callable[[list[Update]], None]


class Prompt:
    """One input as the model sees it."""

    def __init__(self, token_ids: list[int], decode: Callable[[list[int]], str], echo: TextPiece | None = None) -> None:
        self.token_ids = token_ids
        self.echo = echo  # The prompt as it was sent, and where each token starts in it.
        self._decode = decode

    @cached_property
    def text(self) -> str:
        return self._decode(self.token_ids)


class Job:
    """`absorb` runs on one thread. One reader at a time may work beside it, on any thread."""

    def __init__(self, engine: "Engine") -> None:
        self.prompts: list[Prompt] = []
        self.tasks: list[Task] = []
        self.waiter: Any = None  # The driver's own handle, such as the event that it waits on.
        self.entries = 0  # The most logprob entries that the reply can hold.
        self.prompt_bytes = 0  # Of the prompt rows that the engine will fill.
        self.completion_tokens = 0
        self._engine = engine
        self._unread: dict[Task, list[Update]] = {}
        self._unfinished: set[Task] = set()
        self._lead_tasks: list[Task] = []  # The first task of each prompt.
        self._error: Exception | None = None
        self._made_bytes = self._read_bytes = 0  # Two counters, so that each has one writing thread.

    def add_task(self, prompt: Prompt, **fields: Any) -> Task:
        task = Task(prompt.token_ids, absorb, **fields)  # type: ignore[arg-type]  # `start` sets `deliver`.
        if not self.prompts or self.prompts[-1] is not prompt:
            self.prompts.append(prompt)
            self._lead_tasks.append(task)
        if task.prompt_scores:
            self.prompt_bytes += (len(task.prompt) - task.score_from) * task.prompt_scores.dtype.itemsize
        self.tasks.append(task)
        self._unread[task] = []
        self._unfinished.add(task)
        return task

    def start(self, deliver: Deliver, tenant: str = "") -> None:
        """Submit the tasks. `deliver` must get each step's updates to `absorb`; tenants share no cached work."""
        for task in self.tasks:
            task.deliver, task.owner = deliver, self
            if tenant:
                task.cache_salt = f"{len(tenant)}:{tenant}{task.cache_salt}"
        self._engine.submit(self.tasks)

    def abort(self) -> None:
        if running := [task for task in self.tasks if task.owner is self]:
            self._engine.abort(running)

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def prompt_tokens(self) -> int:
        return sum(len(task.prompt) for task in self._lead_tasks)

    @property
    def cached_tokens(self) -> int:
        return sum(task.cached_tokens for task in self._lead_tasks)

    @property
    def held_bytes(self) -> int:
        """The prompt rows, and the generated rows that wait to be read."""
        return self.prompt_bytes + self._made_bytes - self._read_bytes

    def _receive(self, update: Update) -> None:
        task = update.task
        self.completion_tokens += update.token_id is not None
        self._made_bytes += len(update.row)
        if update.finish_reason is None:
            self._unread[task].append(update)
            return
        if update.finish_reason == "error" and self._error is None:
            self._error = task.error or EngineError("no cause was given")
            self.abort()
        task.owner = None  # Without this cycle a dropped job frees its arrays at once.
        self._unread[task].append(update)
        self._unfinished.discard(task)

    def _take(self, task: Task) -> list[Update]:
        unread = self._unread[task]
        updates = unread[:]
        del unread[: len(updates)]  # `absorb` may have appended since the copy.
        self._read_bytes += sum(len(update.row) for update in updates)
        return updates

    def raise_failure(self) -> None:
        if isinstance(self._error, InvalidRequestError):  # Such as bans that leave no token to draw.
            raise self._error
        if self._error:
            raise EngineError(f"the engine failed on this request: {self._error}") from self._error


def absorb(updates: list[Update]) -> list[Job]:
    """Hand one step's updates to their jobs, and return those jobs. No text or array work happens here."""
    jobs: dict[Job, None] = {}
    for update in updates:
        job = update.task.owner
        job._receive(update)
        jobs[job] = None
    return list(jobs)
