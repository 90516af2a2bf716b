"""Turns the scores and draws that one step's sequences need into as few head rows as possible."""

from collections import defaultdict

import numpy as np

from logitd.engine.cache.prefix_tree import Slots
from logitd.engine.cache.score_cache import Keys, ScoreCache
from logitd.engine.lanes import Lanes, places
from logitd.engine.plan import Draws, HeadJob, Ints, Plan
from logitd.engine.sequence import Sequence
from logitd.engine.shaping import Shape

# Bounds the results of one step's prompt rows, however large k is.
ENTRIES_PER_STEP = 1 << 23


class HeadPlanner:
    """Lives for one step. Each method that takes a budget returns how much of it the new rows use."""

    def __init__(self, plan: Plan, lanes: Lanes, scores: ScoreCache) -> None:
        self._plan = plan
        self._lanes = lanes
        self._scores = scores
        self._entries_left = ENTRIES_PER_STEP
        self._to_cache: list[tuple[Keys, Slots, Ints]] = []
        self._drawing: defaultdict[object, list[Sequence]] = defaultdict(list)
        self._shapes: defaultdict[object, list[Shape]] = defaultdict(list)

    def score_prompt(self, sequence: Sequence, budget: int) -> int:
        """Score the prompt positions that have slots. Token i is scored from the hidden state at i - 1."""
        task, spec = sequence.task, sequence.task.prompt_scores
        start, end = sequence.scored, min(sequence.computed, len(task.prompt))
        if spec is None or start >= end:
            return 0
        path = self._lanes.slot_table[sequence.lane]
        if self._scores.covers(spec):
            missing = start + self._scores.missing(path[start:end])
            if len(missing) > budget:
                missing, end = missing[:budget], int(missing[budget])
            if cost := len(missing):
                targets = np.array(task.prompt[start:end], np.int32)[missing - start]
                self._cache(path[missing], path[missing - 1], targets)
            self._plan.cache_reads.append((path[start:end].copy(), sequence.prompt_rows(start, end)))
        else:
            width = 1 + spec.k + spec.selected
            cost = min(end - start, budget, -(-self._entries_left // width))
            if cost <= 0:
                return 0
            self._entries_left -= cost * width
            end = start + cost
            targets = np.array(task.prompt[start:end], np.int32)
            job = HeadJob(path[start - 1 : end - 1].copy(), targets, spec, sequence.prompt_rows(start, end))
            if task.prompt_selected_ids is not None:
                job.selected_ids = task.prompt_selected_ids[start - task.score_from : end - task.score_from]
            self._plan.jobs.append(job)
        sequence.scored = end
        return cost

    def follow_prompt(self, sequence: Sequence) -> int:
        """Plan what comes once every known token is computed and scored: the end, or a draw."""
        task = sequence.task
        if task.max_tokens and not self._wants_only_the_best_token(sequence):
            self.draw(sequence)
            return 1
        keys, cost = None, 0
        if task.max_tokens:
            last = self._lanes.slot_table[sequence.lane, [sequence.computed - 1]]
            keys = self._scores.best_after(last)
            if cost := len(self._scores.missing(keys)):
                self._cache(keys, last, np.array([-1], np.int32))
        sequence.closing = True
        self._plan.closing.append((sequence, keys))
        return cost

    def draw(self, sequence: Sequence) -> None:
        if sequence.shaper:
            self._shapes[sequence.group].append(sequence.shaper.shape(sequence.generated + sequence.unread))
        self._drawing[sequence.group].append(sequence)
        sequence.unread += 1
        sequence.decoding = True
        sequence.closing = sequence.generated + sequence.unread == sequence.task.max_tokens

    def finish(self) -> None:
        plan = self._plan
        if self._to_cache:
            keys, slots, targets = map(np.concatenate, zip(*self._to_cache, strict=True))
            out = np.empty(len(keys), self._scores.spec.dtype)
            plan.jobs.append(HeadJob(slots, targets, self._scores.spec, out))
            plan.cache_writes.append((keys, out))
        for group, sequences in self._drawing.items():
            lanes, positions = places(sequences)
            spec, count = sequences[0].task.scores, len(sequences)
            job = HeadJob(self._lanes.slot_table[lanes, positions - 1], np.empty(count, np.int32), spec, None)
            job.draws = Draws(lanes, self._lanes.controls(lanes, positions), self._shapes[group])
            if spec:
                job.out = np.empty(count, spec.dtype)
                if spec.selected:
                    job.selected_ids = np.array([sequence.task.selected_ids for sequence in sequences], np.int32)
            plan.jobs.append(job)
            plan.drawn.append((sequences, job))

    def _wants_only_the_best_token(self, sequence: Sequence) -> bool:
        """Evaluation harnesses ask for one greedy token, and that can be cached like a prompt's scores."""
        task = sequence.task
        greedy = task.max_tokens == 1 and task.sampling.temperature == 0 and not sequence.shaper
        return greedy and (task.scores is None or self._scores.covers(task.scores))

    def _cache(self, keys: Keys, slots: Slots, targets: Ints) -> None:
        self._scores.claim(keys)
        self._to_cache.append((keys, slots, targets))
