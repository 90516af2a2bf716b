import random
from functools import partial

import numpy as np
import pytest

from logitd import unpack
from tests.support.models import SMOL, reference_logprobs, tiny_model
from tests.support.server import together

SCORE, GENERATE = "/v1/logprobs", "/inference/v1/generate"
V = 49152


def ids(count, seed):
    return random.Random(seed).choices(range(300, 40_000), k=count)


def prompt_rows(server, prompt, k, salt):
    return server.complete(prompt, prompt_logprobs=k, max_tokens=0, cache_salt=salt)["choices"][0]["prompt_logprobs"]


@pytest.mark.parametrize("counts", [(None, 1, 50), (50, 1, None, 1)], ids=["rising", "falling"])
def test_cache_hits_give_every_row_with_the_same_bits(server, counts):
    stem = ids(40, 0)
    for k in counts:
        warm = prompt_rows(server, stem, k, f"warm {counts}")
        assert warm == prompt_rows(server, stem, k, f"cold {random.random()}")
        assert k is None or len(warm) == len(stem)
    again = server.complete(stem, prompt_logprobs=1, max_tokens=0, cache_salt=f"warm {counts}")
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(stem) - 1


def test_same_bits_on_a_real_model(smol):
    prompt = smol.post("/tokenize", prompt="The sky is blue because air scatters short waves the most, and")["tokens"]

    def sample(salt):
        body = {"seed": 7, "max_tokens": 12, "logprobs": 5, "prompt_logprobs": 5, "return_token_ids": True}
        return smol.complete(prompt, cache_salt=salt, **body)["choices"][0]

    alone = sample("alone")
    others = [
        partial(
            smol.complete, prompt[: i % 9] + ids(1 + i % 7, i), max_tokens=i % 10, logprobs=i % 4, cache_salt="crowd"
        )
        for i in range(47)
    ]
    assert together([*others[:20], partial(sample, "crowd"), *others[20:]])[20] == alone == sample("alone")

    longer = prompt_rows(smol, prompt + alone["token_ids"] + ids(300, 1), 5, "longer")
    assert longer[: len(prompt)] == alone["prompt_logprobs"]
    scored_again = [next(iter(row.values()))["logprob"] for row in longer[len(prompt) : -300]]
    assert scored_again == alone["logprobs"]["token_logprobs"]


def test_minus_infinity_is_floored_in_json_and_kept_in_arrays(server):
    body = {"logprobs_mode": "processed_logprobs", "top_k": 1, "logprobs": 8, "max_tokens": 1}
    [top] = server.complete("a", **body)["choices"][0]["logprobs"]["top_logprobs"]
    assert list(top.values()) == [0.0] + [-9999.0] * 7
    packed = server.complete("a", **body, logprobs_format="base64")["choices"][0]["logprobs"]
    assert unpack(packed)["top_logprobs"].tolist() == [[0.0] + [-np.inf] * 7]


def test_a_label_far_outside_the_best_k_is_reported(smol):
    body = {"logprobs": True, "max_tokens": 1, "temperature": 0, "return_token_ids": True, "return_entropy": True}
    reply = smol.chat("Is ice cold? Answer yes or no.", logprob_token_ids=[40_000, 10_539], **body)
    [entry] = reply["choices"][0]["logprobs"]["content"]
    expected = reference_logprobs(SMOL, reply["prompt_token_ids"])[-1]
    rare, _ = entry["top_logprobs"]
    assert [label["token_id"] for label in entry["top_logprobs"]] == [40_000, 10_539]
    assert rare["logprob"] < -15 and rare["logprob"] == pytest.approx(expected[40_000], abs=0.15)
    assert entry["entropy"] == pytest.approx(-(np.exp(expected) * expected).sum(), abs=0.05)


def test_packed_arrays_hold_the_json_values(server):
    body = {"logprobs": 2, "prompt_logprobs": 2, "seed": 0, "max_tokens": 3, "return_token_ids": True}
    [plain] = server.complete([5, 6, 7], **body)["choices"]
    [packed] = server.complete([5, 6, 7], **body, logprobs_format="base64")["choices"]
    prompt, generated = unpack(packed["prompt_logprobs"]), unpack(packed["logprobs"])
    assert prompt["token_ids"].tolist() == [5, 6, 7]
    assert (
        np.isnan(prompt["logprobs"][0]) and prompt["ranks"][0] == -1 and prompt["top_token_ids"][0].tolist() == [-1, -1]
    )
    for row, tokens, values in zip(
        plain["prompt_logprobs"][1:], prompt["top_token_ids"][1:], prompt["top_logprobs"][1:], strict=True
    ):
        assert [np.float32(row[str(token)]["logprob"]) for token in tokens] == values.tolist()
    assert generated["logprobs"].tolist() == np.float32(plain["logprobs"]["token_logprobs"]).tolist()

    chunks = server.stream("/v1/completions", prompt=[5, 6, 7], **body, logprobs_format="base64")
    streamed = [unpack(chunk["choices"][0]["logprobs"])["token_ids"] for chunk in chunks[1:]]
    assert np.concatenate(streamed).tolist() == plain["token_ids"]
    chat = server.chat("a", logprobs=True, top_logprobs=2, max_tokens=1, logprobs_format="base64")
    assert chat["choices"][0]["logprobs"]["top_logprobs"]["shape"] == [1, 2]


def test_the_whole_vocabulary_is_packed_in_id_order(server):
    prompt = ids(9, 2)
    [only] = server.complete(prompt, prompt_logprobs=-1, max_tokens=0, logprobs_format="base64")["choices"]
    assert only["prompt_logprobs"]["top_token_ids"] is None
    values = unpack(only["prompt_logprobs"])["top_logprobs"]
    np.testing.assert_allclose(values[1:], reference_logprobs(tiny_model(), prompt)[:-1], atol=1e-3)


def test_scoring_continuations(server):
    body = {"context": "The sky", "continuations": [" is blue", " fell"], "top_logprobs": 2, "return_entropy": True}
    body["logprob_token_ids"] = [[[7], [8, 9]], [[]]]
    reply = server.post(SCORE, **body)
    first, second = reply["results"]
    expected = reference_logprobs(tiny_model(), [504, 6376, 314, 4461])
    assert (reply["context_tokens"], first["tokens"], first["token_ids"]) == (2, [" is", " blue"], [314, 4461])
    assert first["logprob"] == pytest.approx(expected[1, 314] + expected[2, 4461], abs=1e-3)
    assert first["probability"] + second["probability"] == pytest.approx(1)
    assert first["selected_logprobs"][1] == pytest.approx(expected[2, [8, 9]], abs=1e-3)
    assert [len(values) for values in first["selected_logprobs"] + second["selected_logprobs"]] == [1, 2, 0]

    packed = unpack(server.post(SCORE, **body, logprobs_format="base64")["results"][0])
    for name in ("token_ids", "logprobs", "ranks", "top_token_ids", "top_logprobs", "entropy"):
        assert np.array_equal(packed[name], np.array(first[name], packed[name].dtype))
    assert np.isnan(packed["selected_logprobs"][0, 1])
    fields = {name: body.pop(name) for name in ("context", "continuations", "logprob_token_ids")}
    [item] = server.post(SCORE, items=[fields], **body)["items"]
    assert item == {"context_tokens": 2, "results": reply["results"]}


def test_generate_takes_and_gives_ids(server):
    params = {"max_tokens": 3, "seed": 0, "logprobs": 2, "prompt_logprobs": 1, "n": 2}
    reply = server.post(GENERATE, token_ids=[5, 6], sampling_params=params, request_id="mine")
    choices = server.complete([5, 6], **params, return_token_ids=True)["choices"]
    assert (reply["request_id"], reply["prompt_logprobs"]) == ("mine", choices[0]["prompt_logprobs"])
    for ours, theirs in zip(reply["choices"], choices, strict=True):
        content = ours["logprobs"]["content"]
        assert ours["token_ids"] == [entry["token_id"] for entry in content] == theirs["token_ids"]
        assert [entry["logprob"] for entry in content] == theirs["logprobs"]["token_logprobs"]
        assert all([top["rank"] for top in entry["top_logprobs"]] == [1, 2] and entry["rank"] for entry in content)
    chunks = server.stream(GENERATE, token_ids=[5, 6], sampling_params={**params, "n": 1})
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == choices[0]["token_ids"]


def test_generate_fills_the_context_by_default(guarded):
    reply = guarded.post(GENERATE, token_ids=[5] * 8170, sampling_params={"ignore_eos": True})
    assert len(reply["choices"][0]["token_ids"]) == 8192 + 1 - 8170


def test_a_conversation_is_scored_in_both_forms(smol):
    question = [{"role": "user", "content": "Name the capital of France."}]
    said = smol.post("/v1/chat/completions", messages=question, temperature=0, logprobs=True)["choices"][0]
    messages = [*question, {"role": "assistant", "content": said["message"]["content"]}]
    [plain] = smol.post(SCORE, messages=messages)["results"]
    [item] = unpack(smol.post(SCORE, items=[{"messages": messages}], logprobs_format="base64"))["items"]
    [packed] = item["results"]
    assert (packed["loss_mask"].tolist(), packed["logprob"]) == (plain["loss_mask"], plain["logprob"])
    sampled = np.float32([entry["logprob"] for entry in said["logprobs"]["content"]])
    assert packed["logprobs"][packed["loss_mask"]].tolist() == sampled.tolist()
    assert plain["is_greedy"]
    assert "loss_mask" not in smol.post(SCORE, messages=question, continuations=["Paris"])["results"][0]
