"""Pauses, weight updates, faults and start-up mistakes."""

import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file

from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from logitd.errors import EngineError, InvalidRequestError, StartupError
from tests.support.engine import Driver
from tests.support.models import tiny_model

SCORED = {"prompt": list(range(40)), "prompt_scores": ScoreSpec(k=3), "max_tokens": 1, "sampling": Sampling(0)}
LONG = {"prompt": [1, 2, 3], "max_tokens": 1500, "seed": 0, "scores": ScoreSpec()}


def model(seed=0, model_type="llama"):
    return tiny_model(model_type, vocab_size=500, seed=seed)


def fresh(request, seed=0, model_type="llama"):
    with Driver(model(seed, model_type)) as driver:
        return driver.run(**request)


@pytest.fixture
def driver():
    with Driver(model()) as driver:
        yield driver


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_an_update_replaces_the_weights_and_all_cached_results(model_type):
    with Driver(model(0, model_type)) as driver:
        old, fingerprint = driver.run(**SCORED), driver.engine.weights.fingerprint
        driver.engine.update_weights(model(1, model_type)).result()
        assert driver.run(**SCORED).bits == fresh(SCORED, 1, model_type).bits != old.bits
        assert driver.engine.weights.fingerprint != fingerprint


@pytest.mark.parametrize("last", [torch.ones(3), torch.full((500, 64), torch.nan), torch.ones(500, 64).int(), "text"])
def test_a_bad_update_changes_nothing(driver, last):
    with pytest.raises(InvalidRequestError, match=r"lm_head\.weight"):
        driver.engine.update_weights({**load_file(model(1) / "model.safetensors"), "lm_head.weight": last}).result()
    assert driver.run(**SCORED).bits == fresh(SCORED).bits


def test_an_unpaused_update_waits_for_running_requests(driver):
    (outcome,) = driver.submit(LONG)
    driver.engine.update_weights(model(1)).result()
    driver.wait([outcome])
    assert outcome.bits == fresh(LONG).bits
    assert set(outcome.versions) == {0}


def test_a_kept_request_is_recomputed_under_the_new_weights(driver):
    (outcome,) = driver.submit({**LONG, "max_tokens": 8000})
    driver.read_step()
    driver.engine.pause("keep").result()
    driver.engine.update_weights(model(1)).result()
    driver.engine.resume().result()
    while outcome.versions.count(1) < 5:
        driver.read_step()
    switch = outcome.versions.index(1)
    again = {"prompt": LONG["prompt"] + outcome.tokens, "prompt_scores": ScoreSpec(), "score_from": 3}
    assert switch > 0 and outcome.versions == sorted(outcome.versions)
    assert outcome.rows[:switch].tobytes() == fresh(again, 0).prompt_rows[:switch].tobytes()
    assert outcome.rows[switch:].tobytes() == fresh(again, 1).prompt_rows[switch:].tobytes()


@pytest.mark.parametrize(("mode", "ending"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_running_requests_and_holds_new_ones(driver, mode, ending):
    running = driver.submit(LONG)
    driver.engine.pause(mode).result()
    assert driver.engine.stats().running == 0
    held, dropped = driver.submit(SCORED, SCORED)
    driver.engine.abort(dropped.request)
    assert driver.wait([*running, dropped])[0].finish_reason == ending
    assert (dropped.finish_reason, held.opening, driver.engine.stats().waiting) == ("abort", None, 1)
    driver.engine.resume().result()
    assert driver.wait([held])[0].bits == fresh(SCORED).bits


def test_a_step_that_fails_ends_only_the_request_that_causes_it(driver, monkeypatch):
    backend = driver.engine._runner.backend
    summarize, short, latecomers = backend.summarize, {**LONG, "max_tokens": 20}, []
    faulty = {**short, "scores": ScoreSpec(k=33)}

    def fail_on_33(logits, targets, k, **options):
        if k == 33:
            if not latecomers:  # It arrives while the others are being tried again.
                latecomers.extend(driver.submit(faulty))
            raise MemoryError
        return summarize(logits, targets, k, **options)

    monkeypatch.setattr(backend, "summarize", fail_on_33)
    before, culprit, after = driver.run_all(SCORED, faulty, short)
    assert [type(outcome.cause) for outcome in driver.wait([culprit, *latecomers])] == [MemoryError] * 2
    assert (before.bits, after.bits) == (fresh(SCORED).bits, fresh(short).bits)
    assert driver.engine.stats().held_slots == 0


def test_a_hook_that_raises_ends_only_its_request(driver):
    culprit, other = driver.run_all({**LONG, "new_stop_hook": lambda: lambda _: 1 / 0}, SCORED)
    assert isinstance(culprit.cause, ZeroDivisionError)
    assert other.bits == fresh(SCORED).bits


def test_a_broken_device_fails_every_request_and_call(driver, monkeypatch):
    monkeypatch.setattr(driver.engine._runner, "launch", lambda plan: 1 / 0)
    assert all(isinstance(outcome.cause, EngineError) for outcome in driver.run_all(SCORED, LONG))
    assert isinstance(driver.engine.failure, ZeroDivisionError)
    with pytest.raises(EngineError, match="failed"):
        driver.engine.pause("wait").result()


def test_a_stuck_step_shows_as_a_stall(driver):
    entered, release = threading.Event(), threading.Event()
    outcomes = driver.submit({**SCORED, "new_stop_hook": lambda: lambda _: entered.set() or (release.wait() and None)})
    entered.wait()
    assert driver.engine.stalled_for() > 0
    release.set()
    driver.wait(outcomes)
    assert driver.engine.stalled_for() == 0


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"max_model_len": 10**6}, "--max-model-len"),
        ({"max_model_len": 100, "kv_cache_tokens": 99}, "holds 99 tokens"),
        ({"kv_cache_tokens": 10**12}, "Lower --kv-cache-tokens"),
        ({"max_num_batched_tokens": 10**13}, "too little memory"),
        ({"device": "cuda:99"}, "--device cpu"),
    ],
)
def test_a_start_up_mistake_says_what_to_do(settings, advice):
    with pytest.raises(StartupError, match=advice):
        Driver(model(), **settings)


def test_the_scheduler_imports_no_torch():
    code = "import sys, logitd.engine.scheduling.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
