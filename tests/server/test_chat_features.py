"""Structured output, tools and reasoning, through the OpenAI SDK."""

import json
import math
import re
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.server import events
from tests.support.tokenizers import WEATHER, pieces_tokenizer

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
NAMED = {"type": "function", "function": {"name": "weather"}}
Short = Annotated[str, Field(max_length=12)]


class Pet(BaseModel):
    name: Short
    kind: Literal["cat", "dog"]


class Person(BaseModel):
    name: Short
    age: Annotated[int, Field(ge=0, le=120)]
    pets: Annotated[list[Pet], Field(min_length=1, max_length=2)]
    city: Short | None


def streamed(server, **body):
    """Join a stream of one choice into (reasoning, content, [(name, arguments)], entries, finish reason)."""
    choices = [chunk["choices"][0] for chunk in server.stream(CHAT, **body)]
    deltas, calls = [choice["delta"] for choice in choices], {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
        calls[call["index"]] = (name, arguments + call["function"]["arguments"])
    assert all(delta.get("reasoning") == delta.get("reasoning_content") for delta in deltas)
    texts = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")]
    entries = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    return *texts, list(calls.values()), entries, choices[-1]["finish_reason"]


def both_ways(server, **body):
    """Return what `streamed` does, after checking that the unstreamed reply says the same."""
    body = {"messages": QUESTION, "logprobs": True, "seed": 1, **body}
    reply = server.post(CHAT, **body)
    [choice] = reply["choices"]
    message, entries = choice["message"], choice["logprobs"]["content"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    whole = (message.get("reasoning_content", ""), message["content"] or "", calls, entries, choice["finish_reason"])
    assert len(entries) == reply["usage"]["completion_tokens"]
    assert streamed(server, **body) == whole
    return whole


def test_parse_gives_a_pydantic_model(smol):
    messages = [{"role": "user", "content": "Ada is 36 and has a cat called Tom. Describe her in JSON."}]
    reply = smol.openai.chat.completions.parse(model="", messages=messages, response_format=Person, temperature=0)
    person = reply.choices[0].message.parsed
    assert (person.name, person.age) == ("Ada", 36)


def test_the_stream_helper_with_two_choices_and_logprobs(server):
    options = {"model": "", "messages": QUESTION, "n": 2, "seed": 3, "logprobs": True, "top_logprobs": 2}
    with server.openai.chat.completions.stream(**options, response_format=Person) as stream:
        joined = stream.get_final_completion().choices
    whole = server.openai.chat.completions.parse(**options, response_format=Person).choices
    assert [(c.message.parsed, c.logprobs.content) for c in joined] == [
        (c.message.parsed, c.logprobs.content) for c in whole
    ]
    assert joined[0].message.parsed != joined[1].message.parsed


def test_the_stream_helper_parses_tool_calls(server):
    with server.openai.chat.completions.stream(
        model="",
        messages=QUESTION,
        tools=[openai.pydantic_function_tool(Pet)],
        tool_choice="required",
        parallel_tool_calls=False,
        n=2,
        seed=0,
        logprobs=True,
    ) as stream:
        done = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
        choices = stream.get_final_completion().choices
    assert [type(event.parsed_arguments) for event in done] == [Pet, Pet]
    assert [(choice.finish_reason, len(choice.message.tool_calls)) for choice in choices] == [("tool_calls", 1)] * 2


def test_a_two_turn_tool_exchange(smol):
    options = {"model": "", "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    [first] = smol.openai.chat.completions.create(messages=QUESTION, tool_choice=NAMED, **options).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] == "Oslo"

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}
    [second] = smol.openai.chat.completions.create(messages=[*QUESTION, first.message, result], **options).choices
    assert "17" in second.message.content


def test_a_hundred_sampled_replies_validate(server):
    reply = server.openai.chat.completions.parse(model="", messages=QUESTION, response_format=Person, n=100, seed=0)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    assert (
        len({Person.model_validate_json(choice.message.content).model_dump_json() for choice in reply.choices}) == 100
    )


def test_a_forced_call_keeps_an_entry_for_every_token(server):
    _, content, [(name, arguments)], entries, reason = both_ways(server, tools=[WEATHER], tool_choice=NAMED)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    written = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call><|im_end|>'
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == written


def test_a_cut_off_call_finishes_with_length(server):
    options = {"tools": [WEATHER], "tool_choice": NAMED}
    needed = len(both_ways(server, **options)[3])
    assert needed > 30
    for max_tokens in [*range(1, 31), *range(needed - 8, needed)]:
        *_, entries, reason = both_ways(server, max_tokens=max_tokens, **options)
        assert (len(entries), reason) == (max_tokens, "length")


def test_a_bad_schema_is_refused_beside_a_running_stream(server):
    body = {"prompt": "Go", "max_tokens": 300, "ignore_eos": True, "seed": 0}
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as running:
        for schema in ({"type": "string", "pattern": "[a-"}, {"type": "colour"}):
            wanted = {"type": "json_schema", "json_schema": {"name": "bad", "schema": schema}}
            error = server.refusal(CHAT, messages=QUESTION, response_format=wanted, stream=True)
            assert error["param"] == "response_format"
        text = "".join(chunk["choices"][0]["text"] for chunk in events(running.read()))
    assert text == server.complete(**body)["choices"][0]["text"]


def test_logprobs_stay_the_models_own_unless_processed_ones_are_asked_for(server):
    def first_entry(**body):
        reply = server.chat(QUESTION, max_tokens=1, logprobs=True, top_logprobs=5, seed=0, **body)
        return reply["choices"][0]["logprobs"]["content"][0]

    bound = first_entry(guided_choice=["A", "B"])
    assert bound["token"] in ("A", "B")
    assert bound["top_logprobs"] == first_entry()["top_logprobs"]
    best = first_entry(guided_choice=["A", "B"], logprobs_mode="processed_logprobs")["top_logprobs"][:2]
    assert {entry["token"] for entry in best} == {"A", "B"}
    assert sum(math.exp(entry["logprob"]) for entry in best) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        {"guided_regex": "[ab]{3}"},
        {"structured_outputs": {"choice": ["aab", "bba"]}, "ignore_eos": True},
        {"guided_grammar": 'root ::= ("a" | "b") "ab"'},
    ],
)
def test_formats_bind_completions_too(server, body):
    for choice in server.complete(["One", "Two"], n=2, **body)["choices"]:
        assert re.fullmatch("[ab]{3}", choice["text"])
        assert choice["finish_reason"] == "stop"


def test_a_grammar_that_other_options_rule_out_is_a_400(server):
    assert server.refusal(CHAT, messages=QUESTION, guided_choice=["A"], bad_words=["A"])["param"] == "bad_words"


def test_reasoning_comes_before_a_format_or_a_call(thinker):
    options = {
        "chat_template_kwargs": {"enable_thinking": True},
        "logit_bias": {pieces_tokenizer().added_ids["</think>"]: 3},
        "max_tokens": 500,
    }
    reasoning, content, _, _, reason = both_ways(thinker, guided_choice=["yes", "no"], **options)
    assert reasoning
    assert (content in ("yes", "no"), reason) == (True, "stop")
    reasoning, content, [(name, _)], _, reason = both_ways(thinker, tools=[WEATHER], tool_choice=NAMED, **options)
    assert reasoning
    assert (content, name, reason) == ("", "weather", "tool_calls")


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_budget_ends_the_reasoning_and_changes_nothing_before(thinker, budget):
    closer, letters = pieces_tokenizer().added_ids["</think>"], map(pieces_tokenizer().token_strings.index, "abc")
    options = {"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 12, "seed": 1, "return_token_ids": True}
    options["logit_bias"] = dict.fromkeys(letters, 100)
    free = thinker.chat("Hi", **options)
    [choice] = thinker.chat("Hi", thinking_token_budget=budget, **options)["choices"]
    assert choice["token_ids"][: budget + 1] == [*free["choices"][0]["token_ids"][:budget], closer]
    assert (len(choice["message"].get("reasoning", "")), len(choice["message"]["content"])) == (budget, 11 - budget)

    params = {name: options[name] for name in ("max_tokens", "seed", "logit_bias")} | {"thinking_token_budget": budget}
    by_ids = thinker.post("/inference/v1/generate", token_ids=free["prompt_token_ids"], sampling_params=params)
    assert by_ids["choices"][0]["token_ids"] == choice["token_ids"]
    [bound] = thinker.chat("Hi", thinking_token_budget=budget, guided_choice=["yes", "no"], **options)["choices"]
    assert bound["token_ids"][: budget + 1] == choice["token_ids"][: budget + 1]
    assert bound["message"]["content"] in ("yes", "no")


def test_reasoning_that_is_cut_off_is_not_content(thinker):
    options = {"max_tokens": 3, "allowed_token_ids": [pieces_tokenizer().token_strings.index("a")]}
    assert both_ways(thinker, chat_template_kwargs={"enable_thinking": True}, **options)[:2] == ("aaa", "")
    assert both_ways(thinker, chat_template_kwargs={"enable_thinking": False}, **options)[:2] == ("", "aaa")
