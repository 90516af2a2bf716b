"""Whatever else the engine is doing, a task's results equal its solo, cold results bit for bit."""

import random
from functools import cache, partial

import numpy as np
import pytest

from logitd.engine.backends.cpu.backend import CpuBackend
from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from logitd.engine.startup import tuned_backend
from logitd.errors import InvalidRequestError
from tests.support.engine import Driver
from tests.support.families import rope, tiny_family
from tests.support.models import tiny_model
from tests.support.parallel import follow_in_threads

V = 300
ALONE = {"enable_prefix_caching": False, "kv_cache_tokens": 1000, "speculative_model": "none"}
SPECS = [
    None,
    ScoreSpec(),
    ScoreSpec(k=3),
    ScoreSpec(k=20),
    ScoreSpec(k=50),
    ScoreSpec(k=V, id_order=True),
    ScoreSpec(k=2, entropy=True, temperature=0.7),
]
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0),
    Sampling(),
    Sampling(temperature=1.3, top_p=0.8, top_k=40),
    Sampling(repetition_penalty=1.3, frequency_penalty=0.5),
    Sampling(temperature=0, allowed_token_ids=range(9), bad_words=[(1, 2), (3, 3, 3)], presence_penalty=0.1),
    Sampling(min_tokens=3, logit_bias={5: 4.0}),
]


class LikeAGpu(CpuBackend):
    """The CPU kernels, driven as a card is: steps overlap, rows are padded, and results arrive only at a fence."""

    overlap = slow_capture = captures_head = True
    head_chunk_bytes = 7 * 4 * V

    def __init__(self, device, dtype):
        super().__init__(device, dtype)
        self._downloads = []

    def bucket(self, rows):
        return next((bucket for bucket in (4, 16, 24) if rows <= bucket), None)

    def capture(self, step):
        """The CPU cannot record the head, which has torch's operations too."""
        return super().capture(step) if isinstance(step, partial) else step

    def download(self, tensor):
        self._downloads.append((host := np.full_like(tensor.numpy(), -7), tensor.clone()))
        return host

    def fence(self):
        downloads, self._downloads = self._downloads, []
        return lambda: [np.copyto(host, tensor.numpy()) for host, tensor in downloads]


def model():
    return tiny_model("mistral", vocab_size=V, sliding_window=70)


@cache
def solo_driver(dtype, device, quantization=None, served=None):
    return Driver(served or model(), dtype=dtype, device=device, quantization=quantization, **ALONE)


def random_requests(rng, count):
    stems = [[rng.randrange(V) for _ in range(rng.choice([1, 5, 40, 100]))] for _ in range(3)]
    for _ in range(count):
        stem = rng.choice(stems)
        prompt = stem[: rng.choice([len(stem), rng.randint(1, len(stem))])]
        prompt = prompt + [rng.randrange(3) for _ in range(rng.choice([0, 0, 1, 3, 20]))]
        yield {
            "prompt": prompt,
            "prompt_scores": rng.choice(SPECS),
            "score_from": rng.choice([0, 0, rng.randrange(len(prompt))]),
            "max_tokens": rng.choice([0, 1, 1, 2, 9, 30]),
            "sampling": rng.choice(SAMPLINGS),
            "scores": rng.choice([*SPECS, ScoreSpec(k=4, processed=True)]),
            "seed": rng.randrange(2),
            "stop_ids": frozenset(rng.sample(range(V), 12)),
            "cache_salt": rng.choice(["", "", "", "other"]),
            "client": rng.choice("ab"),
            "priority": rng.choice([0, 0, 1]),
        }


def assert_all_slots_accounted_for(driver):
    stats = driver.engine.stats()
    assert (stats.running, stats.waiting, stats.held_slots) == (0, 0, 0)
    driver.engine.reset_prefix_cache().result()
    driver.engine._scheduler.check_integrity()
    assert driver.engine.stats().cached_slots == 0


@pytest.mark.parametrize("like_a_gpu", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_any_mix_equals_solo(seed, like_a_gpu):
    assert_a_mix_equals_solo(model(), seed, like_a_gpu)


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text", "gpt_oss"])
@pytest.mark.parametrize("seed", range(2))
def test_any_mix_equals_solo_with_every_mechanism(name, seed):
    positions = {} if name == "gemma4_text" else rope()  # No longer a context than the draft model has.
    assert_a_mix_equals_solo(
        tiny_family(name, vocab_size=V, max_position_embeddings=8192, **positions), seed, like_a_gpu=seed % 2
    )


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 48))])
def test_any_mix_equals_solo_with_recurrent_states(seed, monkeypatch):
    monkeypatch.setattr("logitd.engine.startup.SPARE_STATES", 0 if seed % 3 else 50)
    monkeypatch.setattr("logitd.engine.cache.states.INTERVAL", 24)
    assert_a_mix_equals_solo(tiny_family("qwen3_5_text", vocab_size=V), seed, like_a_gpu=seed % 2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), [("llama", 3), ("qwen3_5_text", 1)])
def test_any_mix_on_two_processes_equals_solo_on_one(name, seed, monkeypatch):
    follow_in_threads(monkeypatch)
    assert_a_mix_equals_solo(tiny_family(name, vocab_size=V), seed, like_a_gpu=True, processes=2)


def assert_a_mix_equals_solo(served, seed, like_a_gpu, processes=1):
    rng = random.Random(seed)
    settings = {
        "dtype": rng.choice(["bfloat16", "float32"]),
        "device": "cpu" if like_a_gpu else "auto",
        "max_num_batched_tokens": rng.choice([3, 16, 50, 512]),
        "max_num_seqs": rng.choice([2, 7, 64]),
        "kv_cache_tokens": rng.choice([150, 200, 5000]),
        "enable_prefix_caching": rng.random() < 0.8,
        "tensor_parallel_size": processes,
    }
    # The model is its own best draft, and one with other weights is a poor one.
    settings["speculative_model"] = str(rng.choice(["none", "ngram", served, tiny_model(vocab_size=V - 9, seed=1)]))
    settings["quantization"] = rng.choice([None, "int8"]) if settings["dtype"] == "bfloat16" else None
    requests = list(random_requests(rng, 40))
    with Driver(served, LikeAGpu if like_a_gpu else tuned_backend, **settings) as driver:
        outcomes, aborted = [], set()
        while len(outcomes) < len(requests):
            outcomes += driver.submit(*requests[len(outcomes) :][: rng.choice([1, 3, 12])])
            for _ in range(rng.randrange(6)):
                if not all(outcome.finish_reason for outcome in outcomes):
                    driver.read_step()
            if rng.random() < 0.4:
                aborted.add(victim := rng.choice(outcomes[-8:]).request)
                driver.engine.abort(victim)
        driver.wait(outcomes)
        assert_all_slots_accounted_for(driver)
    for request, outcome in zip(requests, outcomes, strict=True):
        solo = solo_driver(settings["dtype"], settings["device"], settings["quantization"], served).run(**request)
        if outcome.finish_reason == "abort":
            assert outcome.request in aborted
            assert solo.records.startswith(outcome.records)
            assert solo.tokens[: len(outcome.tokens)] == outcome.tokens
        else:
            assert outcome.finish_reason in ("stop", "length")
            assert outcome.bits == solo.bits


@pytest.mark.parametrize("factory", [tuned_backend, LikeAGpu])
def test_preempted_twins_equal_solo(factory):
    """Equal samples fill the cache with equal tokens, which merge when their sequences leave."""
    request = {"prompt": [7] * 10, "max_tokens": 60, "seed": 1, "scores": ScoreSpec(k=2)}
    with Driver(model(), factory, device="cpu", kv_cache_tokens=100) as driver:
        outcomes = driver.run_all(*[{**request, "samples": 3}] * 3)
        assert driver.engine.stats().preemptions > 0
        assert_all_slots_accounted_for(driver)
    solos = [solo_driver("float32", "cpu").run(**request, sample_index=index).bits for index in range(3)]
    assert [outcome.bits for outcome in outcomes] == solos * 3
    assert solos[0] != solos[1] != solos[2]


def test_a_sample_scored_afterwards_has_the_same_bits():
    solo, spec = solo_driver("bfloat16", "auto"), ScoreSpec(k=5)
    sample = solo.run(prompt=[1, 2, 3], max_tokens=150, scores=spec)
    scored = solo.run(prompt=[1, 2, 3, *sample.tokens, *[9] * 300], prompt_scores=spec, score_from=3)
    assert scored.prompt_rows[:150].tobytes() == sample.records


class Counting:
    """A grammar that allows only the ids above the last one, and has a dead end after `most` tokens."""

    ready = True

    def __init__(self, most, on_mask):
        self._tokens, self._most, self._on_mask = [-1], most, on_mask

    def allowed(self):
        self._on_mask()
        if len(self._tokens) > self._most:
            raise InvalidRequestError("a dead end")
        ids = np.arange(320)
        return np.packbits((ids > self._tokens[-1]) & (ids < self._tokens[-1] + 9), bitorder="little").view(np.int32)

    def advance(self, token_id):
        self._tokens.append(token_id)

    def fork(self):
        return None


def test_masks_are_made_while_the_model_runs_and_change_no_bits():
    def requests(on_mask):
        common = {"prompt": [4, 5], "max_tokens": 6, "seed": 1, "scores": ScoreSpec(k=2)}
        return [common | {"new_constraint": partial(Counting, most, on_mask)} for most in (9, 3)] + [common]

    launched, before_masks = [], []
    with Driver(model(), LikeAGpu, device="cpu", dtype="float32", **ALONE) as driver:
        launch = driver.engine._runner.launch
        driver.engine._runner.launch = lambda step: launched.append(step) or launch(step)
        outcomes = driver.run_all(*requests(lambda: before_masks.append(launched[-1])))
    assert len(before_masks) == 10 and all(step.head == [] for step in before_masks)
    assert [outcome.finish_reason for outcome in outcomes] == ["length", "error", "length"]
    solo = solo_driver("float32", "cpu")
    assert [outcome.bits for outcome in outcomes] == [solo.run(**request).bits for request in requests(lambda: None)]
