"""Requests whose answer depends on the tokenizer's habits, such as adding BOS, a space or an end token."""

import pytest
from openai.types.chat import ChatCompletion

from logitd import LLM
from tests.support.models import SMOL, reference_logprobs
from tests.support.server import InProcessServer, joined
from tests.support.tokenizer_kinds import file_tokenizer, model_with

SKY = "the sky is blue"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def pieces():
    with InProcessServer(model_with("sentencepiece-eos"), max_model_len=32) as server:
        server.id_of = file_tokenizer(model_with("sentencepiece-eos")).token_to_id
        yield server


def test_a_numbered_list_gets_the_ids_and_score_of_the_models_file(smol):
    text = "Steps:\n\n1. Boil water.\n\n2. Add pasta.\n\n3. Wait 10 minutes."
    with LLM(SMOL, dtype="float32") as llm:
        ids = file_tokenizer(llm._engine.origin.folder).encode(text).ids
        exact = llm.score(None, [text]).results[0]
    expected = reference_logprobs(SMOL, ids)[range(len(ids) - 1), ids[1:]].sum()
    [served] = smol.post("/v1/logprobs", continuations=[text])["results"]
    assert served["token_ids"] == exact.token_ids.tolist() == ids
    assert ids.count(1116) == 3
    assert (exact.logprob, served["logprob"]) == (pytest.approx(expected, abs=1e-3), pytest.approx(expected, abs=0.2))


def test_echo_is_the_prompt_as_sent(pieces):
    [choice] = pieces.complete(SKY, echo=True, logprobs=0, max_tokens=0)["choices"]
    assert choice["text"] == SKY
    assert choice["logprobs"]["tokens"] == ["<s>", " the", " sky", " is", " blue"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 7, 10]


@pytest.mark.parametrize(("end", "expected"), [(False, [" blue"]), (True, [" blue", "</s>"])])
def test_the_end_token_is_scored_only_when_asked_for(pieces, end, expected):
    reply = pieces.post("/v1/logprobs", context="the sky is", continuations=[" blue"], score_end_token=end)
    assert reply["results"][0]["tokens"] == expected


def test_a_text_after_bos_alone_starts_as_a_whole_text_does(pieces):
    assert pieces.post("/v1/logprobs", context=[1], continuations=["the sky"])["results"][0]["tokens"] == [
        " the",
        " sky",
    ]


@pytest.mark.parametrize(
    ("fields", "tokens", "offsets"),
    [
        ({"truncate_prompt_tokens": 3}, ["<s>", " is", " blue"], [0, 7, 10]),
        ({"truncate_prompt_tokens": 1}, [" blue"], [10]),
        ({"truncate_prompt_tokens": 3, "add_special_tokens": False}, [" sky", " is", " blue"], [3, 7, 10]),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, ["<s>", " the", " sky"], [0, 0, 3]),
    ],
)
def test_truncation_keeps_bos(pieces, fields, tokens, offsets):
    [choice] = pieces.complete(SKY, echo=True, logprobs=0, max_tokens=0, **fields)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (SKY, tokens, offsets)


@pytest.mark.parametrize("repeats", [20, 20_000])
def test_truncating_to_what_fits_leaves_room_for_the_reply(pieces, repeats):
    text = f"{SKY} " * repeats
    fields = {"truncate_prompt_tokens": -1, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    replies = [pieces.complete(text, **fields), pieces.complete([1] + [9] * 99, **fields), pieces.chat(text, **fields)]
    for reply in replies:
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (24, 8)
        assert (reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"])[0] == 1


def test_an_overflow_is_worded_as_clients_expect(pieces):
    for error in (
        pieces.refusal("/v1/completions", prompt=SKY * 50),
        pieces.refusal("/v1/completions", prompt=[5] * 33),
        pieces.refusal("/v1/completions", prompt=[5] * 33, truncate_prompt_tokens=-1, max_tokens=32),
        pieces.refusal("/v1/chat/completions", messages=[{"role": "user", "content": SKY * 50_000}]),
        pieces.refusal("/v1/logprobs", context=[5] * 32, continuations=[[5]]),
    ):
        assert "This model's maximum context length is 32 tokens" in error["message"]
        assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("stop", "included", "text", "tokens"),
    [
        ("<|turn|>", False, "", 1),
        ("<|turn|>", True, "<|turn|>", 1),
        ("<|turn|><|turn|>", True, "<|turn|><|turn|>", 2),
        ("<|turn|>user", False, "", 4),
        ("<|turn|>user", True, "", 4),
    ],
)
def test_a_special_token_in_a_stop_string_stops_and_is_otherwise_skipped(pieces, stop, included, text, tokens):
    body = {"prompt": SKY, "allowed_token_ids": [pieces.id_of("<|turn|>")], "max_tokens": 4, "logprobs": 0}
    body |= {"stop": [stop], "include_stop_str_in_output": included}
    [choice] = pieces.post("/v1/completions", **body)["choices"]
    assert (choice["text"], len(choice["logprobs"]["tokens"])) == (text, tokens)
    assert choice["stop_reason"] == (stop if tokens < 4 else None)
    assert max(choice["logprobs"]["text_offset"]) <= len(text)
    assert joined(pieces.stream("/v1/completions", **body)) == [choice]


def test_a_bad_word_bans_only_its_own_sequence(pieces):
    ids = [pieces.id_of(piece) for piece in ("\n", "*", "a")]
    reply = pieces.complete(SKY, allowed_token_ids=ids, bad_words=["\n*"], n=16, max_tokens=24, temperature=100, seed=0)
    text = " ".join(choice["text"] for choice in reply["choices"])
    assert ("\n*" in text, "a*" in text, "\na" in text) == (False, True, True)


GENERATE = ("/inference/v1/generate", {"token_ids": [1]})
COMPLETE = ("/v1/completions", {"prompt": SKY})
CHAT = ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1})


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (COMPLETE, {"thinking_token_budget": 0}),
        (COMPLETE, {"max_completion_tokens": 4}),
        (COMPLETE, {"top_logprobs": 3}),
        (COMPLETE, {"repetition_detection": {"max_pattern_size": 2}}),
        (CHAT, {"thinking_token_budget": 5}),
        (CHAT, {"include_reasoning": False}),
        (CHAT, {"modalities": ["text", "audio"]}),
        (CHAT, {"verbosity": "low"}),
        (CHAT, {"messages": [HELLO[0] | {"images": ["cat.png"]}]}),
        (GENERATE, {"features": {"mm_hashes": {"image": ["a"]}}}),
        (GENERATE, {"content_parts": [{"type": "image_url"}]}),
        (GENERATE, {"max_completion_tokens": 4}),
        (GENERATE, {"output_mode": "text"}),
        (GENERATE, {"sampling_params": {"max_completion_tokens": 4}}),
        (GENERATE, {"sampling_params": {"prompt_logprob_token_ids": [[1]]}}),
        (("/tokenize", {"messages": HELLO}), {"chat_template": "{{ 1 }}"}),
        (("/v1/logprobs", {"context": SKY, "continuations": [" a"]}), {"bad_words": ["a"]}),
    ],
)
def test_a_field_that_would_change_the_answer_is_never_ignored(pieces, route, fields):
    path, body = route
    assert pieces.refusal(path, **body | fields)["param"].partition(".")[0] in fields


def test_fields_that_ask_for_nothing_pass(pieces):
    fields = {"thinking_token_budget": -1, "include_reasoning": True, "modalities": ["text"], "verbosity": "medium"}
    reply = pieces.chat(
        HELLO, max_tokens=1, logprobs=True, store=True, metadata={"a": "b"}, use_beam_search=False, **fields
    )
    [choice] = reply["choices"]
    assert (choice["message"]["refusal"], choice["logprobs"]["refusal"]) == (None, None)
    ChatCompletion.model_validate(reply)
