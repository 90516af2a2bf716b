"""Recurrent states: each row starts from the right one, and few rows run twice. test_same_bits.py has random mixes."""

import random

import numpy as np
import pytest

from logitd.engine.cache.states import StateCache
from logitd.engine.scores import ScoreSpec
from logitd.engine.step import Places, Step
from tests.support.comparison import V, random_prompts
from tests.support.engine import Driver
from tests.support.families import tiny_family


def places(rows):
    return Places(*np.array(rows, np.int32).reshape(-1, 3).T)


@pytest.mark.parametrize("seed", range(30))
def test_chains_may_run_in_any_order(seed, monkeypatch):
    """Here a state is the slots that went into it. Sequences fork, also from rows of the same step, and go back."""
    monkeypatch.setattr("logitd.engine.cache.states.INTERVAL", 7)
    rng, paths, fresh = random.Random(seed), [[] for _ in range(5)], iter(range(1, 5000))
    cache, states, most_rows = StateCache(rng.choice([1, 4, 30]), 5000, 5, 2000), {0: ()}, rng.choice([3, 16, 500])
    for _ in range(20):
        reused, rows, sizes, seats = [], [], [], rng.sample(range(5), rng.randint(1, 5))
        decoding = rng.randint(0, len(seats))
        guessing = rng.randint(0, len(seats) - decoding)
        for index, seat in enumerate(seats):
            if rng.random() < 0.4:
                other = rng.choice(paths)
                paths[seat] = other[: rng.choice([len(other), rng.randint(0, len(other))])]
                reused += [(seat, *place) for place in enumerate(paths[seat])]
            sizes.append(1 if index < decoding else rng.choice([1, 2, 20]))
            for _ in range(sizes[-1]):
                rows.append((seat, len(paths[seat]), slot := next(fresh)))
                paths[seat].append(slot)
        step = Step(places(reused), places(rows), decoding, sizes[decoding:], None, [], guessing)
        cache.enter(step.reused)
        cache.enter(step.rows)
        done = set()
        for (seats, positions, slots), chunk_sizes, (sources, targets, *chains) in cache.plan(step, most_rows):
            assert sum(chunk_sizes) == len(slots) == chains[1].sum() <= most_rows
            for start, size in rng.sample(list(zip(*chains, strict=True)), len(slots)):
                state = None
                for row in range(start, start + size):
                    state = (*(state if sources[row] < 0 else states[sources[row]]), slots[row])
                    assert list(state) == paths[seats[row]][: positions[row] + 1]
                    states |= {targets[row]: state} if targets[row] else {}
                    done.add((seats[row], positions[row], slots[row]))
        assert done >= set(rows)


@pytest.fixture(scope="module")
def driver():
    with Driver(tiny_family("qwen3_5_text"), kv_cache_tokens=8000, speculative_model="none") as driver:
        yield driver


def rows_for(driver, *groups):
    before = driver.engine.stats().forward_rows
    for requests in groups:
        driver.run_all(*requests)
    return driver.engine.stats().forward_rows - before


def test_multiple_choice_costs_little_more_than_its_distinct_tokens_even_one_request_at_a_time(driver):
    examples, *parts = random_prompts(384, *[48] * 8, *[8] * 32)
    prompts = [examples + parts[index // 4] + ending for index, ending in enumerate(parts[8:])]
    requests = [[{"prompt": prompt, "prompt_scores": ScoreSpec(k=1)}] for prompt in prompts]
    assert 1000 < rows_for(driver, *requests) <= 1.2 * 1024
    assert rows_for(driver, *requests) == 0


def test_samples_and_a_next_turn_run_no_row_twice(driver):
    prompt = [V - 1, *random_prompts(99)[0]]
    request = {"prompt": prompt, "max_tokens": 20, "seed": 3, "cache_salt": "turns"}
    assert rows_for(driver, [{**request, "samples": 4}]) == 100 + 4 * 19
    reply = driver.run(**request | {"seed": 4}).tokens
    assert rows_for(driver, [request | {"prompt": [*prompt, *reply, 5, 6], "max_tokens": 1}]) == 3


def test_a_wrong_guess_sends_a_sequence_back_only_to_its_last_step():
    request = {"prompt": [3, 4], "max_tokens": 200, "seed": 0, "temperature": 200}  # So that most guesses are right.
    draft = tiny_family("qwen3_5_text", hidden_size=8)
    with Driver(tiny_family("qwen3_5_text"), speculative_model=str(draft), kv_cache_tokens=300) as driver:
        rows, stats = rows_for(driver, [request]), driver.engine.stats()
        assert 0 < stats.accepted_guesses < stats.guessed_tokens
        assert rows <= 2 * 201 + stats.guessed_tokens - stats.accepted_guesses
        assert driver.engine._drafter.runner.repeated_rows <= 201
