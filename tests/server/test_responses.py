"""/v1/responses, against chat's replies and against the SDK's types, which are generated from OpenAI's schema."""

import json
import shutil
from typing import Annotated, Literal

import numpy as np
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter

from logitd import LLM
from logitd.encoding.rows import TokenTable
from logitd.engine.updates import Update, WeightsId
from logitd.server import schemas
from logitd.server.responses.body import ResponsesBody
from logitd.server.responses.reply import ResponsesReply
from tests.support.models import tiny_model
from tests.support.pages import ADDRESS, run_page
from tests.support.real_templates import VOCAB_SIZE, folder_for, template_text
from tests.support.server import strict_json
from tests.support.tokenizers import WEATHER, pieces_tokenizer

PATH = "/v1/responses"
QUESTION = "What is the weather in Oslo?"
TOOL = {"type": "function", **WEATHER["function"]}
NAMED = {"type": "function", "name": "weather"}
LOGPROBS = ["message.output_text.logprobs"]
EVENT = TypeAdapter(ResponseStreamEvent)
# The schema requires these, and lets them be null. The SDK's types cannot tell that from optional.
NULLABLE = {"error", "incomplete_details", "instructions", "metadata", "temperature", "top_p"}


class Pet(BaseModel):
    name: Annotated[str, Field(max_length=12)]
    kind: Literal["cat", "dog"]


def stream(server, **body):
    reply = server.http.post(PATH, content=json.dumps({**body, "stream": True}))
    assert reply.status_code == 200, reply.text
    *blocks, end = reply.content.split(b"\n\n")
    events = [strict_json(block.partition(b"\ndata: ")[2]) for block in blocks]
    assert [block.partition(b"\n")[0].decode() for block in blocks] == [f"event: {event['type']}" for event in events]
    assert ([event["sequence_number"] for event in events], end) == ([*range(len(events))], b"")
    for event in events:
        EVENT.validate_python(event, strict=True)
    return events


def text_of(item):
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]


def entries_of(item):
    return (item["content"][0] if item["type"] == "message" else item).get("logprobs", [])


def both_ways(server, **body):
    """Return the response, after checking its form, and that a stream builds up the same one."""
    body = {"input": QUESTION, "seed": 1, **body}
    response, events = server.post(PATH, **body), stream(server, **body)
    Response.model_validate(response, strict=True)
    assert response.keys() >= NULLABLE
    documented = schemas.Response.model_validate(response, strict=True).model_dump(exclude_unset=True)
    assert documented.items() <= response.items()

    kinds = [event["type"].removeprefix("response.") for event in events]
    assert [*kinds[:2], kinds[-1]] == ["created", "in_progress", response["status"]]
    streamed = events[-1]["response"]
    for index, (item, whole) in enumerate(zip(streamed["output"], response["output"], strict=True)):
        added, *between, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], added["item"]["id"], done["item"]) == ("response.output_item.added", item["id"], item)
        assert {event["item_id"] for event in between} == {item["id"]}
        deltas = [event for event in between if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == text_of(item)
        if item["type"] == "message":
            assert [entry for event in deltas for entry in event["logprobs"]] == entries_of(item)
        assert item | {"id": "", "call_id": ""} == whole | {"id": "", "call_id": ""}
    assert streamed["usage"]["output_tokens_details"] == response["usage"]["output_tokens_details"]
    return response


def chat_choice(server, **body):
    return server.chat(QUESTION, seed=1, logprobs=True, **body)["choices"][0]


def thinking(**body):
    return {"logit_bias": {pieces_tokenizer().added_ids["</think>"]: 3}, **body}


def test_the_sdk_creates_streams_and_parses(smol):
    options = {"model": "default", "input": "Ada has a cat called Tom. Describe the cat in JSON.", "temperature": 0}
    created = smol.openai.responses.create(**options | {"input": "What is the capital of France?"})
    assert (created.status, "Paris" in created.output_text) == ("completed", True)
    assert smol.openai.responses.parse(**options, text_format=Pet).output_parsed == Pet(name="Tom", kind="cat")
    with smol.openai.responses.stream(**options, text_format=Pet) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert events.get_final_response().output_parsed == Pet.model_validate_json(text) == Pet(name="Tom", kind="cat")


def test_the_documented_example(smol):
    names = run_page("responses.md", {ADDRESS: smol.url})
    assert ("Paris" in names["first"].output_text, "Rome" in names["second"].output_text) == (True, True)
    assert len(names["first"].output[0].content[0].logprobs[0].top_logprobs) == 2


def test_a_two_turn_tool_exchange_through_the_sdk(smol):
    options = {"model": "default", "tools": [TOOL], "temperature": 0, "max_output_tokens": 60}
    items = [{"role": "user", "content": QUESTION}]
    with smol.openai.responses.stream(input=items, tool_choice=NAMED, **options) as events:
        [call] = events.get_final_response().output
    assert (call.name, json.loads(call.arguments)["city"]) == ("weather", "Oslo")
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "It is 17 degrees in Oslo."}]
    assert "17" in smol.openai.responses.create(input=items, **options).output_text


def test_text_logprobs_and_usage_are_chats(server):
    sampling = {"top_logprobs": 2, "temperature": 0.5, "top_k": 50}
    response = both_ways(server, max_output_tokens=9, metadata={"run": "7"}, **sampling)
    chat = server.chat(QUESTION, seed=1, logprobs=True, max_tokens=9, **sampling)
    [message], [choice], usage = response["output"], chat["choices"], response["usage"]
    assert (text_of(message), entries_of(message)) == (choice["message"]["content"], choice["logprobs"]["content"])
    assert (usage["input_tokens"], usage["output_tokens"]) == (chat["usage"]["prompt_tokens"], 9)
    assert (message["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (response["temperature"], response["metadata"], response["store"]) == (0.5, {"run": "7"}, False)


@pytest.mark.parametrize(
    ("body", "tokens"), [({"max_output_tokens": 0}, []), ({"allowed_token_ids": [2]}, ["<|im_end|>"])]
)
def test_a_reply_without_text_is_an_empty_message(server, body, tokens):
    [message] = both_ways(server, include=LOGPROBS, **body)["output"]
    assert (text_of(message), [entry["token"] for entry in entries_of(message)]) == ("", tokens)


def test_logprobs_are_off_unless_asked_for(server):
    assert entries_of(both_ways(server, max_output_tokens=2, top_logprobs=0)["output"][0]) == []


def test_calls_are_chats_and_hold_the_logprobs_where_there_is_no_message(server):
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [NAMED]}
    body = {"tools": [TOOL], "tool_choice": allowed, "include": LOGPROBS, "logit_bias": {2: -8}}  # Calls go on.
    chat_body = {"tools": [WEATHER], "tool_choice": "required", "logit_bias": {2: -8}}
    entries = chat_choice(server, max_tokens=150, **chat_body)["logprobs"]["content"]
    cut = max(place for place, entry in enumerate(entries, 1) if entry["token"] == "city")
    output, choice = (
        both_ways(server, max_output_tokens=cut, **body)["output"],
        chat_choice(server, max_tokens=cut, **chat_body),
    )
    assert len(output) > 1
    assert [*map(text_of, output)] == [call["function"]["arguments"] for call in choice["message"]["tool_calls"]]
    assert [item["status"] for item in output] == ["completed"] * (len(output) - 1) + ["incomplete"]
    assert entries_of(output[-1]) == choice["logprobs"]["content"]


@pytest.mark.parametrize(
    ("body", "chat_body", "kind"),
    [
        ({"guided_choice": ["yes"]}, {"guided_choice": ["yes"]}, "message"),
        (
            {"tools": [TOOL], "tool_choice": NAMED},
            {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
            "function_call",
        ),
    ],
)
def test_reasoning_is_an_item_with_its_own_tokens(thinker, body, chat_body, kind):
    response = both_ways(thinker, **thinking(reasoning={"effort": "low"}, include=LOGPROBS, **body))
    choice = chat_choice(thinker, **thinking(chat_template_kwargs={"enable_thinking": True}, **chat_body))
    reasoning, answer = response["output"]
    assert (text_of(reasoning), answer["type"]) == (choice["message"]["reasoning"], kind)
    assert entries_of(reasoning) + entries_of(answer) == choice["logprobs"]["content"]
    assert "".join(entry["token"] for entry in entries_of(reasoning)).rstrip().endswith("</think>")
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": len(entries_of(reasoning))}


def test_reasoning_that_starts_again_in_a_stream_repeats_no_entry(tmp_path):
    for source in (tiny_model(vocab_size=VOCAB_SIZE), folder_for(template_text("gptoss"))):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    messages = [f"<|channel|>{name}<|message|>a" for name in ("analysis", "commentary", "analysis", "final")]
    with LLM(tmp_path, max_model_len=1024) as llm:
        ids = llm.tokenizer.encode("<|end|><|start|>assistant".join(messages), add_special_tokens=False)
        body = ResponsesBody(input="a", include=LOGPROBS, return_token_ids=True)
        job = body.as_chat(llm._frontend)
        table = TokenTable(llm.tokenizer.token_strings, llm.tokenizer.token_bytes)
        reply = ResponsesReply(job, body, table, llm.tokenizer)
    for place, token in enumerate(ids, 1):  # No random model would write these, so they stand in for the engine's.
        row = np.zeros(1, job.request.scores.dtype)
        row["token_id"], reason = token, "length" if place == len(ids) else None
        job.receive(Update(job.request, 0, WeightsId(0, ""), None, token, row.tobytes(), reason, None))
        events = bytes(reply.stream_events())
    output = json.loads(events.rpartition(b"\ndata: ")[2])["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "reasoning"]
    assert [entry["token_id"] for item in output for entry in entries_of(item)] == ids


@pytest.mark.parametrize(("effort", "kind", "tokens"), [("high", "reasoning", 3), ("none", "message", 0)])
def test_the_effort_switches_reasoning_which_may_be_cut_off(thinker, effort, kind, tokens):
    letter = pieces_tokenizer().token_strings.index("a")
    response = both_ways(thinker, reasoning={"effort": effort}, max_output_tokens=3, allowed_token_ids=[letter])
    assert [(item["type"], text_of(item), item["status"]) for item in response["output"]] == [
        (kind, "aaa", "incomplete")
    ]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": tokens}


def test_items_make_the_prompt_that_their_messages_do(thinker):
    def call(number):
        return {"name": "weather", "arguments": f'{{"city": "{number}"}}'}

    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]},
        {"type": "message", "role": "user", "content": "c"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "hmm"}]},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "d"}]},
        *({"type": "function_call", "call_id": number, **call(number)} for number in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "e"},
        {"type": "function_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "f"}]},
        {"role": "assistant", "content": "g"},
        {"role": "assistant", "content": "h"},
    ]
    calls = [{"id": number, "type": "function", "function": call(number)} for number in "12"]
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "developer", "content": "a\nb"},
        {"role": "user", "content": "c"},
        {"role": "assistant", "reasoning": "hmm", "content": "d", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "e"},
        {"role": "tool", "tool_call_id": "2", "content": "f"},
        {"role": "assistant", "content": "g"},
        {"role": "assistant", "content": "h"},
    ]
    body = {"instructions": "Be brief", "tools": [TOOL], "max_output_tokens": 0, "return_token_ids": True}
    ids = thinker.post(PATH, input=items, **body)["prompt_token_ids"]
    assert ids == thinker.post("/tokenize", messages=messages, tools=[WEATHER])["tokens"]
    assert "hmm" in thinker.post("/detokenize", tokens=ids)["prompt"]


def test_reasoning_comes_back_as_encrypted_content_too(thinker):
    body = thinking(reasoning={"effort": "low"}, include=["reasoning.encrypted_content"], guided_choice=["yes"])
    reasoning, answer = both_ways(thinker, **body)["output"]

    def prompt(*items):
        body = {"max_output_tokens": 0, "return_token_ids": True}
        return thinker.post(PATH, input=[{"role": "user", "content": "a"}, *items], **body)["prompt_token_ids"]

    assert prompt(reasoning | {"content": []}, answer) == prompt(reasoning, answer) != prompt(answer)


@pytest.mark.parametrize(
    "body",
    [
        {"store": True},
        {"background": True},
        {"previous_response_id": "resp_1"},
        {"conversation": {"id": "conv_1"}},
        {"context_management": [{"type": "compaction"}]},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
    ],
    ids=str,
)
def test_stored_state_is_refused(server, body):
    error = server.refusal(PATH, **{"input": "a", **body})
    assert (error["param"], "logitd keeps none" in error["message"]) == (*body, True)


def test_a_response_cannot_be_fetched_again(server):
    response = server.openai.responses.create(model="", input="a", max_output_tokens=1, store=False, background=False)
    with pytest.raises(openai.NotFoundError, match="logitd keeps none"):
        server.openai.responses.retrieve(response.id)


REFUSED = [
    ("input", {"input": None}),
    ("input", {"input": 5}),
    ("input", {"input": "\ud800"}),
    ("input", {"input": [{"role": "human", "content": "a"}]}),
    ("input", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}),
    ("input", {"input": [{"type": "web_search_call", "id": "ws_1"}]}),
    ("input", {"input": [{"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}]}),
    ("input", {"input": "word " * 9000, "truncation": "auto"}),
    ("tools", {"tools": [{"type": "web_search"}]}),
    ("tools", {"tools": [WEATHER]}),
    ("tools", {"tools": [TOOL | {"defer_loading": True}]}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "function", "name": "other"}}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "file_search"}}),
    ("text.format", {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "colour"}}}}),
    ("text.format", {"text": {"format": {"type": "json_schema", "json_schema": {"schema": {}}}}}),
    ("text.verbosity", {"text": {"verbosity": "low"}}),
    ("reasoning.mode", {"reasoning": {"mode": "pro"}}),
    ("reasoning.context", {"reasoning": {"context": "all_turns"}}),
    ("prompt_cache_options", {"prompt_cache_options": {"prewarm": True}}),
    *((name, {name: value}) for name, value in [("prompt", {"id": "pmpt_1"}), ("moderation", {"model": "a"})]),
    *((name, {name: 2}) for name in ("n", "max_tokens", "max_completion_tokens", "prompt_logprobs", "logprobs")),
    ("include", {"include": ["logprobs"]}),
    ("response_format", {"response_format": {"type": "json_object"}}),
    ("logprobs_format", {"logprobs_format": "base64"}),
]


def test_what_is_not_honoured_is_refused_under_its_own_name_before_a_stream_opens(server):
    for param, body in REFUSED:
        error = server.refusal(PATH, **{"input": "a", "stream": True, **body})
        assert (error["param"], "messages" in error["message"]) == (param, False), error


def test_any_json_in_a_tool_is_repeated(server):
    tool = TOOL | {"parameters": {"type": "object", "x-id": 2**70}, "strict": None}
    assert server.post(PATH, input="a", tools=[tool], max_output_tokens=0)["tools"] == [tool]


def test_a_failure_in_a_stream_is_an_error_event(guarded):
    [event] = stream(guarded, input="a", cache_salt="raise")
    assert (event["type"], event["code"]) == ("error", "internal_error")
    with pytest.raises(openai.APIError, match="its log has the cause"):
        list(guarded.openai.responses.create(model="", input="a", stream=True, extra_body={"cache_salt": "raise"}))
    guarded.wait_until_idle()


def test_a_reply_that_a_pause_aborts_is_incomplete(guarded):
    options = {"cache_salt": "slow", "ignore_eos": True}
    events = guarded.openai.responses.create(model="", input="a", stream=True, extra_body=options)
    next(events)
    guarded.post("/pause")
    guarded.post("/resume")
    *_, last = events
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", None)
