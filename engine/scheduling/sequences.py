"""The progress of requests and of their sequences inside the engine."""

import secrets
from array import array
from collections import deque
from dataclasses import astuple
from enum import Enum, auto
from functools import cached_property
from hashlib import blake2b

import numpy as np

from logitd.engine.cache.prefix_tree import Bookmark
from logitd.engine.cache.slot_tables import Seat
from logitd.engine.logit_edits import RequestEdits, SequenceEdits, edits_logits
from logitd.engine.request import Request, SequenceInput, StopHook
from logitd.engine.scores import ScoreRows, blank
from logitd.engine.updates import Adapter, FinishReason, Opening, Update


class Status(Enum):
    WAITING = auto()  # It has no seat: it is new, or was preempted.
    PREFILLING = auto()  # Some of its known tokens are not yet computed or scored.
    DECODING = auto()  # Its next input is its last draw, which is on the device.
    CLOSING = auto()  # A scheduled step will finish it.
    FINISHED = auto()


class ActiveRequest:
    def __init__(self, request: Request, root: int, vocab_size: int, adapter: Adapter | None = None) -> None:
        self.request = request
        self.adapter = adapter
        self.root = root
        self._vocab_size = vocab_size
        # Where each context lies in the prefix tree, so that it is matched once however many sequences share it.
        bookmarks = {id(given.prompt.context): Bookmark() for given in request.sequences}
        self.waiting = deque(
            Sequence(self, index, given, bookmarks[id(given.prompt.context)])
            for index, given in enumerate(request.sequences)
        )
        self.unfinished = dict.fromkeys(self.waiting)  # These three are ordered sets.
        self.seated: dict[Sequence, None] = {}
        self.prefilling: dict[Sequence, None] = {}
        # With nothing or one token to generate, its results are compared with each other. They are held back until
        # all are there, so that a change of weights can have them all made again.
        self.scores_only = all(given.max_tokens <= 1 for given in request.sequences)
        self.held: list[Update] = []
        # Requests with equal keys share the head's work.
        self.draw_group = (edits_logits(request.sampling), request.scores and astuple(request.scores))

    @cached_property
    def edits(self) -> RequestEdits | None:
        return RequestEdits(self.request.sampling, self._vocab_size) if self.draw_group[0] else None


class Sequence:
    def __init__(self, owner: ActiveRequest, index: int, given: SequenceInput, context_mark: Bookmark) -> None:
        self.owner = owner
        self.index = index
        self.input = given
        self.context_mark = context_mark
        self.rest_mark: Bookmark | None = None  # The same for its other tokens, while it waits for room.
        self.status = Status.WAITING
        self.seat: Seat | None = None
        self.output: list[int] = []  # The generated tokens that have been read.
        self.unread = 0  # Draws that are launched but not read yet.
        self.last_draw_on_device = True  # After guesses, only the host knows which draw was the last.
        self.scored = 0  # Prompt positions whose rows are scheduled or not wanted.
        self.last_step = -1  # The last one that it took part in.
        self.cached_tokens = 0
        self.scheduled_at: float | None = None
        # `begin` makes these, since they can be large.
        self.prompt_rows: ScoreRows | None = None
        self.edits: SequenceEdits | None = None
        self.noise_key = 0
        self._stop_hook: StopHook | None = None
        self.rewind()

    @property
    def known(self) -> int:
        return len(self.input.prompt) + len(self.output)

    @property
    def ready(self) -> bool:
        """Whether its next draw can be scheduled now."""
        return not (self.edits and self.edits.constraint) or self.edits.constraint.ready

    def tokens(self, start: int, end: int) -> list[int]:
        size = len(prompt := self.input.prompt)
        return prompt.between(start, min(end, size)) + self.output[max(0, start - size) : max(0, end - size)]

    def begin(self) -> None:
        given, sampling = self.input, self.owner.request.sampling
        if given.prompt_scores:
            self.prompt_rows = np.empty(given.prompt_rows, given.prompt_scores.dtype)
            if given.score_from == 0:
                blank(self.prompt_rows[:1])
                self.prompt_rows["token_id"][:1] = self.tokens(0, 1)
        if given.max_tokens:
            self.edits = SequenceEdits(shared, self.output) if (shared := self.owner.edits) else None
            self._stop_hook = sampling.new_stop_hook() if sampling.new_stop_hook else None
            self.noise_key = _noise_key(sampling.seed, given) if sampling.temperature else 0

    def rewind(self) -> None:
        """Forget what was scheduled but never committed, and prompt rows that the caller has not seen."""
        given = self.input
        self.unread = 0
        self.scored = max(given.score_from, 1) if given.prompt_scores and not self.output else len(given.prompt)

    def accept(self, token_id: int) -> tuple[FinishReason | None, object]:
        """Take a generated token, and say whether it ends the sequence, and why."""
        sampling = self.owner.request.sampling
        stop = self._stop_hook and token_id not in sampling.stop_ids and self._stop_hook(token_id)
        generated = len(self.output) + 1
        ending: tuple[FinishReason | None, object] = (None, None)
        if token_id in sampling.stop_ids:
            ending = ("stop", token_id)
        elif stop and generated > sampling.min_tokens:
            ending = ("stop", stop)
        elif generated == self.input.max_tokens:
            ending = ("length", None)
        elif self.edits:
            self.edits.observe(token_id)
        self.output.append(token_id)
        return ending

    def opening(self, *, whole: bool) -> Opening:
        rows, self.prompt_rows = self.prompt_rows, None
        return Opening(rows if whole else None, self.cached_tokens, self.scheduled_at)


def _noise_key(seed: int | None, given: SequenceInput) -> int:
    """With a position, this decides a draw. The prompt is in it so that one seed does not tie prompts together."""
    if seed is None:
        return secrets.randbits(64)
    content = f"{seed} {given.sample_index} ".encode() + array("i", given.prompt.between()).tobytes()
    return int.from_bytes(blake2b(content, digest_size=8).digest())
