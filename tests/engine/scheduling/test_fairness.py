"""Who waits for whom, in steps."""

import random

import pytest

from logitd.engine.cache.prefix_tree import PrefixTree
from logitd.engine.scheduling.policy import PATIENCE
from logitd.engine.scores import ScoreSpec
from tests.support.simulation import Simulation, V


def text(length, seed=0):
    return random.Random(seed).choices(range(V), k=length)


LARGE = {
    "256 samples": ({}, [1] * 9, {"samples": 256, "max_tokens": 40}),
    "more samples than seats": ({"seats": 16}, [1] * 9, {"samples": 256, "max_tokens": 10}),
    "two samples and one seat": ({"seats": 1}, [1] * 9, {"samples": 2, "max_tokens": 200}),
    "more samples than rows": ({"rows": 32}, [1] * 9, {"samples": 256, "max_tokens": 20}),
    "samples that fill the cache": ({"slots": 2000}, [1] * 9, {"samples": 256, "max_tokens": 40}),
    "512 scored prompts": ({}, [1], {"endings": [text(64, n) for n in range(512)], "prompt_scores": ScoreSpec()}),
    "a 16,000-token prompt": ({}, text(16_000), {"max_tokens": 1}),
    "a prompt that fills the cache": ({"slots": 16_000}, text(16_000), {"max_tokens": 1}),
    "the whole vocabulary": ({"entries": 20 * V}, text(600), {"prompt_scores": ScoreSpec(k=V)}),
}


@pytest.mark.parametrize("client", ["", "another key"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", LARGE)
def test_a_one_token_request_passes_a_large_one(name, overlap, client):
    settings, prompt, fields = LARGE[name]
    alone, shared = (Simulation(overlap=overlap, **settings) for _ in range(2))
    alone.submit(prompt, **fields)
    alone.run_until_ended()
    large = shared.submit(prompt, **fields)
    for seed in range(1, 4):
        for _ in range(seed + 1):
            shared.step()
        assert shared.steps_until_first_result(text(12, seed), max_tokens=1, client=client) <= 3
    assert large not in shared.ended_at
    shared.run_until_ended()
    assert shared.scheduler.stats().forward_rows < 1.05 * alone.scheduler.stats().forward_rows + 3 * 12


def test_keys_share_the_budget_however_many_requests_each_sends():
    simulation = Simulation()
    flood = [simulation.submit(text(500, n), client="a") for n in range(80)]
    few = [simulation.submit(text(500, -n), client="b") for n in range(1, 11)]
    simulation.run_until_ended(*few)
    assert 8 <= sum(request in simulation.ended_at for request in flood) <= 12


def test_keys_share_the_seats():
    simulation = Simulation(seats=8)
    for n in range(30):
        simulation.submit(text(5, n), max_tokens=300, client="a")
    simulation.step()
    late = [simulation.submit(text(5, -n), max_tokens=300, client="b") for n in range(1, 31)]
    for _ in range(10):
        simulation.step()
    assert sum(request in simulation.first_result_at for request in late) == 4


def test_two_large_requests_take_turns():
    simulation = Simulation()
    first, second = simulation.submit(text(19_000)), simulation.submit(text(3000, 1))
    simulation.run_until_ended(second)
    assert first not in simulation.ended_at and simulation.steps <= 8


def test_a_better_priority_goes_first_and_takes_a_seat():
    simulation = Simulation(seats=1)
    requests = {priority: simulation.submit(text(5, priority), max_tokens=10, priority=priority) for priority in (5, 0)}
    simulation.step()
    requests[-1] = simulation.submit(text(5), max_tokens=10, priority=-1)
    simulation.run_until_ended()
    assert sorted(requests, key=lambda priority: simulation.ended_at[requests[priority]]) == [-1, 0, 5]


def test_priority_gives_a_key_nothing_over_another():
    simulation = Simulation()
    for n in range(50):
        simulation.submit(text(1000, n), client="a", priority=-(2**63))
    assert simulation.steps_until_first_result(text(9), max_tokens=1, client="b") <= 3


@pytest.mark.parametrize(
    ("settings", "waiter", "flood"),
    [
        ({"rows": 64}, {"priority": 9}, {}),
        ({"seats": 2}, {"priority": 9, "max_tokens": 30}, {"max_tokens": 5}),
        ({"slots": 300}, {"endings": [text(240)]}, {"max_tokens": 9}),
        ({"seats": 1}, {"samples": 2, "max_tokens": 30}, {"max_tokens": 1}),
    ],
    ids=["for rows", "for a seat", "for room in the cache", "among brief requests"],
)
def test_no_request_starves(settings, waiter, flood):
    simulation = Simulation(**settings)
    for step in range(20 * PATIENCE):
        while len(simulation.scheduler.requests) < 8:
            simulation.submit(text(40, len(simulation.outcomes)), **flood)
        if step == 5:
            request = simulation.submit(text(30, -1), **waiter)
        simulation.step()
        if step > 5 and request in simulation.ended_at:
            return
    pytest.fail("it starved")


def test_neighbours_share_their_prefix_in_a_cache_that_holds_few():
    simulation = Simulation(slots=4000)
    for group in range(20):
        for question in range(5):
            prompt = [*text(1500, group), question]
            simulation.submit(prompt, endings=[[0, 1], [1, 1], [2, 1]], prompt_scores=ScoreSpec(), score_from=1501)
    simulation.run_until_ended()
    assert simulation.scheduler.stats().forward_rows <= 20 * (1500 + 5 * 7)


def test_a_context_is_matched_once(monkeypatch):
    """However many continuations share it, and however long its request waits for room."""
    walked, match = [], PrefixTree.match
    monkeypatch.setattr(PrefixTree, "match", lambda *arguments: walked.append(len(path := match(*arguments))) or path)
    simulation, context = Simulation(slots=10_000), text(9000)
    simulation.submit(context)
    simulation.run_until_ended()
    walked.clear()
    simulation.submit(text(500, 1), max_tokens=100)
    blocked = simulation.submit(context, endings=[text(900, n) for n in range(8)])
    simulation.run_until_ended()
    assert simulation.ended_at[blocked] > 100
    assert sum(walked) < 1.1 * len(context)
