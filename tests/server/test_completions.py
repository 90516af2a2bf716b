import json
from functools import partial

import httpx
import numpy as np
import pytest

from tests.support.models import reference_logprobs, tiny_model
from tests.support.server import joined, together

PATH = "/v1/completions"
V = 49152


def choice(server, prompt, **body):
    [only] = server.complete(prompt, **body)["choices"]
    return only


@pytest.mark.parametrize("content_type", [None, "application/json", "application/x-www-form-urlencoded"])
def test_chinese_prompt_with_decoding_off_whatever_the_content_type(smol, content_type):
    body = {"prompt": "你好，世界", "logprobs": 3, "prompt_logprobs": 3, "include_logprobs_decode_token": False}
    headers = {"content-type": content_type} if content_type else {}
    reply = smol.http.post(PATH, content=json.dumps(body, ensure_ascii=False), headers=headers).json()
    [only] = reply["choices"]
    assert all(only["logprobs"]["tokens"]) and all(len(top) in (3, 4) for top in only["logprobs"]["top_logprobs"])
    first, *rows = only["prompt_logprobs"]
    assert first is None and len(rows) + 1 == reply["usage"]["prompt_tokens"]
    assert {entry["decoded_token"] for row in rows for entry in row.values()} == {None}


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of the whole route.
def test_sdk_completion_and_stream(smol):
    create = partial(smol.openai.completions.create, model="", prompt="你好", temperature=0, max_tokens=5)
    [whole] = create(logprobs=3, extra_body={"prompt_logprobs": 3, "include_logprobs_decode_token": False}).choices
    assert len(whole.logprobs.tokens) == 5 and all(whole.logprobs.tokens)
    assert {entry["decoded_token"] for entry in whole.prompt_logprobs[1].values()} == {None}

    chunks = create(stream=True, extra_body={"return_token_ids": True, "prompt_logprobs": 2})
    first, *rest = [chunk.choices[0] for chunk in chunks]
    assert (first.text, first.token_ids, first.completion_token_ids) == ("", [], None)
    assert len(first.prompt_logprobs) == len(first.prompt_token_ids)
    assert all(part.prompt_logprobs is part.prompt_token_ids is None for part in rest)
    assert "".join(part.text for part in rest) == whole.text
    assert [part.finish_reason for part in rest] == [None] * (len(rest) - 1) + ["length"]


def test_prompt_logprobs_match_the_reference_with_the_actual_token_first(server):
    ids = [504, 6376, 314, 4461, 30]
    expected = reference_logprobs(tiny_model(), ids)
    rows = choice(server, ids, prompt_logprobs=3, max_tokens=0)["prompt_logprobs"]
    assert rows[0] is None
    for token, row, values in zip(ids[1:], rows[1:], expected, strict=False):
        assert list(map(int, row)) == list(dict.fromkeys([token, *np.argsort(-values)[:3]]))
        assert [entry["logprob"] for entry in row.values()] == pytest.approx(values[list(map(int, row))], abs=1e-3)
        assert row[str(token)]["rank"] == pytest.approx((values > values[token]).sum() + 1, abs=3)
    assert rows[1]["6376"]["decoded_token"] == " sky"


@pytest.mark.parametrize("prompt", ["The", "The sky is"])
def test_echo_with_no_tokens_gives_the_prompt_back(server, prompt):
    body = {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 1}
    reply = server.post(PATH, **body)
    [only] = reply["choices"]
    assert (only["text"], only["finish_reason"], reply["usage"]["completion_tokens"]) == (prompt, "length", 0)
    assert [value is None for value in only["logprobs"]["token_logprobs"]] == [True] + [False] * prompt.count(" ")
    assert only["prompt_logprobs"] is None
    assert joined(server.stream(PATH, **body)) == reply["choices"]


@pytest.mark.parametrize("bias", [{}, {"2": 100}], ids=["greedy", "end token"])
def test_echo_covers_the_prompt_and_the_new_token(server, bias):
    prompts = [[504, 6376, 314], [504, 2644, 2643, 335, 260]]
    reply = server.complete(prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, logit_bias=bias)
    for prompt, each in zip(prompts, reply["choices"], strict=True):
        logprobs = each["logprobs"]
        assert {len(column) for column in logprobs.values()} == {len(prompt) + 1}
        assert logprobs["text_offset"] == sorted(logprobs["text_offset"])
        assert logprobs["text_offset"][-1] <= len(each["text"])
        assert each["finish_reason"] == ("stop" if bias else "length")
        assert bias or logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())


def test_several_prompts_equal_each_sent_alone(server):
    body = {"n": 2, "logprobs": 2, "prompt_logprobs": 1, "seed": 3, "max_tokens": 4}
    reply = server.complete(["One fish", "Two"], **body)
    alone = [each for prompt in ("One fish", "Two") for each in server.complete(prompt, **body)["choices"]]
    assert reply["choices"] == [{**each, "index": index} for index, each in enumerate(alone)]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 16)
    assert joined(server.stream(PATH, prompt=["One fish", "Two"], **body)) == reply["choices"]


def test_sampling_settings_leave_the_values_alone(server):
    def best(**settings):
        [top] = choice(server, "The sky", logprobs=5, max_tokens=1, **settings)["logprobs"]["top_logprobs"]
        return sorted(top.items(), key=lambda pair: -pair[1])[:5]

    for settings in ({"temperature": 0.4}, {"temperature": 1.6}, {"top_p": 0.2}, {"top_k": 1}):
        assert best(**settings) == best(temperature=0)


def test_a_top_p_of_zero_keeps_the_best_token_alone(server):
    only = choice(server, "The sky", top_p=0, logprobs=0, top_p_normalized_logprobs=True)
    assert only["text"] == choice(server, "The sky", temperature=0)["text"]
    assert only["logprobs"]["token_logprobs"] == pytest.approx([0] * 16, abs=1e-6)


def test_partial_characters_keep_distinct_keys(smol):
    maps = choice(smol, "今日の天気は", temperature=0, logprobs=20, max_tokens=4)["logprobs"]["top_logprobs"]
    assert [len(top) for top in maps] == [20] * 4
    assert any(key.startswith("bytes:\\x") for top in maps for key in top)


def test_leading_spaces_survive_and_the_start_token_comes_once(guarded):
    only = choice(guarded, "aa", echo=True, logprobs=0, max_tokens=0)
    assert only["logprobs"]["tokens"] == ["<s>", " a", "a"]
    assert guarded.chat("aa", max_tokens=0, return_token_ids=True)["prompt_token_ids"].count(1) == 1


def test_ids_past_the_tokenizer_get_placeholders_and_shared_strings_keep_the_higher_value(guarded):
    only = choice(guarded, [1, 260], prompt_logprobs=-1, logprobs=-1, echo=True, max_tokens=0)
    row, top = only["prompt_logprobs"][1], only["logprobs"]["top_logprobs"][1]
    assert len(row) == 320 and row["319"]["decoded_token"] == "token_id:319"
    letter, byte = row["260"], row[str(3 + ord("a"))]
    assert letter["decoded_token"] == byte["decoded_token"] == next(iter(top)) == "a"
    assert top["a"] == max(letter["logprob"], byte["logprob"])


def test_the_models_own_sampling_settings_have_no_effect(guarded):
    assert len({each["text"] for each in guarded.complete("a", n=4, seed=0)["choices"]}) == 4


def test_stop_strings_never_leak_and_every_token_keeps_its_entry(smol):
    body = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 8, "logprobs": 1, "return_token_ids": True}
    [free] = smol.post(PATH, **body)["choices"]
    tokens = free["logprobs"]["tokens"]
    at = next(i for i in range(1, 7) if len(tokens[i]) > 2 and len(tokens[i + 1]) > 2)
    stop = tokens[at][-2:] + tokens[at + 1][:2]

    reply = smol.post(PATH, **body, stop=stop)
    [cut] = reply["choices"]
    assert cut["text"] == free["text"][: free["text"].index(stop)]
    assert (cut["finish_reason"], cut["stop_reason"]) == ("stop", stop)
    assert cut["logprobs"]["tokens"] == tokens[: at + 2] and reply["usage"]["completion_tokens"] == at + 2
    assert joined(smol.stream(PATH, **body, stop=stop)) == [cut]
    assert joined(smol.stream(PATH, **body, stop=[stop + "§", tokens[-1] + "§"])) == [free]


def test_mixed_options_leave_their_neighbours_alone(server):
    options = [{}, {"logprobs": 0}, {"logprobs": 15}, {"prompt_logprobs": 3}]
    draws = [{"seed": 5}, {"temperature": 0}]
    calls = [partial(choice, server, "A b c d", **option, **draw) for option in options for draw in draws]
    unseeded = [partial(choice, server, "A b c d", **option) for option in options]
    assert together(calls + unseeded)[: len(calls)] == [call() for call in calls]


def test_chunks_do_not_grow_with_the_stream(guarded):
    def bytes_per_token(tokens):
        chunks = guarded.stream(PATH, prompt="a", logprobs=20, max_tokens=tokens, ignore_eos=True, seed=0)
        parts = [chunk["choices"][0]["logprobs"] for chunk in chunks]
        assert sum(len(part["tokens"]) for part in parts) == tokens
        return len(json.dumps(parts)) / tokens

    assert bytes_per_token(2000) < 1.3 * bytes_per_token(200)


@pytest.mark.parametrize("continuous", [False, True])
def test_stream_usage(server, continuous):
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    *chunks, last = server.stream(PATH, prompt="a b", n=2, max_tokens=3, ignore_eos=True, stream_options=options)
    assert last["choices"] == [] and (last["usage"]["prompt_tokens"], last["usage"]["total_tokens"]) == (2, 8)
    assert all(bool(chunk["usage"]) == continuous and chunk["system_fingerprint"] for chunk in chunks)


def test_tokens_as_ids_and_prompt_token_ids_override(server):
    body = {"prompt_token_ids": [7, 8], "logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    only = choice(server, "ignored", **body)
    assert only["prompt_token_ids"] == [7, 8] and only["token_ids"] == only["completion_token_ids"]
    assert only["logprobs"]["tokens"] == [f"token_id:{token}" for token in only["token_ids"]]


def test_a_whole_vocabulary_reply_arrives_in_pieces_and_sums_to_one(server):
    reply = server.http.post(PATH, json={"prompt": [5, 6, 7], "prompt_logprobs": -1, "max_tokens": 0})
    assert reply.headers["transfer-encoding"] == "chunked"
    for row in reply.json()["choices"][0]["prompt_logprobs"][1:]:
        assert sorted(entry["rank"] for entry in row.values()) == list(range(1, V + 1))
        assert sum(np.exp(entry["logprob"]) for entry in row.values()) == pytest.approx(1, abs=1e-4)


def test_a_body_saved_with_a_byte_order_mark_is_read(server):
    for encoding in ("utf-8-sig", "utf-16"):
        reply = server.http.post(PATH, content='{"prompt": "é",\r\n"max_tokens": 0, "echo": true}'.encode(encoding))
        assert (reply.status_code, reply.json()["choices"][0]["text"]) == (httpx.codes.OK, "é")
