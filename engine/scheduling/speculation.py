"""Guesses a decoding sequence's next tokens, so that one step can check several of them.

A draw depends only on its logits and its position. So checking a guess is an equality test, and no guess can change a
reply. All that is decided here is how many guesses are worth their rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from logitd.engine.cache.prefix_tree import Bookmark, PrefixTree
from logitd.engine.cache.slot_tables import Seat, SlotTables
from logitd.engine.scheduling.sequences import Sequence
from logitd.engine.step import Controls, Ints, Places

_LONGEST_DRAFT = 11
_REPEATS = (8, 4, 2)  # Lengths of an ending that is looked for earlier in the sequence.
_TREE, _MODEL = -1, -2  # The other sources of a guess.
_FIRST_CHANCES = {8: 0.75, 4: 0.45, 2: 0.15, _TREE: 0.4, _MODEL: 0.7}  # That a guess is right, before any evidence.
_MEMORY = 0.95  # Of a hit or a miss, at each later one.


class DraftModel(NamedTuple):
    # Takes each sequence's last token, and for each further step its places and controls. Gives [steps, sequences].
    guess: Callable[[Ints, list[Places], list[Controls[np.ndarray]]], Ints]
    cost: float  # Of one of its steps, in steps of the served model.


class Speculation(NamedTuple):
    free_rows: int  # As many rows take as long again as a step of none, which only reads the weights.
    draft_model: DraftModel | None = None  # Without one, guesses come from repeats.


class Draft(NamedTuple):
    tokens: list[int]
    places: Places  # Of the sequence's last token, and then of these.


@dataclass(slots=True)
class _Record:
    """How one sequence's guesses have fared. Those that were not worth running count too."""

    hits: dict[int, float] = field(default_factory=lambda: {key: 3 * chance for key, chance in _FIRST_CHANCES.items()})
    tries: dict[int, float] = field(default_factory=lambda: dict.fromkeys(_FIRST_CHANCES, 3.0))
    text: str = ""  # Its tokens, as one character each, which `str` searches quickly.
    tree_mark: Bookmark | None = field(default_factory=Bookmark)  # None once it has left the tree's paths.
    guessed_at: int = 0
    guess: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)

    def learn(self, sequence: Sequence) -> None:
        for guessed, source, actual in zip(
            self.guess, self.sources, sequence.tokens(self.guessed_at, sequence.known), strict=False
        ):
            self.hits[source] = _MEMORY * self.hits[source] + (guessed == actual)
            self.tries[source] = _MEMORY * self.tries[source] + 1
            if guessed != actual:
                break
        self.guessed_at, self.guess = sequence.known, []

    def chances(self, sources: list[int]) -> list[float]:
        return [self.hits[source] / self.tries[source] for source in sources]


class Guesser:
    def __init__(self, speculation: Speculation, tree: PrefixTree, tables: SlotTables) -> None:
        self._free_rows, self._model = speculation
        self._tree, self._tables = tree, tables
        self._records: dict[Sequence, _Record] = {}
        self.hopeful = False  # Whether a guess would have been worth its rows in the last step.

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    def drafts(
        self, sequences: list[Sequence], rows: int, room: int, controls: Callable[[Ints, Ints], Controls[np.ndarray]]
    ) -> dict[Sequence, Draft]:
        """Guess for decoding sequences in a step that has `rows` already, in up to `room` more rows and slots."""
        self.hopeful = False
        if rows >= 2 * self._free_rows:
            return {}
        seats = {sequence: sequence.seat for sequence in sequences if sequence.seat}
        # What a row for each sequence adds to the step's time.
        cost = len(seats) / (self._free_rows + rows) + (self._model.cost if self._model else 0)
        lengths = {}
        for sequence, seat in seats.items():
            record = self._records.get(sequence) or self._records.setdefault(sequence, _Record())
            record.learn(sequence)
            if self._model:
                record.sources = [_MODEL] * _LONGEST_DRAFT
                record.hits[_MODEL] += 0.02 * (_FIRST_CHANCES[_MODEL] * record.tries[_MODEL] - record.hits[_MODEL])
            else:
                record.guess, record.sources = self._from_tree(sequence, seat, record) or _from_repeat(sequence, record)
            length = _best_length(record.chances(record.sources), cost)
            length = min(length, room, sequence.input.max_tokens - len(sequence.output) - sequence.unread - 1)
            self.hopeful |= length > 0
            if length > 0 and not sequence.unread:
                lengths[sequence], room = length, room - length
        places = {sequence: self._tables.extend_unlinked(seats[sequence], 1 + n) for sequence, n in lengths.items()}
        if self._model and places:
            self._ask_model(self._model, places, controls)
        return {s: Draft(self._records[s].guess[: lengths[s]], places[s]) for s in places}

    def _from_tree(self, sequence: Sequence, seat: Seat, record: _Record) -> tuple[list[int], list[int]] | None:
        """What an earlier request went on with, after the very same tokens."""
        if record.tree_mark is None:
            return None
        own, node = (
            sequence.tokens(len(sequence.input.prompt), sequence.known),
            self._tables.path(seat)[len(sequence.input.prompt) - 1],
        )
        path = self._tree.follow(record.tree_mark, int(node), own)
        if len(path) < len(own):
            record.tree_mark = None
            return None
        guess = self._tree.latest_continuation(int(path[-1] if own else node), _LONGEST_DRAFT)
        return (guess, [_TREE] * len(guess)) if guess else None

    def _ask_model(
        self, model: DraftModel, places: dict[Sequence, Places], controls: Callable[[Ints, Ints], Controls[np.ndarray]]
    ) -> None:
        """It draws with the same noise as the served model will, so the two agree whenever their odds are close."""
        longest = max(len(own.slots) for own in places.values()) - 1
        # A sequence with a shorter draft repeats its last row, to no effect.
        columns = [
            np.array([own[np.minimum(range(longest), len(own) - 1)] for own in part]).T.copy()
            for part in zip(*places.values(), strict=True)
        ]
        steps = [Places(*column) for column in zip(*columns, strict=True)]
        last_tokens = np.array([sequence.output[-1] for sequence in places], np.int32)
        guesses = model.guess(last_tokens, steps, [controls(step.seats, step.positions + 1) for step in steps])
        for (sequence, own), guess in zip(places.items(), guesses.T.tolist(), strict=True):
            self._records[sequence].guess = guess[: len(own.slots) - 1]


def _from_repeat(sequence: Sequence, record: _Record) -> tuple[list[int], list[int]]:
    """What followed the sequence's ending the last time that it occurred."""
    text = record.text = record.text + "".join(map(chr, sequence.tokens(len(record.text), sequence.known)))
    found = None
    for size in reversed(_REPEATS):
        if (start := text.rfind(text[-size:], 0, len(text) - 1)) < 0:
            break
        found = size, start + size
    if found is None:
        return [], []
    size, start = found
    guess = (text[start : start + _LONGEST_DRAFT] * _LONGEST_DRAFT)[:_LONGEST_DRAFT]  # A short loop goes round again.
    return list(map(ord, guess)), [next(n for n in _REPEATS if n <= size + place) for place in range(len(guess))]


def _best_length(chances: list[float], cost: float) -> int:
    """The number of guesses that gives the most tokens for the time. A guess counts only if all before it are right."""
    tokens = accumulate(accumulate(chances, mul), initial=1.0)
    rates = [expected / (1 + length * cost) for length, expected in enumerate(tokens)]
    return rates.index(max(rates))
