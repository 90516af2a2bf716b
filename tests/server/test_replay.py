"""The sampling mask, the routed experts and the hidden states, against transformers."""

import base64
import io

import numpy as np
import pytest
import torch

from logitd import LLM, InvalidRequestError, SamplingParams, unpack
from tests.support.families import QWEN_EXPERTS, QWEN_WINDOW
from tests.support.models import reference_logprobs, reference_model, tiny_model
from tests.support.server import InProcessServer, joined

GENERATE = "/inference/v1/generate"
PROMPT = list(range(300, 330))


def moe():
    return tiny_model("qwen3_moe", **QWEN_WINDOW, **QWEN_EXPERTS, num_hidden_layers=3, mlp_only_layers=[1])


@pytest.fixture(scope="module")
def flagged():
    with InProcessServer(
        moe(), max_model_len=128, enable_return_routed_experts=True, return_sampling_mask=True
    ) as server:
        yield server


@torch.no_grad()
def reference(ids):
    return reference_model(str(moe()))(torch.tensor([ids]), output_router_logits=True, output_hidden_states=True)


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


@pytest.mark.parametrize("start", [0, 7, len(PROMPT) - 1, len(PROMPT)])
def test_routed_experts_are_the_routers_best_for_every_token_that_ran(flagged, start):
    params = {"max_tokens": 6, "n": 2, "seed": 3, "routed_experts_prompt_start": start}
    choices = flagged.post(GENERATE, token_ids=PROMPT, sampling_params=params)["choices"]
    streamed = joined(flagged.stream(GENERATE, token_ids=PROMPT, sampling_params=params))
    for choice, again in zip(choices, streamed, strict=True):
        wanted = torch.stack(reference(PROMPT + choice["token_ids"][:-1]).router_logits, 1).topk(3).indices[start:]
        assert experts_of(choice).dtype == np.uint8 and choice["logprobs"] is None
        assert experts_of(choice).tolist() == experts_of(again).tolist() == wanted.tolist()


def test_the_mask_is_what_truncation_keeps_and_changes_no_logprob(flagged):
    params = {"max_tokens": 5, "seed": 1, "temperature": 0.5, "top_k": 9, "top_p": 0.7, "logprobs": 2}
    params |= {"logprobs_mode": "processed_logprobs", "return_routed_experts": False}
    [choice] = flagged.complete(PROMPT, return_token_ids=True, **params)["choices"]
    wanted = []
    for row in torch.tensor(reference_logprobs(moe(), PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]):
        best = (row / 0.5).topk(9)
        shares = best.values.softmax(0)
        wanted.append(best.indices[shares.cumsum(0) - shares < 0.7].tolist())
    assert choice.pop("sampling_mask") == wanted and all(1 < len(ids) < 9 for ids in wanted)
    assert [choice] == flagged.complete(PROMPT, return_token_ids=True, return_sampling_mask=False, **params)["choices"]
    packed = unpack(flagged.complete(PROMPT, logprobs_format="base64", **params))["choices"][0]["sampling_mask"]
    assert [row[row >= 0].tolist() for row in packed] == wanted
    assert "sampling_mask" not in flagged.complete(PROMPT, max_tokens=1)["choices"][0]


def test_hidden_states_rebuild_the_whole_distribution(flagged):
    [choice] = unpack(flagged.complete(PROMPT, max_tokens=4, return_hidden_states=True, return_token_ids=True))[
        "choices"
    ]
    ids = PROMPT + choice["token_ids"]
    fields = {"continuations": [ids], "return_hidden_states": True, "logprob_token_ids": [5]}
    [result] = unpack(flagged.post("/v1/logprobs", **fields))["results"]
    states = result["hidden_states"]
    assert np.isnan(states[0]).all() and states[len(PROMPT) :].tobytes() == choice["hidden_states"].tobytes()
    rebuilt = reference_model(str(moe())).lm_head(torch.tensor(states[1:])).log_softmax(-1).detach().numpy()
    np.testing.assert_allclose(rebuilt, reference_logprobs(moe(), ids)[:-1], atol=1e-3)
    np.testing.assert_allclose(result["selected_logprobs"][1:], rebuilt[:, 5:6], atol=1e-3)


def test_each_choices_copy_of_the_experts_counts_as_held_memory(flagged):
    def held(**fields):
        return flagged._llm._frontend.complete([PROMPT], SamplingParams(n=64, max_tokens=1, **fields)).held_bytes

    choices = flagged.complete(PROMPT, n=64, max_tokens=1)["choices"]
    assert held() - held(return_routed_experts=False) >= sum(experts_of(choice).nbytes for choice in choices) * 2


def test_what_cannot_be_given_is_refused(flagged, server):
    for fields in ({}, {"top_k": 5, "temperature": 0}, {"top_k": 5, "logprobs": 0}):
        error = flagged.refusal("/v1/completions", prompt="a", return_sampling_mask=True, **fields)
        assert error["param"] == "return_sampling_mask"
    start = "routed_experts_prompt_start"
    assert flagged.refusal("/v1/completions", prompt=[1], **{start: 2})["param"] == start
    assert server.refusal("/v1/completions", prompt="a", return_routed_experts=True)["param"] == "return_routed_experts"
    assert server.refusal("/v1/responses", input="a", return_hidden_states=True)["param"] == "return_hidden_states"
    with LLM(tiny_model(), max_logprobs=5, max_model_len=64) as llm:
        with pytest.raises(InvalidRequestError, match="max-logprobs"):
            llm.score("a", ["b"], return_hidden_states=True)
        biased = SamplingParams(top_k=2, return_sampling_mask=True, logit_bias={7: 100, 8: 100})
        [result] = llm.generate([1], biased, use_tqdm=False)
        assert {*result.to_dict()["outputs"][0]["sampling_mask"][0]} == {7, 8}
