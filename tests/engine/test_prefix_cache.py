"""Nothing is computed or scored twice."""

import tracemalloc

import pytest

from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from tests.support.engine import Driver
from tests.support.models import tiny_model

STEM = list(range(100, 200))


@pytest.fixture
def driver():
    with Driver(
        tiny_model(vocab_size=500), max_num_batched_tokens=64, kv_cache_tokens=320, speculative_model="none"
    ) as driver:
        yield driver


def work(driver, *requests):
    """The rows that the model and the head ran."""
    before = driver.engine.stats()
    driver.run_all(*requests)
    after = driver.engine.stats()
    return after.forward_rows - before.forward_rows, after.head_rows - before.head_rows


def echoed(prompt, k=1, **fields):
    spec = ScoreSpec(k=k)
    return {"prompt": prompt, "prompt_scores": spec, "scores": spec, "max_tokens": 1, "sampling": Sampling(0), **fields}


def test_a_repeated_prompt_runs_neither_the_model_nor_the_head(driver):
    assert work(driver, echoed(STEM)) == (100, 100)
    assert work(driver, echoed(STEM, k=20)) == (0, 0)
    assert work(driver, echoed(STEM, k=50)) == (0, 100)


def test_scores_are_added_to_a_prompt_that_was_cached_without_them(driver):
    assert work(driver, {"prompt": STEM}) == (100, 0)
    assert work(driver, echoed(STEM)) == (0, 100)


def test_requests_in_flight_share_down_to_the_token(driver):
    endings = [[1, 2], [1, 3], [4]]
    assert work(driver, *(echoed(STEM + ending) for ending in endings)) == (104, 103 + len(endings))


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_one_prefill(caching):
    with Driver(tiny_model(vocab_size=500), enable_prefix_caching=caching, speculative_model="none") as driver:
        assert work(driver, {"prompt": STEM, "max_tokens": 3, "samples": 8}) == (100 + 8 * 2, 8 * 3)
        assert work(driver, {"prompt": STEM}) == (0 if caching else 100, 0)


def test_generated_tokens_are_cached(driver):
    tokens = driver.run(prompt=STEM, max_tokens=10).tokens
    assert driver.run(prompt=STEM + tokens).opening.cached_tokens == 109


def test_salts_share_nothing(driver):
    driver.run(**echoed(STEM))
    assert work(driver, echoed(STEM, cache_salt="another tenant")) == (100, 100)


def test_the_least_recently_used_ends_are_evicted_first(driver):
    first, second, third, fourth = ([token] * 100 for token in range(4))
    for prompt in (first, second, third, first, fourth):
        driver.run(prompt=prompt)
    assert driver.run(prompt=first).opening.cached_tokens == 100
    assert driver.run(prompt=second).opening.cached_tokens == 20


def test_scoring_a_long_prompt_never_holds_all_its_logits(monkeypatch):
    with Driver(tiny_model(), max_num_batched_tokens=4096) as driver:
        model, sizes = driver.engine._runner.model, []
        project = model.project
        monkeypatch.setattr(model, "project", lambda x, out, *rest: (sizes.append(out.nbytes), project(x, out, *rest)))
        tracemalloc.start()
        rows = driver.run(prompt=list(range(4000)), prompt_scores=ScoreSpec(k=5)).prompt_rows
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(rows) == 4000
        assert max(sizes) <= driver.engine._runner.backend.head_chunk_bytes < sum(sizes)
        assert peak < 16 << 20
