"""Collects one step's work, in as few head rows as possible, and notes where each result belongs."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from logitd.engine.cache.score_cache import Keys, ScoreCache
from logitd.engine.cache.slot_tables import Seat, SlotTables
from logitd.engine.logit_edits import penalizes
from logitd.engine.scheduling.capacity import Capacity
from logitd.engine.scheduling.sequences import Sequence, Status
from logitd.engine.scheduling.speculation import Draft
from logitd.engine.scores import ScoreRows
from logitd.engine.sizes import ceildiv
from logitd.engine.step import NO_PLACES, Controls, Draws, HeadRows, Ints, Penalties, Places, RowEdits, Step

_SHORT_CONTEXT = 1024  # Up to here, attention is never what makes a step long.
_REUSED_PER_ROW = 2048  # Entering a cached slot in a table is far cheaper than computing it, but not free.


@dataclass(slots=True)
class Ledger:
    """What the scheduler does with a step's result, in this order. The integers are indices into that result."""

    sequences: list[Sequence] = field(default_factory=list)  # All that take part.
    unmasked: list[tuple[Sequence, list[RowEdits], int]] = field(default_factory=list)  # With the place for its edits.
    prompt_rows: list[tuple[int, ScoreRows]] = field(default_factory=list)
    cache_writes: list[tuple[int, Keys]] = field(default_factory=list)
    cache_reads: list[tuple[Keys, ScoreRows]] = field(default_factory=list)
    drawn: list[tuple[int, list[Sequence]]] = field(default_factory=list)
    checked: list[tuple[int, list[tuple[Sequence, list[int]]]]] = field(default_factory=list)  # With their guesses.
    closing: list[tuple[Sequence, Keys | None]] = field(default_factory=list)  # With a cached last token, or none.


class SeatControls:
    """Each seat's sampling settings and adapter."""

    def __init__(self, seats: int) -> None:
        self.adapters = np.zeros(seats, np.int32)
        self._settings = np.zeros(seats, "f4, f4, i4, f4, u8")
        self._penalties, self._penalized = np.zeros(seats, "f8, f8, f4, i4"), np.zeros(seats, np.bool_)

    def set(self, seat: Seat, sequence: Sequence) -> None:
        sampling, adapter = sequence.owner.request.sampling, sequence.owner.adapter
        self.adapters[seat.index] = adapter.index if adapter else 0
        top_k = min(sampling.top_k, 2**31 - 1)
        self._settings[seat.index] = (sampling.temperature, sampling.min_p, top_k, sampling.top_p, sequence.noise_key)
        penalties = sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty
        self._penalties[seat.index] = (*penalties, len(sequence.input.prompt))
        self._penalized[seat.index] = penalizes(sampling)

    def penalties(self, seats: Ints, positions: Ints) -> Penalties[np.ndarray] | None:
        """For drawing these positions."""
        if not self._penalized[seats].any():
            return None
        settings = (self._penalties[name][seats] for name in self._penalties.dtype.names or ())
        return Penalties._make([*settings, positions])

    def of(self, seats: Ints, positions: Ints) -> Controls[np.ndarray]:
        """For drawing these positions. The noise is SplitMix64 of the key, a hash with no state."""
        temperature, min_p, top_k, top_p, keys = (
            self._settings[name][seats] for name in self._settings.dtype.names or ()
        )
        bits = keys + positions.astype(np.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return Controls(temperature, min_p, top_k, top_p, ((bits ^ bits >> 31) >> 11) * 2.0**-53)


class StepBuilder:
    """Lives for one step. `budget` is what prompts may still use of it, in rows."""

    def __init__(
        self, budget: int, capacity: Capacity, tables: SlotTables, scores: ScoreCache, defer_masks: bool
    ) -> None:
        self._defer_masks = defer_masks
        self.budget = self._whole_budget = budget
        self.forward_rows = 0
        self.ledger = Ledger()
        self._capacity, self._tables, self._scores = capacity, tables, scores
        self._entries_left = capacity.step_entries
        self._reused: list[Places] = []
        self._chunks: list[tuple[Places, list[int]]] = []
        self._decode = NO_PLACES
        self._head: list[HeadRows] = []
        self._to_cache: list[tuple[Keys, Ints, Ints]] = []
        self._drawing: defaultdict[object, list[Sequence]] = defaultdict(list)
        self._edits: defaultdict[object, list[RowEdits]] = defaultdict(list)
        self._checking: defaultdict[object, list[tuple[Sequence, Draft, list[RowEdits]]]] = defaultdict(list)

    @property
    def work(self) -> int:
        """What prompts have used so far, in rows. Entries count as the same share of a step."""
        capacity = self._capacity
        entry_rows = (capacity.step_entries - self._entries_left) * capacity.step_rows // capacity.step_entries
        return self._whole_budget - self.budget + entry_rows

    def prefill(self, sequence: Sequence, seat: Seat, matched: Ints) -> bool:
        """Close what the budget allows of a sequence's gaps. Return whether none is left."""
        before = (seat.length, sequence.scored)
        if len(matched):
            self._reused.append(self._tables.reuse(seat, matched))
        cost = 1 + max(0, seat.length - _SHORT_CONTEXT) / self._capacity.long_context
        if new := min(sequence.known - seat.length, max(1, int(self.budget / cost))):
            tokens = sequence.tokens(seat.length, seat.length + new)
            self._chunks.append((self._tables.extend(seat, tokens), tokens))
            self.forward_rows += new
        # The head costs about the same to start as the model does, so its rows may overdraw the budget to share a step.
        scored = self._score_prompt(sequence, seat)
        self.budget -= round(new * cost) + scored + len(matched) // _REUSED_PER_ROW
        if seat.length < sequence.known:  # What rounding left over must not let a later request in ahead of its turn.
            self.budget = min(self.budget, 0)
        caught_up = seat.length == sequence.known and sequence.scored >= len(sequence.input.prompt) and sequence.ready
        if caught_up or before != (seat.length, sequence.scored):
            self.ledger.sequences.append(sequence)
        if caught_up:
            head_rows = self._follow_prompt(sequence, seat)
            self.budget -= 0 if new else head_rows
        return caught_up

    def decode(self, sequences: list[Sequence]) -> None:
        """Run each one's last draw through the model. `draw` must follow."""
        self._decode = self._tables.extend_decoding([sequence.seat for sequence in sequences if sequence.seat])
        self.forward_rows += len(sequences)

    def draw(self, sequence: Sequence) -> None:
        group, drawn = sequence.owner.draw_group, len(sequence.output) + sequence.unread
        if sequence.edits and sequence.edits.constraint and self._defer_masks:
            self.ledger.unmasked.append((sequence, self._edits[group], len(self._edits[group])))
            self._edits[group].append(RowEdits())
        elif sequence.edits:
            self._edits[group].append(sequence.edits.next_row(drawn))
        self._drawing[group].append(sequence)
        sequence.last_draw_on_device = True
        sequence.unread += 1
        sequence.status = Status.CLOSING if drawn + 1 == sequence.input.max_tokens else Status.DECODING

    def check(self, sequence: Sequence, seat: Seat, draft: Draft) -> None:
        """Run a sequence's last token and the guesses after it, and draw at each. There may be no guesses."""
        tokens, places = draft
        try:
            edits = sequence.edits.rows_along(tokens) if sequence.edits else []
        except Exception:
            self._tables.shorten(seat, 1 + len(tokens))  # No row will fill them, so they must not reach the tree.
            raise
        if edits and (unusable := 1 + len(tokens) - len(edits)):
            self._tables.shorten(seat, unusable)
            tokens, places = tokens[:-unusable], Places(*(column[:-unusable] for column in places))
        self._chunks.append((places, [sequence.output[-1], *tokens]))
        self.forward_rows += 1 + len(tokens)
        self._checking[sequence.owner.draw_group].append((sequence, Draft(tokens, places), edits))
        sequence.unread, sequence.last_draw_on_device = 1, not tokens
        if len(sequence.output) + 1 == sequence.input.max_tokens:
            sequence.status = Status.CLOSING

    def finish(self, controls: SeatControls) -> Step:
        head, ledger = self._head, self.ledger
        if self._to_cache:
            keys, slots, targets = map(np.concatenate, zip(*self._to_cache, strict=True))
            ledger.cache_writes.append((len(head), keys))
            head.append(HeadRows(slots, targets, self._scores.spec))
        for group, sequences in self._drawing.items():
            places = self._tables.last_places([sequence.seat for sequence in sequences if sequence.seat])
            ledger.drawn.append((len(head), sequences))
            head.append(_draws(places, sequences, self._edits[group], controls))
        for entries in self._checking.values():
            places = _joined([draft.places for _, draft, _ in entries])
            owners = [sequence for sequence, draft, _ in entries for _ in draft.places.slots]
            ledger.checked.append((len(head), [(sequence, draft.tokens) for sequence, draft, _ in entries]))
            head.append(_draws(places, owners, [row for *_, edits in entries for row in edits], controls))
        rows = _joined([self._decode, *(places for places, _ in self._chunks)])
        return Step(
            reused=_joined(self._reused),
            rows=rows,
            decode_rows=len(self._decode.slots),
            chunk_sizes=[len(tokens) for _, tokens in self._chunks],
            chunk_tokens=np.fromiter(chain.from_iterable(tokens for _, tokens in self._chunks), np.int32),
            head=head,
            guessing_chunks=sum(map(len, self._checking.values())),
            adapters=controls.adapters[rows.seats],
        )

    def _score_prompt(self, sequence: Sequence, seat: Seat) -> int:
        """Score the prompt positions that have slots, and return the head's rows. Token i needs the state at i - 1."""
        given, rows = sequence.input, sequence.prompt_rows
        start, end = sequence.scored, min(seat.length, len(given.prompt))
        if (spec := given.prompt_scores) is None or rows is None or start >= end:
            return 0
        path, budget = self._tables.path(seat), self.budget
        if self._scores.covers(spec):
            missing = start + self._scores.missing(path[start:end])
            if len(missing) > budget:
                missing, end = missing[:budget], int(missing[budget])
            if count := len(missing):
                targets = np.array(sequence.tokens(missing[0], end), np.int32)[missing - missing[0]]
                self._cache(path[missing], path[missing - 1], targets)
            span = slice(start - given.score_from, end - given.score_from)
            self.ledger.cache_reads.append((path[start:end].copy(), rows[span]))
        else:
            width = 1 + spec.k + spec.selected
            if (count := min(end - start, budget, ceildiv(self._entries_left, width))) <= 0:
                return 0
            self._entries_left -= count * width
            end = start + count
            span = slice(start - given.score_from, end - given.score_from)
            selected_ids = None if given.prompt_selected_ids is None else given.prompt_selected_ids[span]
            self.ledger.prompt_rows.append((len(self._head), rows[span]))
            targets = np.array(sequence.tokens(start, end), np.int32)
            self._head.append(HeadRows(path[start - 1 : end - 1].copy(), targets, spec, selected_ids))
        sequence.scored = end
        return count

    def _follow_prompt(self, sequence: Sequence, seat: Seat) -> int:
        """Add what comes once every known token is computed and scored, the end or a draw. Return the head's rows."""
        if sequence.input.max_tokens and not self._wants_only_the_best_token(sequence):
            self.draw(sequence)
            return 1
        keys, count = None, 0
        if sequence.input.max_tokens:
            last = self._tables.path(seat)[-1:].copy()
            keys = self._scores.best_after(last)
            if count := len(self._scores.missing(keys)):
                self._cache(keys, last, np.array([-1], np.int32))
        sequence.status = Status.CLOSING
        self.ledger.closing.append((sequence, keys))
        return count

    def _wants_only_the_best_token(self, sequence: Sequence) -> bool:
        """Evaluation harnesses ask for one greedy token, and that can be cached like a prompt's scores."""
        request = sequence.owner.request
        greedy = sequence.input.max_tokens == 1 and request.sampling.temperature == 0
        plain = not (sequence.edits or penalizes(request.sampling))
        return greedy and plain and (request.scores is None or self._scores.covers(request.scores))

    def _cache(self, keys: Keys, slots: Ints, targets: Ints) -> None:
        self._scores.claim(keys)
        self._to_cache.append((keys, slots, targets))


def _draws(places: Places, owners: list[Sequence], edits: list[RowEdits], controls: SeatControls) -> HeadRows:
    """Draw the token after each place. `owners` has the sequence of each."""
    spec, selected_ids = owners[0].owner.request.scores, None
    if spec and spec.selected:
        selected_ids = np.array([sequence.owner.request.selected_ids for sequence in owners], np.int32)
    drawn = places.seats, places.positions + 1
    draws = Draws(places.seats, controls.of(*drawn), edits, controls.penalties(*drawn))
    return HeadRows(places.slots, draws, spec, selected_ids)


def _joined(parts: list[Places]) -> Places:
    if len(parts) < 2:
        return parts[0] if parts else NO_PLACES
    return Places(*map(np.concatenate, zip(*parts, strict=True)))
