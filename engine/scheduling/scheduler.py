"""Decides what each step computes, under one budget, and applies its results."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from logitd.engine.cache.prefix_tree import PrefixTree, Slots, root_of
from logitd.engine.cache.score_cache import ScoreCache
from logitd.engine.cache.slot_tables import SlotTables
from logitd.engine.request import Request
from logitd.engine.scheduling.capacity import Capacity
from logitd.engine.scheduling.policy import Line, Policy
from logitd.engine.scheduling.recovery import Recovery
from logitd.engine.scheduling.seating import Seating
from logitd.engine.scheduling.sequences import ActiveRequest, Sequence, Status
from logitd.engine.scheduling.speculation import Draft, Guesser, Speculation
from logitd.engine.scheduling.step_builder import Ledger, StepBuilder
from logitd.engine.scores import ScoreSpec
from logitd.engine.step import HeadResult, Step, StepResult
from logitd.engine.updates import Adapter, EngineStats, FinishReason, Update, WeightsId
from logitd.errors import LogitdError

logger = logging.getLogger(__name__)

_MOST_REFUSALS = 4  # In one line and step. Each costs a search for room.


class Scheduled(NamedTuple):
    step: Step
    ledger: Ledger


class Scheduler:
    """`schedule` may run once more before the last step's `commit`, so that the device never waits for the host."""

    def __init__(
        self,
        capacity: Capacity,
        weights: WeightsId,
        *,
        prefix_caching: bool,
        speculation: Speculation | None = None,
        defer_masks: bool = False,
    ) -> None:
        """With `defer_masks`, a step's head may run only after `make_masks`."""
        self._defer_masks = defer_masks
        self.capacity = capacity
        self.requests: dict[Request, ActiveRequest] = {}  # The unfinished ones.
        self._weights = weights
        self._updates: list[Update] = []
        self._totals = Counter[str]()
        self._tree = PrefixTree(capacity.cache_slots)
        self._scores = ScoreCache(capacity.cache_slots, capacity.vocab_size)
        self._tables = SlotTables(capacity.seats, capacity.max_model_len, self._tree, self._scores)
        self._policy = Policy(capacity.step_rows)
        self._seating = Seating(capacity, self._tree, self._tables, self._policy, self._totals)
        self._recovery = Recovery()
        self._guesser = speculation and Guesser(speculation, self._tree, self._tables)
        self._private_roots = None if prefix_caching else count()
        self._unfinished = 0  # Sequences.
        self._step = 0
        self._last_step_was_cut = False
        self._failures: dict[ActiveRequest, Exception] = {}

    @property
    def needs_results(self) -> bool:
        """Whether the next step depends on this one's outcome."""
        histories = (active.edits and active.edits.needs_history for active in self._seating.requests)
        return bool(self._recovery.on_trial or (self._guesser and self._guesser.hopeful) or any(histories))

    def stats(self, held_back: int = 0) -> EngineStats:
        tree, running = self._tree, len(self._seating.running)
        waiting = held_back + self._unfinished - running
        return EngineStats(waiting, running, tree.capacity, tree.held, tree.available - tree.free, **self._totals)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def add(self, request: Request, adapter: Adapter | None = None) -> None:
        # Without prefix caching, only the sequences of one request share their work.
        private = "" if self._private_roots is None else f"{next(self._private_roots)} "
        root = root_of(f"{adapter.serial if adapter else 0} {private}{request.cache_salt}")
        active = ActiveRequest(request, root, self.capacity.vocab_size, adapter)
        self.requests[request] = active
        self._unfinished += len(request.sequences)
        self._policy.add(active, self._work(active))

    def end(self, request: Request, reason: FinishReason, cause: Exception | None = None) -> None:
        """Abort or fail what is unfinished of a request."""
        if active := self.requests.get(request):
            for sequence in list(active.unfinished):
                self._emit(sequence, None, b"", reason, cause)

    def last_updates(self, others: Iterable[Request], error: Exception) -> Iterator[Update]:
        """The updates that would fail every sequence that its caller still waits for, those of `others` too."""
        open_sequences = {request: range(len(request.sequences)) for request in others} | {
            request: [*(update.sequence for update in active.held), *(s.index for s in active.unfinished)]
            for request, active in self.requests.items()
        }
        for request, indices in open_sequences.items():
            yield from (Update(request, index, self._weights, None, None, b"", "error", error) for index in indices)

    def schedule(self) -> Scheduled | None:
        """Return None if nothing can run before a commit, or before a grammar is ready."""
        self._step += 1
        self._end_trials()
        seating, rows = self._seating, self.capacity.step_rows
        may_decode = seating.make_room_to_decode(self._step)
        decoding = [sequence for sequence in seating.running if sequence.status is Status.DECODING and may_decode]
        # Decoding goes first, but leaves prompts half of the step. An odd row goes to each in turn.
        budget = max(rows - len(decoding), (rows + self._step % 2) // 2)
        builder = StepBuilder(budget, self.capacity, self._tables, self._scores, self._defer_masks)
        self._schedule_prompts(builder)
        self._schedule_decoding(builder, decoding)
        step = builder.finish(seating.controls)
        # Only now may this step's sequences release slots: a slot must not be handed out twice within one step.
        while self._failures:
            self._fail(*self._failures.popitem())
        if not builder.ledger.sequences:
            return None
        head_rows = sum(len(part.slots) for part in step.head)
        self._totals.update(steps=1, forward_rows=builder.forward_rows, head_rows=head_rows)
        return Scheduled(step, builder.ledger)

    def make_masks(self, ledger: Ledger) -> None:
        """Ask the grammars, and enter their bans in the step."""
        for sequence, edits, row in ledger.unmasked:
            try:
                if sequence.edits:  # Unless its request has failed since.
                    edits[row] = sequence.edits.next_row(len(sequence.output))
            except Exception as error:
                self._fail(sequence.owner, error)

    def commit(self, ledger: Ledger, result: StepResult) -> None:
        for index, target in ledger.prompt_rows:
            target.view(np.uint8)[:] = np.asarray(result[index].rows).view(np.uint8)
        for index, keys in ledger.cache_writes:
            self._scores.write(keys, np.asarray(result[index].rows))
        for keys, target in ledger.cache_reads:
            self._scores.read(keys, target)
        for index, sequences in ledger.drawn:
            token_ids, rows = result[index]
            records, size = (b"", 0) if rows is None else (rows.tobytes(), rows.itemsize)
            for place, (sequence, token_id) in enumerate(zip(sequences, token_ids.tolist(), strict=True)):
                sequence.unread -= 1
                self._accept(sequence, token_id, records[place * size : (place + 1) * size])
        for index, guessed in ledger.checked:
            first = 0
            for sequence, guesses in guessed:
                self._accept_guesses(sequence, guesses, result[index], first)
                first += 1 + len(guesses)
        for sequence, best in ledger.closing:
            if best is not None:
                spec = sequence.owner.request.scores
                rows = np.empty(1, (spec or ScoreSpec()).dtype)
                self._scores.read(best, rows)
                self._accept(sequence, int(rows["token_id"][0]), rows.tobytes() if spec else b"")
            elif sequence.status is not Status.FINISHED:
                self._emit(sequence, None, b"", "length")

    def recover(self, failed: list[Ledger], error: Exception) -> None:
        """Go on after these steps, which are all that were uncommitted, have failed."""
        culprit = self._recovery.blame([sequence for ledger in failed for sequence in ledger.sequences])
        self._restart()
        if culprit:
            self._fail(culprit, error)

    def change_weights(self, weights: WeightsId) -> None:
        """No step may be uncommitted. Sequences keep their tokens, and are computed again."""
        self._weights = weights
        self._restart()
        for active in [active for active in self.requests.values() if active.held]:
            active.held.clear()
            updates = len(self._updates)
            self.end(active.request, "abort")
            del self._updates[updates:]
            self.add(active.request, active.adapter)

    def stop_guessing(self) -> None:
        """This lets go of any draft model."""
        self._guesser = None

    def reset_cache(self) -> None:
        self._tree.evict(self._tree.capacity)

    def check_integrity(self) -> None:
        """Raise AssertionError unless all the books agree. It is slow, and meant for tests."""
        running = self._seating.running
        self._tree.check_integrity([self._tables.path(seat) for seat in running.values()])
        seats = [seat.index for seat in running.values()] + self._tables.free_seats
        assert sorted(seats) == list(range(self.capacity.seats))
        assert self._unfinished == sum(len(active.unfinished) for active in self.requests.values())
        assert self._seating.spare_slots >= 0
        for active in self.requests.values():
            assert sorted(s.index for s in (*active.waiting, *active.seated)) == [s.index for s in active.unfinished]
            assert all(sequence.status is Status.WAITING and not sequence.seat for sequence in active.waiting)
            assert all((s.status is Status.PREFILLING) == (s in active.prefilling) for s in active.seated)
        for sequence, seat in running.items():
            assert sequence in sequence.owner.seated and sequence.owner in self._seating.requests
            linked = self._tree.match(seat.root, sequence.tokens(0, seat.linked))
            assert linked.tolist() == self._tables.path(seat)[: seat.linked].tolist()

    def _work(self, active: ActiveRequest) -> int:
        """About what a new request's prompts will cost, in rows."""
        capacity, inputs = self.capacity, active.request.sequences
        contexts = {id(given.prompt.context): len(given.prompt.context) for given in inputs}
        tokens = sum(contexts.values()) + sum(len(given.prompt.own) for given in inputs)
        first = active.waiting[0]
        tokens -= len(self._tree.follow(first.context_mark, active.root, first.input.prompt.context))
        uncached = [
            (given, spec) for given in inputs if (spec := given.prompt_scores) and not self._scores.covers(spec)
        ]
        entries = sum(given.prompt_rows * (1 + spec.k + spec.selected) for given, spec in uncached)
        head_rows = max(
            sum(given.prompt_rows for given, _ in uncached), entries * capacity.step_rows // capacity.step_entries
        )
        # Many samples are large too, however short their prompt: they can keep others from the seats.
        return max(tokens, head_rows, 2 * len(inputs) * capacity.step_rows // max(capacity.seats, 2))

    def _schedule_prompts(self, builder: StepBuilder) -> None:
        lines = self._policy.lines()
        if on_trial := self._recovery.on_trial:
            lines = iter([Line(False, [on_trial])])
        start, may_cut, self._last_step_was_cut = builder.budget, not self._last_step_was_cut, False
        for line in lines:
            # A little work for small requests is not made to wait for a step's worth of a large one's.
            if line.large and may_cut and builder.ledger.sequences and builder.budget > start * 3 // 4:
                self._last_step_was_cut = True
                return
            refusals = 0
            for active in line.requests:
                if builder.budget <= 0:
                    return
                if active.prefilling or refusals < _MOST_REFUSALS:
                    # Only a brief request may pass one that waits for room, since it gives the room straight back.
                    passing = refusals or (not on_trial and self._policy.overdue not in (None, active))
                    may_enter = refusals < _MOST_REFUSALS and (not passing or self._policy.is_brief(active))
                    refusals += not self._serve(active, builder, may_enter)

    def _serve(self, active: ActiveRequest, builder: StepBuilder, may_enter: bool) -> bool:
        """Give a request's prompts what they can use of the step. Return False if one of them found no room."""
        work, taking_part, found_room = builder.work, len(builder.ledger.sequences), True
        try:
            unserved = [sequence for sequence in active.prefilling if sequence.last_step < self._step]
            for sequence in unserved:
                if builder.budget > 0:
                    self._prefill(sequence, self._seating.match(sequence), builder)
            # One prompt at a time, so that the next finds what they share.
            while found_room and builder.budget > 0 and active.waiting and not active.prefilling:
                sequence = active.waiting[0]
                matched = self._seating.admit(sequence, self._step) if may_enter else None
                if matched is None:
                    found_room = False
                else:
                    self._prefill(sequence, matched, builder)
        except Exception as error:
            self._failures[active] = error
        if len(builder.ledger.sequences) > taking_part:
            self._policy.served(active, builder.work - work)
        self._policy.update(active)
        return found_room

    def _prefill(self, sequence: Sequence, matched: Slots, builder: StepBuilder) -> None:
        sequence.last_step = self._step
        if builder.prefill(sequence, self._seating.running[sequence], matched):
            self._seating.end_prefill(sequence)

    def _schedule_decoding(self, builder: StepBuilder, sequences: list[Sequence]) -> None:
        # Some may have been preempted for a prompt, and may even have come back.
        step, decoding = self._step, Status.DECODING
        sequences = [s for s in sequences if s.status is decoding and s.last_step < step and (not s.edits or s.ready)]
        if len(sequences) > (room := self.capacity.step_rows - builder.forward_rows):
            sequences = sorted(sequences, key=lambda sequence: sequence.last_step)[:room]
        drafts = self._drafts(sequences, builder.forward_rows + len(sequences))
        builder.decode([sequence for sequence in sequences if sequence not in drafts] if drafts else sequences)
        builder.ledger.sequences += sequences
        for sequence in sequences:
            sequence.last_step = step
            try:
                if sequence in drafts:
                    builder.check(sequence, self._seating.running[sequence], drafts[sequence])
                else:
                    builder.draw(sequence)
            except Exception as error:
                self._failures[sequence.owner] = error

    def _drafts(self, sequences: list[Sequence], rows: int) -> dict[Sequence, Draft]:
        """For those that have guesses, and those whose last token must come from the host."""
        if not self._guesser:
            return {}
        seating, drafts = self._seating, {}
        if not self._recovery.on_trial:  # A wrong guess may be what overflowed.
            room = min(self.capacity.step_rows - rows, seating.spare_slots - len(seating.running))
            drafts = self._guesser.drafts(sequences, rows, room, seating.controls.of)
        for sequence in sequences:
            if not (sequence.last_draw_on_device or sequence in drafts):
                drafts[sequence] = Draft([], self._tables.extend_unlinked(seating.running[sequence], 1))
        return drafts

    def _end_trials(self) -> None:
        while acquitted := self._recovery.acquit():
            if self._recovery.on_trial:  # It makes way for the next suspect.
                for sequence in list(reversed(acquitted.seated)):
                    self._seating.requeue(sequence)

    def _restart(self) -> None:
        """Drop all cached and scheduled work."""
        for sequence in list(reversed(self._seating.running)):
            self._seating.requeue(sequence)
        for active in self.requests.values():
            for sequence in active.waiting:
                sequence.rewind()
        self.reset_cache()

    def _accept(self, sequence: Sequence, token_id: int, row: bytes) -> None:
        if sequence.status is Status.FINISHED:
            return  # It stopped or was aborted after this step had been launched.
        try:
            reason, cause = sequence.accept(token_id)
        except Exception as error:
            self._fail(sequence.owner, error)
        else:
            self._totals["generated_tokens"] += 1
            self._emit(sequence, token_id, row, reason, cause)

    def _accept_guesses(self, sequence: Sequence, guesses: list[int], result: HeadResult, first: int) -> None:
        """Take the draws up to the first that differs from its guess. The later ones followed a wrong token."""
        sequence.unread -= 1
        drawn = result.token_ids[first : first + len(guesses) + 1].tolist()
        right = next((place for place, guess in enumerate(guesses) if guess != drawn[place]), len(guesses))
        self._totals.update(guessed_tokens=len(guesses), accepted_guesses=right)
        if sequence.seat and guesses:
            self._tables.shorten(sequence.seat, len(guesses) - right)
        for place in range(right + 1):
            self._accept(sequence, drawn[place], b"" if result.rows is None else result.rows[first + place].tobytes())

    def _fail(self, active: ActiveRequest, error: Exception) -> None:
        if not isinstance(error, LogitdError):
            logger.error("A request failed in the engine.", exc_info=error)
        self.end(active.request, "error", error)

    def _emit(
        self, sequence: Sequence, token_id: int | None, row: bytes, reason: FinishReason | None, cause: object = None
    ) -> None:
        active, opening = sequence.owner, None
        if len(sequence.output) == (token_id is not None):
            opening = sequence.opening(whole=reason not in ("abort", "error"))
        weights = active.adapter.weights if active.adapter else self._weights
        update = Update(active.request, sequence.index, weights, opening, token_id, row, reason, cause)
        (active.held if active.scores_only else self._updates).append(update)
        if reason:
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        active = sequence.owner
        if sequence.seat:
            self._seating.unseat(sequence)
        else:
            active.waiting.remove(sequence)
        sequence.status, sequence.edits = Status.FINISHED, None
        self._unfinished -= 1
        if self._guesser:
            self._guesser.forget(sequence)
        del active.unfinished[sequence]
        if active.unfinished:
            self._policy.update(active)
            return
        self._updates += active.held
        self._policy.remove(active)
        self._recovery.forget(active)
        del self.requests[active.request]
        if self._private_roots and self._unfinished == len(self._seating.running):
            self.reset_cache()  # No preempted sequence is left that could use it.
