"""The guide's loop, with its real model and its own server flags."""

import shutil

import pytest
import torch

from tests.support.models import reference_model
from tests.support.pages import ADDRESS, arguments, run_page
from tests.support.server import Server

PAGE = "guides/rl-loop.md"


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [name] = arguments(PAGE, "mkdir")
    (folder := tmp_path / name).mkdir()
    yield folder
    shutil.rmtree(folder)  # pytest would keep these 1.6 GB.


@torch.no_grad()
def token_logprobs(model, prompt, continuations):
    rows = []
    for ids in continuations:
        logprobs = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        rows.append(logprobs[range(len(ids)), ids])
    return torch.cat(rows)


def test_the_sampler_follows_the_trainer(checkpoints):
    model, *flags = [checkpoints if word == checkpoints.name else word for word in arguments(PAGE, "logitd serve")]
    with Server(model, *flags) as server:
        guide = run_page(PAGE, {ADDRESS: server.url})
        prompt, samples = guide["prompt"], [rollout["token_ids"] for rollout in guide["rollouts"]]
        results = server.post("/v1/logprobs", context=prompt, continuations=samples)["results"]
    served = torch.tensor([value for result in results for value in result["logprobs"]])
    trained = token_logprobs(guide["policy"], prompt, samples)
    untrained = token_logprobs(reference_model(model), prompt, samples)

    assert guide["updated"]["weight_version"] == 3
    torch.testing.assert_close(served, trained, atol=1e-3, rtol=0)
    # The last rollouts were sampled after two updates.
    torch.testing.assert_close(guide["ratio"], torch.ones_like(guide["ratio"]), atol=1e-3, rtol=0)

    gains = (served - untrained).split([len(sample) for sample in samples])
    assert sum(advantage * gain.sum() for advantage, gain in zip(guide["advantages"], gains, strict=True)) > 0.1
