"""What belongs to a request is made and held once, however many choices it has."""

import os
import threading
import tracemalloc
from concurrent.futures import CancelledError

import pytest

from logitd import LLM, EngineError, SamplingParams
from logitd.cancellation import run_cancellable
from logitd.engine.logit_edits import RequestEdits
from logitd.frontend.score_params import ScoreParams
from logitd.tokenization.encoder import Encoder
from tests.support.llm import tiny_llm, wait_until_idle
from tests.support.models import tiny_model

MIB = 2**20


def charged_and_peak(llm, make_job):
    """The bytes that a job says it holds, and the most that Python holds for it up to its place in the scheduler."""
    tracemalloc.start()
    try:
        job = make_job(llm._frontend)
        llm._engine.pause("keep").result()
        llm._engine.submit(job.request, lambda _: None)
        llm._engine.pause("keep").result()
        llm._engine.abort(job.request)
        wait_until_idle(llm)
        return job.held_bytes, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_context_is_held_once():
    params = ScoreParams(context=[1000] * 100_000, continuations=[[token] for token in range(4096)])
    with LLM(tiny_model(max_position_embeddings=131_072), max_num_seqs=4) as llm:
        charged, peak = charged_and_peak(llm, lambda frontend: frontend.score(params))
    assert peak < 1.2 * charged < 24 * MIB


def test_a_large_bias_is_held_once():
    params = SamplingParams(logit_bias=dict.fromkeys(range(49_000), 1.0), n=128)
    charged, peak = charged_and_peak(tiny_llm(), lambda frontend: frontend.complete([[5]] * 32, params))
    assert peak < 1.2 * charged < 24 * MIB


def test_a_large_bias_gives_the_bits_of_a_small_one():
    def logits(bias):
        params = SamplingParams(logit_bias=bias, logprobs=5, logprobs_mode="processed_logits", seed=0, n=3)
        return [sample.logprobs for sample in tiny_llm().generate("The sky", params, use_tqdm=False)[0].outputs]

    assert logits({7: 9.5}) == logits(dict.fromkeys(range(49_000), 0.0) | {7: 9.5}) != logits({})


def test_a_mask_of_allowed_ids_is_built_once(monkeypatch):
    sizes, bits = [], RequestEdits.bits
    monkeypatch.setattr(
        RequestEdits, "bits", lambda edits, ids: sizes.append(len(ids := list(ids))) or bits(edits, ids)
    )
    params = SamplingParams(allowed_token_ids=list(range(100, 40_100)), n=4, max_tokens=9, ignore_eos=True)
    [result] = tiny_llm().generate("The sky", params, use_tqdm=False)
    assert all(100 <= token < 40_100 for sample in result.outputs for token in sample.token_ids)
    assert sum(sizes) == 40_000


def test_tokenising_stops_when_its_client_has_left(monkeypatch):
    left, calls, encode = threading.Event(), [], Encoder.encode

    def leave_at_the_third(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            left.set()
        return encode(*arguments, **options)

    params = ScoreParams(items=[{"context": "The sky is", "continuations": [" blue"]}] * 1000)
    frontend = tiny_llm()._frontend
    monkeypatch.setattr(Encoder, "encode", leave_at_the_third)
    with pytest.raises(CancelledError):
        run_cancellable(lambda: frontend.score(params), left)
    assert len(calls) == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang():
    llm = tiny_llm()
    if not (child := os.fork()):
        status = 1
        try:
            threading.Timer(30, os._exit, [2]).start()
            llm.score("The sky is", [" blue"])
        except EngineError as error:
            llm.close()
            status = int("forked" not in str(error))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert llm.score("The sky is", [" blue"]).results[0].logprob < 0
