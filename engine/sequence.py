"""A task's progress inside the engine."""

import secrets
from array import array
from dataclasses import astuple
from hashlib import blake2b

import numpy as np

from logitd.engine.scores import ScoreRows, blank
from logitd.engine.shaping import Shaper
from logitd.engine.task import Task, Update


class Sequence:
    """There are no prefill and decode phases: each step closes some of the gap between these counters."""

    def __init__(self, task: Task, root: int, vocab_size: int) -> None:
        self.task = task
        self.root = root
        self.tokens = list(task.prompt)  # Then the generated tokens that have been read.
        self.generated = 0
        self.unread = 0  # Draws that are launched but not read yet.
        self.finished = False
        self.suspect = False  # It was in a step that failed, and has not drawn a token since.

        self.lane = -1  # Its row in the per-sequence tables, while it runs.
        self.computed = 0  # Positions that have a slot, filled by a step already planned.
        self.linked = 0  # How many of those are in the prefix tree. The rest are its own draws.
        self.decoding = False  # Its next input is its last draw, which is still on the device.
        self.scored = 0  # Prompt positions whose rows are planned or not wanted.
        self.closing = False  # A planned step will finish it.
        self.rewind()

        shaper = Shaper(task, vocab_size)
        self.shaper = shaper if shaper.active else None
        self.group = (shaper.active, task.scores and astuple(task.scores))  # Equal groups share a head job.

    def rewind(self) -> None:
        """Forget what was planned but never committed, and prompt rows that the caller has not seen."""
        task = self.task
        self.unread, self.closing = 0, False
        self.scored = max(task.score_from, 1) if task.prompt_scores and not self.generated else len(task.prompt)

    def noise_key(self) -> int:
        """With a position, this decides a draw. The prompt is in it so that one seed does not tie prompts together."""
        task = self.task
        if task.seed is None:
            return secrets.randbits(64)
        content = f"{task.seed} {task.sample_index} ".encode() + array("i", task.prompt).tobytes()
        return int.from_bytes(blake2b(content, digest_size=8).digest())

    def allocate_prompt_rows(self) -> None:
        task = self.task
        if task.prompt_scores and task.prompt_rows is None:
            task.prompt_rows = np.empty(len(task.prompt) - task.score_from, task.prompt_scores.dtype)
            if task.score_from == 0:
                blank(task.prompt_rows[:1])
                task.prompt_rows["token_id"][0] = task.prompt[0]

    def prompt_rows(self, start: int, end: int) -> ScoreRows:
        assert self.task.prompt_rows is not None
        return self.task.prompt_rows[start - self.task.score_from : end - self.task.score_from]

    def accept(self, token_id: int, row: bytes, weight_version: int) -> Update:
        """Take a generated token, and say whether it ends the task."""
        task = self.task
        self.tokens.append(token_id)
        self.generated += 1
        self.suspect = False
        if not task.weight_versions or task.weight_versions[-1][1] != weight_version:
            task.weight_versions.append((self.generated - 1, weight_version))
        if token_id in task.stop_ids:
            return Update(task, token_id, row, "stop", token_id)
        if task.stop_text and (text := task.stop_text(token_id)) and self.generated > task.sampling.min_tokens:
            return Update(task, token_id, row, "stop", text)
        if self.generated == task.max_tokens:
            return Update(task, token_id, row, "length")
        if self.shaper:
            self.shaper.observe(token_id)
        return Update(task, token_id, row)
