"""Compares the engine's greedy results with transformers'."""

import random

import numpy as np

from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from tests.support.models import reference_logprobs

V = 500


def assert_matches_transformers(model, outcome, tolerance=1e-3):
    prompt, k = outcome.prompt, outcome.request.scores.k
    ids = prompt + outcome.tokens
    expected = reference_logprobs(model, ids[:-1])
    rows = np.concatenate([outcome.prompt_rows[1:], outcome.rows])
    assert rows["token_id"].tolist() == ids[1:]
    assert outcome.tokens == expected[len(prompt) - 1 :].argmax(-1).tolist()
    np.testing.assert_allclose(rows["logprob"], expected[np.arange(len(rows)), ids[1:]], atol=tolerance, rtol=0)
    np.testing.assert_allclose(rows["top_logprobs"], -np.sort(-expected)[:, :k], atol=tolerance, rtol=0)
    chosen = np.take_along_axis(expected, rows["top_ids"], 1)
    np.testing.assert_allclose(rows["top_logprobs"], chosen, atol=tolerance, rtol=0)


def greedy(prompt, max_tokens=6):
    spec = ScoreSpec(k=5)
    return {"prompt": prompt, "max_tokens": max_tokens, "sampling": Sampling(0), "prompt_scores": spec, "scores": spec}


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(3, V) for _ in range(length)] for length in lengths]
