"""Seeded runs of the scheduler and the cache, with arrivals, aborts, new weights and faults at any step."""

import random

import numpy as np
import pytest

from logitd.engine.scheduling.speculation import DraftModel, Speculation
from logitd.engine.scores import ScoreSpec
from logitd.errors import InvalidRequestError
from tests.support.simulation import Simulation, V, logprob, next_token, states_of

SPECS = [None, ScoreSpec(), ScoreSpec(k=3), ScoreSpec(k=2, entropy=True)]


class SlowGrammar:
    """Allows everything up to a dead end, and is ready only some of the time."""

    def __init__(self, rng):
        self._rng = rng
        self._dead_ends = rng.choice([0, 0.2])

    @property
    def ready(self):
        return self._rng.random() < 0.6

    def allowed(self):
        if self._rng.random() < self._dead_ends:
            raise InvalidRequestError("a dead end")
        return np.full(1, -1, np.int32)

    def advance(self, token_id):
        pass

    def fork(self):
        return self._rng.choice([None, self])


def blind_guess(last_tokens, places, controls):
    return np.array([step.positions % V for step in places])


def random_request(rng, stems):
    stem = rng.choice(stems)
    prompt = stem[: rng.choice([len(stem), rng.randint(1, len(stem))])]
    endings = [[rng.randrange(3) for _ in range(rng.choice([0, 1, 3, 9]))] for _ in range(rng.choice([1, 1, 2, 5]))]
    return prompt, {
        "endings": endings,
        "samples": rng.choice([1, 1, 3]),
        "max_tokens": rng.choice([0, 1, 1, 2, 12]),
        "prompt_scores": rng.choice(SPECS),
        "score_from": rng.choice([0, rng.randrange(len(prompt))]),
        "scores": rng.choice(SPECS),
        "temperature": rng.choice([0, 1]),
        "stop_ids": frozenset(rng.sample(range(V), 2)),
        "new_constraint": rng.choice([None, None, None, lambda: SlowGrammar(rng)]),
        "cache_salt": rng.choice(["", "", "other"]),
        "client": rng.choice("aab"),
        "priority": rng.choice([0, 0, 0, -1, 5]),
    }


def assert_right(outcome):
    request, prompt = outcome.request, outcome.prompt
    given, ids = request.sequences[outcome.index], prompt + outcome.tokens
    for place, (token, version) in enumerate(zip(outcome.tokens, outcome.versions, strict=True)):
        state = states_of(ids[: len(prompt) + place], version)[-1]
        assert token == next_token(state)
        assert request.scores is None or outcome.rows["logprob"][place] == logprob(state, token)
    if outcome.finish_reason == "length":
        assert len(outcome.tokens) == given.max_tokens
    if outcome.finish_reason in ("stop", "length") and given.prompt_scores:
        states, start = states_of(prompt, outcome.first_version), max(1, given.score_from)
        expected = list(map(logprob, states[start - 1 : -1], prompt[start:]))
        assert outcome.prompt_rows["logprob"][start - given.score_from :].tolist() == expected


@pytest.mark.parametrize("seed", [*range(150), 491, 956])
def test_any_history_keeps_the_books_and_gives_the_right_results(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        seats=rng.choice([1, 2, 5, 40]),
        slots=rng.choice([64, 90, 600]),
        rows=rng.choice([1, 4, 16, 200]),
        entries=rng.choice([10, 10_000]),
        overlap=rng.random() < 0.5,
        caching=rng.random() < 0.8,
        speculation=rng.choice([None, Speculation(8), Speculation(64), Speculation(64, DraftModel(blind_guess, 0.01))]),
        checked=True,
        window=rng.choice([0, 1, 3, 10]),
        windows=rng.choice([1, 2, 5]),
    )
    stems = [[rng.randrange(V) for _ in range(rng.choice([1, 6, 40]))] for _ in range(3)]
    aborted, cursed, glitch = set(), set(), []

    def fails(ledger):
        """A cursed request fails every step once it has a token. A glitch fails one step, whoever is in it."""
        return bool(glitch and glitch.pop()) or any(s.owner.request in cursed and s.output for s in ledger.sequences)

    simulation.fails = fails
    glitched = seed % 3 == 0
    for _ in range(60):
        chance = rng.random()
        if chance < 0.3:
            prompt, fields = random_request(rng, stems)
            request = simulation.submit(prompt, **fields)
            if rng.random() < 0.1:
                cursed.add(request)
        elif chance < 0.35 and simulation.outcomes:
            aborted.add(request := rng.choice(list(simulation.outcomes)[-4:]))
            simulation.abort(request)
        elif chance < 0.38:
            simulation.change_weights()
        elif chance < 0.4:
            simulation.scheduler.reset_cache()
        elif chance < 0.43 and glitched:
            glitch.append(True)
        else:
            simulation.step()
    simulation.run_until_ended()

    stats = simulation.scheduler.stats()
    assert (stats.waiting, stats.running, stats.held_slots) == (0, 0, 0)
    for request, outcomes in simulation.outcomes.items():
        endings = {outcome.finish_reason for outcome in outcomes}
        assert None not in endings
        assert "abort" not in endings or request in aborted
        assert "error" not in endings or request in cursed or glitched or request.sampling.new_constraint
        if request.sequences[0].max_tokens <= 1:
            assert len({outcome.first_version for outcome in outcomes}) == 1
        for outcome in outcomes:
            assert_right(outcome)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_that_fails_every_decode_step_fails_alone(overlap):
    simulation = Simulation(overlap=overlap, checked=True, slots=500)
    requests = [simulation.submit([index, 1, 2], max_tokens=20) for index in range(5)]
    simulation.fails = lambda ledger: any(s.owner.request is requests[2] and s.output for s in ledger.sequences)
    simulation.run_until_ended()
    endings = [simulation.outcomes[request][0].finish_reason for request in requests]
    assert endings == ["length", "length", "error", "length", "length"]


def test_the_integrity_check_notices_a_lost_slot():
    simulation = Simulation(slots=100, checked=True)
    simulation.submit([1, 2, 3], max_tokens=9)
    simulation.step()
    simulation.scheduler._tree.allocate(1)
    with pytest.raises(AssertionError):
        simulation.scheduler.check_integrity()


def test_a_request_that_fails_beside_its_guesses_leaves_nothing_uncomputed_in_the_cache():
    class DeadEnd(SlowGrammar):
        ready = True

        def advance(self, token_id):
            self._dead_ends = 1

    simulation = Simulation(slots=100, checked=True, speculation=Speculation(64, DraftModel(blind_guess, 0)))
    grammar = DeadEnd(random.Random(1))
    failed = simulation.submit([1, 2], max_tokens=9, new_constraint=lambda: grammar)
    simulation.run_until_ended()
    [outcome] = simulation.outcomes[failed]
    assert (outcome.finish_reason, len(outcome.tokens)) == ("error", 1)
    later = simulation.submit([1, 2, *outcome.tokens, 3], prompt_scores=ScoreSpec())
    simulation.run_until_ended()
    assert_right(*simulation.outcomes[later])


def test_a_fork_runs_rows_again_only_where_its_window_is_gone():
    simulation = Simulation(slots=2000, rows=20, window=30, windows=5, checked=True)
    stem, windows = [place * place % V for place in range(500)], simulation.runner.windows

    def repeated_rows(prompt):
        before, request = windows.repeated_rows, simulation.submit(prompt, max_tokens=3)
        simulation.run_until_ended()
        assert_right(*simulation.outcomes[request])
        return windows.repeated_rows - before

    assert repeated_rows(stem) == 0
    assert repeated_rows([*stem[:490], 5, 5]) == 0
    assert repeated_rows([*stem[:100], 5, 5]) == 100
    # What lies behind every window goes first, so both the first request's end and that fork are still there.
    assert repeated_rows([7] * 600) == 0
    assert repeated_rows([*stem[:100], 7, 7]) == repeated_rows([*stem, 7, 7]) == 0


def test_samples_of_one_prompt_share_its_window():
    simulation = Simulation(slots=2000, rows=200, window=100, windows=4, checked=True)
    simulation.submit([1] * 90, samples=50, max_tokens=4, temperature=1)
    simulation.step()
    assert simulation.scheduler.stats().running == 50
