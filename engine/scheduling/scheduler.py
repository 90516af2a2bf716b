"""Decides what each step computes, under one token budget, and applies its results. It sees only integers."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np

from logitd.engine.cache.prefix_tree import PrefixTree, Slots, root_of
from logitd.engine.cache.score_cache import ScoreCache
from logitd.engine.head_planner import HeadPlanner
from logitd.engine.lanes import Lanes
from logitd.engine.plan import Plan
from logitd.engine.scores import ScoreSpec
from logitd.engine.sequence import Sequence
from logitd.engine.task import EngineStats, Task, Update
from logitd.errors import LogitdError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    vocab_size: int
    max_model_len: int
    sequences: int
    batched_tokens: int  # A row of the model and a prompt row of the head each count as one.
    cache_slots: int  # At least max_model_len, so the oldest sequence can always finish.


class Scheduler:
    """`plan` may run once more before the last plan's `commit`, so that the device never waits for the host."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.capacity = capacity
        self.tree = PrefixTree(capacity.cache_slots)
        self.weight_version = 0
        self.updates: list[Update] = []  # For the engine to take and deliver.
        self._scores = ScoreCache(capacity.cache_slots, capacity.vocab_size)
        self._lanes = Lanes(capacity.sequences, capacity.max_model_len, self.tree, self._scores, prefix_caching)
        self._private_roots = None if prefix_caching else count()
        self._sequences: dict[Task, Sequence] = {}
        self._waiting: deque[Sequence] = deque()  # Oldest first; finished ones are dropped on reaching the front.
        self._running: dict[Sequence, None] = {}  # An ordered set, oldest first.
        self._totals = Counter[str]()

    @property
    def tasks(self) -> list[Task]:
        return list(self._sequences)

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def needs_results(self) -> bool:
        """Whether the next plan depends on tokens that are still on the device."""
        return any(sequence.shaper and sequence.shaper.needs_history for sequence in self._running)

    def stats(self, held_back: int) -> EngineStats:
        tree, running = self.tree, len(self._running)
        waiting = held_back + len(self._sequences) - running
        return EngineStats(waiting, running, tree.capacity, tree.held, tree.available - tree.free, **self._totals)

    def add(self, tasks: list[Task]) -> None:
        # Without prefix caching, only tasks that were submitted together share their work.
        private = "" if self._private_roots is None else f"{next(self._private_roots)} "
        for task in tasks:
            sequence = Sequence(task, root_of(private + task.cache_salt), self.capacity.vocab_size)
            self._sequences[task] = sequence
            self._waiting.append(sequence)

    def abort(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if sequence := self._sequences.get(task):
                self._emit(sequence, Update(task, None, b"", "abort"))
        if self.idle:
            self._waiting.clear()  # No plan will come to drop them, and a task can hold large results.

    def plan(self) -> Plan | None:
        """Serve decoding sequences, then the rest from the oldest, then newcomers."""
        plan = Plan()
        head = HeadPlanner(plan, self._lanes, self._scores)
        failures: list[tuple[Sequence, Exception]] = []
        budget = self.capacity.batched_tokens
        if decoding := self._make_room_to_decode():
            plan.decode_lanes, plan.decode_positions, plan.decode_slots = self._lanes.extend_decoding(decoding)
            plan.sequences += decoding
            budget -= len(decoding)
        for sequence in decoding:
            try:
                head.draw(sequence)
            except Exception as error:
                failures.append((sequence, error))
        behind = deque(sequence for sequence in self._running if not (sequence.decoding or sequence.closing))
        while budget > 0 and (turn := self._next_turn(behind)):
            try:
                budget = self._advance(*turn, plan, head, budget)
            except Exception as error:
                failures.append((turn[0], error))
        head.finish()
        # Only now may slots be released: a slot must not be handed out twice within one plan.
        for sequence, failure in failures:
            self._fail(sequence, failure)
        if not plan.sequences:
            return None
        head_rows = sum(len(job.slots) for job in plan.jobs)
        self._totals.update(steps=1, forward_rows=plan.forward_rows, head_rows=head_rows)
        return plan

    def commit(self, plan: Plan) -> None:
        """Apply a plan whose jobs have been filled."""
        for keys, rows in plan.cache_writes:
            self._scores.write(keys, rows)
        for keys, rows in plan.cache_reads:
            self._scores.read(keys, rows)
        for sequences, job in plan.drawn:
            records, size = (b"", 0) if job.out is None else (job.out.tobytes(), job.out.itemsize)
            for index, (sequence, token_id) in enumerate(zip(sequences, job.token_ids.tolist(), strict=True)):
                sequence.unread -= 1
                self._accept(sequence, token_id, records[index * size : (index + 1) * size])
        for sequence, best in plan.closing:
            if best is not None:
                spec = sequence.task.scores
                rows = np.empty(1, (spec or ScoreSpec()).dtype)
                self._scores.read(best, rows)
                self._accept(sequence, int(rows["token_id"][0]), rows.tobytes() if spec else b"")
            elif not sequence.finished:
                self._emit(sequence, Update(sequence.task, None, b"", "length"))

    def restart(self) -> None:
        """Drop all cached and planned work. Unfinished sequences keep their tokens, and are computed again."""
        for sequence in reversed(list(self._running)):
            self._requeue(sequence)
        for sequence in self._waiting:
            sequence.rewind()
        self.tree.evict(self.tree.capacity)

    def recover(self, plans: list[Plan], error: Exception) -> None:
        """After a failed step, retry its sequences one suspect at a time, so that only the culprit fails."""
        involved = {sequence for plan in plans for sequence in plan.sequences if not sequence.finished}
        culprits = [sequence for sequence in involved if sequence.suspect or len(involved) == 1]
        self.restart()
        for sequence in culprits:
            self._fail(sequence, error)
        for sequence in () if culprits else involved:
            sequence.suspect = True

    def _make_room_to_decode(self) -> list[Sequence]:
        decoding = [sequence for sequence in self._running if sequence.decoding and not sequence.closing]
        del decoding[self.capacity.batched_tokens :]
        while len(decoding) > self.tree.available:
            youngest = next(reversed(self._running))
            if youngest.closing:
                return []  # Its slots come back with the next commit.
            if youngest is decoding[-1]:
                decoding.pop()
            self._requeue(youngest)
            self._totals["preemptions"] += 1
        return decoding

    def _next_turn(self, behind: deque[Sequence]) -> tuple[Sequence, Slots] | None:
        """The next sequence to advance, and the slots that it can reuse."""
        if behind:
            sequence = behind.popleft()
            return sequence, self._lanes.match(sequence)
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not (self._waiting and self._lanes.free):
            return None
        sequence = self._waiting[0]
        # Nobody enters behind a suspect, which would take the blame for the newcomer's failure.
        if sequence.unread or (self._running and next(reversed(self._running)).suspect):
            return None
        matched = self._lanes.match(sequence)
        # Leave a slot for each running sequence, or the newcomer would be preempted at once.
        needed = len(sequence.tokens) - len(matched) + self.tree.unheld(matched)
        if needed + len(self._running) > self.tree.available:
            return None
        self._running[self._waiting.popleft()] = None
        self._lanes.enter(sequence)
        task = sequence.task
        if task.scheduled_at is None:
            task.scheduled_at, task.cached_tokens = time.time(), len(matched)
            self._totals.update(prompt_tokens=len(task.prompt), cached_tokens=len(matched))
        return sequence, matched

    def _advance(self, sequence: Sequence, matched: Slots, plan: Plan, head: HeadPlanner, budget: int) -> int:
        """Close what the budget allows of a sequence's gaps. Nobody overtakes one that is left behind."""
        before = sequence.computed, sequence.scored
        sequence.allocate_prompt_rows()
        if len(matched):
            plan.chunks.append(self._lanes.reuse(sequence, matched))
        if new := min(len(sequence.tokens) - sequence.computed, budget, self.tree.available):
            plan.chunks.append(self._lanes.extend(sequence, new))
            budget -= new
        # The head costs about the same to start as the model does, so its rows may overdraw the budget to share a step.
        budget -= head.score_prompt(sequence, budget + new)
        caught_up = sequence.computed == len(sequence.tokens) and sequence.scored >= len(sequence.task.prompt)
        if caught_up or before != (sequence.computed, sequence.scored):
            plan.sequences.append(sequence)
        if not caught_up:
            return 0
        head_rows = head.follow_prompt(sequence)
        return budget if new else budget - head_rows

    def _accept(self, sequence: Sequence, token_id: int, row: bytes) -> None:
        if sequence.finished:
            return  # It stopped or was aborted after this step had been launched.
        try:
            update = sequence.accept(token_id, row, self.weight_version)
        except Exception as error:
            self._fail(sequence, error)
        else:
            self._totals["generated_tokens"] += 1
            self._emit(sequence, update)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, LogitdError):
            logger.error("A request failed in the engine.", exc_info=error)
        sequence.task.error = error
        self._emit(sequence, Update(sequence.task, None, b"", "error"))

    def _emit(self, sequence: Sequence, update: Update) -> None:
        self.updates.append(update)
        if update.finish_reason:
            sequence.finished = True
            del self._sequences[sequence.task]
            if sequence in self._running:
                del self._running[sequence]
                self._lanes.leave(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        del self._running[sequence]
        self._lanes.leave(sequence)
        self._waiting.appendleft(sequence)
