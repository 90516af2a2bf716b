"""The CUDA back end as a whole: under the engine, and where only a card can show it."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.layers import Attention, Batch
from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, ON_CARD, cuda_backend
from tests.support.engine import Driver
from tests.support.models import reference_logprobs, tiny_model

pytestmark = INTERPRETER_WARNINGS
needs_card = pytest.mark.skipif(not ON_CARD, reason="needs a GPU")

SPEC = ScoreSpec(k=3)
TOLERANCE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
# The interpreter is too slow for steps beyond the largest captured one.
LENGTHS, BUDGET = ((1, 70, 300, 1500), 1200) if ON_CARD else ((2, 17), 12)


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", vocab_size=500, head_dim=16, num_hidden_layers=2 if ON_CARD else 1)


@pytest.fixture(scope="module", params=["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def driver(request, model):
    settings = {"max_num_batched_tokens": BUDGET, "max_num_seqs": 8, "kv_cache_tokens": 4096, "max_model_len": 2048}
    with Driver(model, cuda_backend, device=DEVICE, dtype=request.param, **settings) as driver:
        yield driver


def requests(salt):
    rng = np.random.default_rng(0)
    common = {"max_tokens": 3, "seed": 1, "prompt_scores": SPEC, "scores": SPEC, "cache_salt": salt}
    return [
        {"prompt": rng.integers(500, size=length).tolist(), "sampling": Sampling(index % 2, top_p=0.9), **common}
        for index, length in enumerate(LENGTHS)
    ]


def all_rows(outcome):
    return np.concatenate([outcome.prompt_rows[1:], outcome.rows])


def test_a_tiny_model_matches_transformers_and_keeps_its_bits(driver, model):
    together = driver.run_all(*requests("together"))
    for outcome in together:
        ids = outcome.prompt + outcome.tokens
        expected, rows = reference_logprobs(model, ids[:-1]), all_rows(outcome)
        tolerance = TOLERANCE[driver.engine.config.dtype]
        np.testing.assert_allclose(rows["logprob"], expected[np.arange(len(rows)), ids[1:]], atol=tolerance)
        np.testing.assert_allclose(rows["top_logprobs"], -np.sort(-expected)[:, : SPEC.k], atol=tolerance)
        rescored = driver.run(prompt=ids, prompt_scores=SPEC, cache_salt="rescored")
        assert rescored.prompt_rows[1:].tobytes() == rows.tobytes()
    assert [driver.run(**request).bits for request in requests("alone")] == [outcome.bits for outcome in together]


@needs_card
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_only_the_fence_waits_for_the_card(driver):
    shaped = {"sampling": Sampling(logit_bias={1: 2.0}, repetition_penalty=1.1, allowed_token_ids=(1, 2, 3))}
    wide = {"scores": ScoreSpec(k=400, entropy=True, temperature=0.5, top_p=0.9)}
    first, *others = requests("unsynchronised")
    torch.cuda.set_sync_debug_mode("error")  # It lets events be waited for, and nothing else.
    try:
        outcomes = driver.run_all(first | shaped, first | wide, *others)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {outcome.finish_reason for outcome in outcomes} == {"length"}


@needs_card
def test_a_cache_of_over_two_billion_values_is_addressed_rightly():
    backend, slots = cuda_backend(torch.device(DEVICE), torch.float16), 2**23 + 16
    slot, zero, one = torch.tensor([[slots - 1], [0], [1]], dtype=torch.int32, device=DEVICE)
    layer = Attention(1, 1, 128, 0.1)
    cache, qkv = backend.new_cache(slots, layer), torch.randn(1, 3 * 128, device=DEVICE)
    out = backend.empty(1, 128, dtype=torch.float16)
    backend.attend(qkv, layer, cache, Batch(zero, zero, slot, zero, zero, one, slot[None]), out)
    assert torch.equal(cache[0, -1, 1], qkv[0, 256:].half())
    assert torch.equal(out[0], cache[0, -1, 1])


@pytest.mark.parametrize(("others", "share", "expected"), [(0, 0.5, 29), (30, 0.5, 29), (60, 0.9, 9)])
def test_the_memory_share_leaves_out_what_the_process_held_before(monkeypatch, others, share, expected):
    """In GiB, on a made-up card of 80: the weights take 10, and the worst step 1 more."""
    module = pytest.importorskip("logitd.engine.backends.cuda.backend")
    cuda = Mock(memory_reserved=Mock(side_effect=[others << 30, others + 10 << 30]))
    cuda.max_memory_reserved.return_value = others + 11 << 30
    cuda.mem_get_info.return_value = (70 - others << 30, 80 << 30)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(module, "describe", lambda _: Card("H100", 90, 132, 227 << 10, 80 << 30))
        budget = module.CudaBackend(torch.device("cuda"), torch.float16).cache_budget(lambda: None, share)
    assert budget == (expected << 30) - (768 << 20)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_engines_on_two_cards_agree(model):
    settings = {"max_num_batched_tokens": 64, "kv_cache_tokens": 4096}
    with Driver(model, device="cuda:0", **settings) as first, Driver(model, device="cuda:1", **settings) as second:
        assert first.run(**requests("")[1]).bits == second.run(**requests("")[1]).bits


def test_buckets_are_few_and_never_too_small():
    backend = cuda_backend(torch.device(DEVICE), torch.float16)
    buckets = {rows: bucket for rows in range(1, 2000) if (bucket := backend.bucket(rows))}
    assert all(rows <= bucket < rows + 64 and buckets[bucket] == bucket for rows, bucket in buckets.items())
    assert len(set(buckets.values())) < 25
    assert backend.default_sequences in buckets
