"""Draws and reported values, against the same steps in NumPy on transformers' logits."""

from collections import Counter

import numpy as np
import pytest
import torch

from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from logitd.errors import InvalidRequestError
from tests.support.engine import Driver
from tests.support.models import reference_logprobs, reference_model, tiny_model

V = 50
PROMPT = [3, 4, 5, 4]


@pytest.fixture(scope="module")
def driver():
    with Driver(tiny_model(vocab_size=V)) as driver:
        yield driver


@torch.no_grad()
def raw_logits(ids):
    return reference_model(str(tiny_model(vocab_size=V)))(torch.tensor([ids])).logits[0, -1].double().numpy()


def normalized(logits):
    return logits - np.logaddexp.reduce(logits)


def in_nucleus(logits, top_p):
    probabilities = np.exp(normalized(logits))
    return np.array([probabilities[probabilities > p].sum() < top_p for p in probabilities])


def processed_logits(sampling, output):
    logits = raw_logits(PROMPT + output)
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    for token in {*PROMPT, *output}:
        logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(output).items():
        logits[token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    if sampling.allowed_token_ids:
        logits[np.setdiff1d(range(V), sampling.allowed_token_ids)] = -np.inf
    logits /= sampling.temperature
    logits[np.exp(logits - logits.max()) < sampling.min_p] = -np.inf
    logits[logits < np.sort(logits)[-sampling.top_k]] = -np.inf
    return np.where(in_nucleus(logits, sampling.top_p), logits, -np.inf)


@pytest.mark.parametrize("as_logprobs", [True, False])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=0.6, top_k=9, top_p=0.9, min_p=0.05),
        Sampling(logit_bias={4: 3, 9: -2}, repetition_penalty=1.4, frequency_penalty=0.3, presence_penalty=-0.6),
        Sampling(temperature=2, allowed_token_ids=(1, 8, 49), top_k=2),
    ],
)
def test_processed_values_are_the_distribution_drawn_from(driver, sampling, as_logprobs):
    spec = ScoreSpec(k=V, id_order=True, processed=True, normalized=as_logprobs)
    outcome = driver.run(prompt=PROMPT, max_tokens=12, sampling=sampling, seed=0, scores=spec)
    for index, row in enumerate(outcome.rows):
        expected = processed_logits(sampling, outcome.tokens[:index])
        np.testing.assert_allclose(row["top_logprobs"], normalized(expected) if as_logprobs else expected, atol=1e-4)
        assert np.isfinite(row["logprob"])


def test_raw_values_ignore_every_sampling_setting(driver):
    sampling = Sampling(temperature=0.3, top_k=2, logit_bias={7: 100}, repetition_penalty=2)
    spec = ScoreSpec(k=V, id_order=True, entropy=True, selected=2)
    selected = np.array([9, -1], np.int32)
    (row,) = driver.run(prompt=PROMPT, max_tokens=1, sampling=sampling, scores=spec, selected_ids=selected).rows
    expected = reference_logprobs(tiny_model(vocab_size=V), PROMPT)[-1]
    assert (row["token_id"], row["rank"]) == (7, (expected > expected[7]).sum() + 1)
    np.testing.assert_allclose(row["top_logprobs"], expected, atol=1e-4)
    np.testing.assert_allclose(row["entropy"], -np.exp(expected) @ expected, atol=1e-4)
    np.testing.assert_array_equal(row["selected_logprobs"], [row["top_logprobs"][9], np.nan])


def test_values_can_be_scaled_and_renormalised_over_the_nucleus(driver):
    spec = ScoreSpec(k=V, id_order=True, temperature=0.5, top_p=0.7)
    (row,) = driver.run(prompt=PROMPT, max_tokens=1, scores=spec).rows
    scaled = raw_logits(PROMPT) / 0.5
    expected = normalized(np.where(in_nucleus(scaled, 0.7), scaled, -np.inf))
    np.testing.assert_allclose(row["top_logprobs"], expected, atol=1e-4)


@pytest.mark.parametrize("varied", ["seed", "sample_index"])
def test_draws_follow_the_distribution(driver, varied):
    sampling, count = Sampling(temperature=1.5, top_k=10), 4000
    request = {"prompt": PROMPT, "max_tokens": 1, "sampling": sampling, "seed": 0}
    outcomes = driver.run_all(*({**request, varied: index} for index in range(count)))
    drawn = np.bincount([outcome.tokens[0] for outcome in outcomes], minlength=V)
    expected = np.exp(normalized(processed_logits(sampling, []))) * count
    assert not drawn[expected == 0].any()
    kept = expected > 0
    assert ((drawn[kept] - expected[kept]) ** 2 / expected[kept]).sum() < 27.9  # Chi-square, 9 degrees, p = 0.001.


def test_unseeded_draws_differ(driver):
    first, second = driver.run_all(*[{"prompt": PROMPT, "max_tokens": 40}] * 2)
    assert first.tokens != second.tokens


def test_min_tokens_holds_the_stop_id_back(driver):
    sampling = Sampling(temperature=0, logit_bias={7: 100}, min_tokens=3)
    outcome = driver.run(prompt=PROMPT, max_tokens=9, sampling=sampling, stop_ids=frozenset({7}))
    assert (outcome.tokens.index(7), len(outcome.tokens), outcome.finish_reason) == (3, 4, "stop")


def test_a_bad_word_is_banned_at_its_last_token(driver):
    sampling = Sampling(temperature=0, logit_bias={6: 100, 7: 75, 8: 50}, bad_words=((6,), (7, 7, 7)))
    assert driver.run(prompt=PROMPT, max_tokens=6, sampling=sampling).tokens == [7, 7, 8, 7, 7, 8]


def test_bans_that_leave_no_token_fail_that_task_alone(driver):
    sampling = Sampling(allowed_token_ids=(6,), bad_words=((6, 6),))
    request = {"prompt": PROMPT, "max_tokens": 5}
    failed, fine = driver.run_all({**request, "sampling": sampling}, request)
    assert isinstance(failed.cause, InvalidRequestError)
    assert (failed.tokens, fine.finish_reason) == ([6], "length")
