"""The scheduler without a model. A slot holds a hash of the tokens up to it, so any mix-up of slots shows."""

import pickle
from collections import deque

import numpy as np

from logitd.engine.cache.windows import WindowCache, pinned_positions
from logitd.engine.scheduling.capacity import Capacity
from logitd.engine.scheduling.scheduler import Scheduler
from logitd.engine.step import Draws, HeadResult
from logitd.engine.updates import WeightsId
from tests.support.engine import make_request, outcomes_of

V = 24


def state_after(state, token):
    return (state * 31 + token + 1) % 1_000_003


def next_token(state):
    """Mostly the same few, so that guesses from repeats are often right."""
    return state % V if state % 5 == 0 else state % 7 // 6


def logprob(state, token):
    return -float((state + token) % 4096)


def states_of(ids, version):
    states = [version]
    for token in ids:
        states.append(state_after(states[-1], token))
    return states[1:]


class FakeRunner:
    def __init__(self, capacity, window):
        self.version = 0
        self._capacity = capacity
        self._table = np.zeros((capacity.seats, capacity.max_model_len), np.int32)
        self._states = np.full(capacity.cache_slots + 1, -1)
        self._last_draws = np.zeros(capacity.seats, np.int32)
        berths, self._window = capacity.pinned_total + capacity.step_rows, window
        self.windows = window and WindowCache(berths, window, capacity.cache_slots, *self._table.shape)
        self._berth_table, self._berths = np.zeros_like(self._table), np.full(berths + 1, -1)

    def spoil(self):
        self._states[:] = self._berths[:] = -1

    def run(self, step):
        step = pickle.loads(pickle.dumps(step))
        assert len(set(step.rows.slots.tolist())) == len(step.rows.slots) <= self._capacity.step_rows
        for seats, positions, slots in (step.reused, step.rows):
            self._table[seats, positions] = slots
        tokens = [*self._last_draws[step.rows.seats[: step.decode_rows]].tolist(), *step.chunk_tokens.tolist()]
        for position, seat, slot, token in sorted(
            zip(*(step.rows[i].tolist() for i in (1, 0, 2)), tokens, strict=True)
        ):
            before = int(self._states[self._table[seat, position - 1]]) if position else self.version
            self._states[slot] = state_after(before, token)
        if self.windows:
            self._check_windows(step)
        return [self._head(part) for part in step.head]

    def _check_windows(self, step):
        """Each row must find, in the berths of its whole window, what the slots there hold."""
        self.windows.enter(step)
        for rows, _, berths, entries in (
            self.windows.plan(step, self._capacity.step_rows) if len(step.rows.slots) else ()
        ):
            self._berth_table[entries.seats, entries.positions] = entries.slots
            self._berths[berths] = self._states[rows.slots]
            for seat, position in zip(rows.seats, rows.positions, strict=True):
                seen = slice(max(0, position + 1 - self._window), position + 1)
                assert (self._berths[self._berth_table[seat, seen]] == self._states[self._table[seat, seen]]).all()

    def _head(self, part):
        states = self._states[part.slots].tolist()
        best = np.array(list(map(next_token, states)), np.int32)
        if isinstance(part.tokens, Draws):
            self._last_draws[part.tokens.seats] = best
        token_ids = best if isinstance(part.tokens, Draws) else np.where(part.tokens < 0, best, part.tokens)
        rows = None
        if part.spec:
            rows = np.zeros(len(states), part.spec.dtype)
            rows["token_id"], rows["logprob"] = token_ids, list(map(logprob, states, token_ids.tolist()))
        return HeadResult(token_ids, rows)


class Simulation:
    """Drives a scheduler as the engine does, and checks its books after every call if `checked`."""

    def __init__(
        self,
        *,
        seats=256,
        slots=100_000,
        rows=1024,
        entries=1 << 21,
        overlap=False,
        caching=True,
        speculation=None,
        checked=False,
        window=0,
        windows=1,
    ):
        pinned = window and pinned_positions(window)
        capacity = Capacity(
            V, min(slots, 20_000), seats, slots, rows, entries, 4 * rows, pinned, min(slots, windows * pinned)
        )
        self.scheduler = Scheduler(
            capacity, WeightsId(0, ""), prefix_caching=caching, speculation=speculation, defer_masks=overlap
        )
        self.runner = FakeRunner(capacity, window)
        self.steps = 0
        self.fails = lambda ledger: False
        self.outcomes = {}
        self.first_result_at, self.ended_at = {}, {}  # Steps, by request.
        self._overlap, self._checked = overlap, checked
        self._in_flight = deque()

    def submit(self, prompt, **fields):
        request = make_request(prompt, **fields)
        self.outcomes[request] = outcomes_of(request)
        self.scheduler.add(request)
        self._settle()
        return request

    def abort(self, request):
        self.scheduler.end(request, "abort")
        self._settle()

    def change_weights(self):
        self._commit(leave=0)
        self.runner.version += 1
        self.runner.spoil()
        self.scheduler.change_weights(WeightsId(self.runner.version, ""))
        self._settle()

    def step(self):
        if scheduled := self.scheduler.schedule():
            self.steps += 1
            self.scheduler.make_masks(scheduled.ledger)
            self._in_flight.append((scheduled.ledger, self.runner.run(scheduled.step)))
        self._commit(leave=int(bool(scheduled and self._overlap and not self.scheduler.needs_results)))

    def run_until_ended(self, *requests, most_steps=20_000):
        for _ in range(most_steps):
            if all(request in self.ended_at for request in requests or self.outcomes):
                return
            self.step()
        raise AssertionError("a request starved")

    def steps_until_first_result(self, prompt, **fields):
        before, request = self.steps, self.submit(prompt, **fields)
        self.run_until_ended(request)
        return self.first_result_at[request] - before

    def _commit(self, leave):
        while len(self._in_flight) > leave:
            if self.fails(self._in_flight[0][0]):
                self.runner.spoil()
                self.scheduler.recover([ledger for ledger, _ in self._in_flight], RuntimeError("planted"))
                self._in_flight.clear()
            else:
                self.scheduler.commit(*self._in_flight.popleft())
        self._settle()

    def _settle(self):
        for update in self.scheduler.take_updates():
            self.outcomes[update.request][update.sequence].add(update)
            self.first_result_at.setdefault(update.request, self.steps)
            if update.request not in self.scheduler.requests:
                self.ended_at[update.request] = self.steps
        if self._checked:
            self.scheduler.check_integrity()
