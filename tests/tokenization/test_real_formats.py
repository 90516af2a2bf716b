"""Each family's published template writes replies, and the parser and the grammar must take them."""

import json
import re
from functools import cache

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat import markup
from logitd.tokenization.chat.channels import ChannelParser
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.reply import RuleMaker
from logitd.tokenization.chat.tools import Tools
from logitd.tokenization.text import TextStream
from tests.support.real_templates import VOCAB_SIZE, reference_for, template_names, template_text, tokenizer_for
from tests.support.tokenizers import WEATHER
from tests.tokenization.test_schemas import FIELDS
from tests.tokenization.test_turns import scored, sweep, turn

FORMATS = {
    "qwen3_5_think": markup.QWEN_TAGS,
    "qwen3_coder": markup.QWEN_TAGS,
    "glm4moe": markup.GLM_4_5,
    "glm4_7": markup.GLM_4_7,
    "gemma4_v10": markup.GEMMA,
    "deepseekv3_v2": markup.DEEPSEEK_V3,
    "deepseekv3_v5": markup.DEEPSEEK_V3_1,
    "deepseekv4_1_flash": markup.DEEPSEEK_V4,
    "gptoss": markup.HARMONY,
}
OWN_NOTATION = ["qwen3_coder", "glm4_7", "gemma4_v10", "deepseekv4_1_flash"]
FAMILIES = ("qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder", "glm", "gemma4", "deepseekv", "gptoss", "nemotron")
# The first DeepSeek V3 template writes no whole call, so its tools are spelt out.
VERSIONS = [
    name
    for name in template_names()
    if name.startswith(FAMILIES) and "training" not in name and name != "deepseekv3_v3"
]
QUESTION = turn("user", "Plan my trip.")
THINK = {"enable_thinking": True, "thinking": True}
TRIP = {
    "code": "007",
    "days": 3,
    "fast": True,
    "note": ' Say "hi" <b>\n\t\\n {x: 東京} \n',
    "stops": [{"at": 1.5, "city": "a,b]"}],
    "via": None,
}
STOP = {"type": "object", "properties": {"at": {"type": "number"}, "city": {"type": "string"}}}
TRIP_SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^\d+$"},
        "days": {"type": "integer", "minimum": 1},
        "fast": {"type": "boolean"},
        "note": {"type": "string"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}},
        "via": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["code"],
    "$defs": {"Stop": STOP},
}


def tool(schema, name="trip", **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


TOOLS = [tool(TRIP_SCHEMA, description="Book it."), tool({"properties": {}}, "clock", description="Tell the time.")]


def call(name, arguments, call_id="a"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@cache
def rule_maker(tokenizer):
    return RuleMaker(tokenizer)


class Chat:
    """One request to a model with a published template."""

    def __init__(
        self,
        name,
        tools=None,
        choice=None,
        parallel=None,
        *,
        special=False,
        variables=THINK,
        messages=(QUESTION,),
        prefill=False,
        **output,
    ):
        self.tokenizer = tokenizer = tokenizer_for(template_text(name), special)
        self.prompt = tokenizer.chat.render(
            messages,
            tools=tools,
            variables=variables,
            add_generation_prompt=not prefill,
            continue_final_message=prefill,
        )
        offered, self.end = Tools.from_request(tools, choice, parallel), tokenizer.eos_token_id
        self.rules = rule_maker(tokenizer).chat(
            self.prompt.turn, OutputFormat.from_request(**output), offered, {self.end}
        )

    def parse(self, ids):
        """(reasoning, content, calls, finish reason), which must not depend on streaming."""
        results = []
        for groups in ([ids], [*([i] for i in ids), []]):
            stream, parser = TextStream(self.tokenizer.text_table(True, self.rules.keep)), self.rules.parser()
            deltas = [parser.feed(stream.push(group).text) for group in groups[:-1]]
            deltas.append(parser.feed(stream.finish(groups[-1]).text, final=True))
            calls = {}
            for piece in (piece for delta in deltas for piece in delta.tool_calls):
                calls.setdefault(piece.index, [piece.name, ""])[1] += piece.arguments
            texts = ["".join(getattr(delta, part) for delta in deltas) for part in ("reasoning", "content")]
            results.append((*texts, list(map(tuple, calls.values())), parser.finish_reason("stop")))
        assert results[0] == results[1]
        return results[0]

    def read(self, text):
        return self.parse(self.tokenizer.encode(text))

    def accepts(self, text):
        constraint = self.rules.new_constraint()
        for token_id in [*self.tokenizer.encode(text), self.end]:
            if not allowed(constraint)[token_id]:
                return False
            constraint.advance(token_id)
        return True

    def walks(self, count):
        """Parsed random replies. They lean towards markup and closing signs, so that they end soon."""
        rng, weights = np.random.default_rng(0), np.ones(VOCAB_SIZE)
        weights[list(self.tokenizer.added_ids.values())] = 60
        weights[[i for i, token in enumerate(self.tokenizer.token_bytes) if token in (b'"', b"}", b"]", b"/")]] = 30
        closers = [self.tokenizer.encode(text) for text in ("\n</parameter>", "</｜DSML｜ parameter>")]
        for _ in range(count):
            constraint, ids, planned = self.rules.new_constraint(), [], []
            while self.end not in ids:
                assert len(ids) < 3000, self.tokenizer.decode(ids)
                mask = allowed(constraint)
                if mask.sum() > 10 and not planned and rng.random() < 0.2:
                    planned = list(closers[rng.integers(2)])
                if not (planned and mask[planned[0]]):
                    planned = [int(rng.choice(VOCAB_SIZE, p=mask * weights / (mask * weights).sum()))]
                ids.append(planned.pop(0))
                constraint.advance(ids[-1])
            yield self.parse(ids[:-1])


def allowed(constraint):
    return np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")[:VOCAB_SIZE]


def written(name, message, tools=None, variables=THINK):
    """The reply as transformers renders it: after the prompt, and before the end of the turn."""
    template = template_text(name)
    if "deepseekv3" in name:
        calls = [
            call(c["function"]["name"], json.dumps(c["function"]["arguments"], ensure_ascii=False))
            for c in message.get("tool_calls", ())
        ]
        message = message | {"tool_calls": calls or None}
    options = {"tools": tools, "tokenize": False, **variables}
    prompt = reference_for(template).apply_chat_template([QUESTION], add_generation_prompt=True, **options)
    whole = reference_for(template).apply_chat_template([QUESTION, message], **options)
    if "deepseekv3" in name:  # Its templates drop all reasoning, so the model's own end of it is missing.
        whole = whole.replace("</think>", "")
        whole = whole.replace(prompt.partition("<think>")[0], prompt + "</think>" * ("<think>" in prompt))
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).rstrip("\n")
    for end in ("<|im_end|>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>"):
        reply = reply.removesuffix(end)
    return reply.rstrip("\n")


def assistant(content, reasoning="Hm, so.", **more):
    return turn(
        "assistant", content, **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning), **more
    )


@pytest.mark.parametrize(("name", "form"), FORMATS.items())
def test_the_format_is_found(name, form):
    assert tokenizer_for(template_text(name)).chat.with_tools.call_format is form


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", sweep(FORMATS, VERSIONS))
def test_calls_are_read_as_the_template_writes_them(name, special):
    calls = [("trip", TRIP), ("clock", {})][: 1 if name == "gptoss" else 2]
    reply = written(name, assistant("", tool_calls=[call(*each) for each in calls]), TOOLS)
    reasoning, content, found, reason = Chat(name, TOOLS, special=special).read(reply)
    assert (reasoning, content, reason) == ("Hm, so." if "Hm, so." in reply else "", "", "tool_calls")
    assert [(called, json.loads(arguments)) for called, arguments in found] == calls
    if name != "qwen3_coder_v2":  # It writes lists as Python does, where a grammar asks for JSON.
        strict = [tool(TRIP_SCHEMA, strict=True), TOOLS[1]]
        for chat in (Chat(name, TOOLS, "required", special=special), Chat(name, strict, special=special)):
            assert chat.accepts(reply)
            assert not chat.accepts(reply.replace("007", "7a"))
        assert Chat(name, TOOLS, parallel=False, special=special).accepts(reply) == (len(calls) == 1)


@pytest.mark.parametrize("name", FORMATS)
def test_a_single_call_keeps_its_arguments_free(name):
    arguments = TRIP | {"code": "[tool] {x", "extra": {"a b": [None]}}
    chat = Chat(name, TOOLS, parallel=False)
    reply = written(name, assistant("", tool_calls=[call("trip", arguments)]), TOOLS)
    assert chat.accepts(reply)
    assert json.loads(chat.read(reply)[2][0][1]) == arguments
    assert not chat.accepts(reply.replace("trip", "other"))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "qwen3_coder"])
def test_an_answer_follows_its_reasoning(name, special):
    reply = written(name, assistant('{"a": 1}'))
    chat = Chat(name, special=special, guided_json={"type": "object"})
    assert chat.read(reply) == ("Hm, so." if "Hm, so." in reply else "", '{"a": 1}', [], "stop")
    assert "Hm, so." not in reply.partition(chat.tokenizer.chat.plain.reasoning_closer)[2]
    assert chat.accepts(reply)
    assert not chat.accepts(reply.replace('{"a": 1}', "[]"))
    for _, content, *_ in Chat(name, special=special, guided_choice=["yes", "no"]).walks(4):
        assert content in ("yes", "no")


@pytest.mark.parametrize(("name", "reply"), [("glm4moe", "\nYes."), ("gemma4_v10", "Yes."), ("deepseekv3_v5", "Yes.")])
def test_with_reasoning_switched_off(name, reply):
    chat = Chat(name, variables={"enable_thinking": False}, guided_choice=["Yes."])
    assert (chat.read(reply), chat.accepts(reply)) == (("", "Yes.", [], "stop"), True)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "trip"}}])
def test_a_demanded_call_is_always_made_and_valid(name, choice):
    for _, content, calls, reason in Chat(name, TOOLS, choice, special=choice == "required").walks(6):
        assert (content, reason) == ("", "tool_calls")
        assert choice == "required" or [called for called, _ in calls] == ["trip"]
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), TRIP_SCHEMA if called == "trip" else {"maxProperties": 0})


MIXED = {
    "number or text": pydantic.conint(ge=10, le=20) | pydantic.constr(max_length=2, pattern="^[0-9a]+$"),
    "anything": pydantic.JsonValue,
    "list or text": list[bool] | str | None,
    "free keys": dict[str, pydantic.constr(pattern="^[0-9]$")],
}


@pytest.mark.parametrize("name", OWN_NOTATION)
@pytest.mark.parametrize("field", sweep(["recursive tagged union", "number or text", "strings"], FIELDS | MIXED))
def test_what_pydantic_writes_is_enforced_in_each_notation(name, field):
    kind = (FIELDS | MIXED)[field]
    # Each member of a tuple is an argument too, as only those are written without JSON around them.
    parts = [part for part in kind.__args__ if part is not ...] if getattr(kind, "__origin__", None) is tuple else []
    model = pydantic.create_model("Arguments", **{f"a{i}": (part, ...) for i, part in enumerate([kind, *parts])})
    for schema in (model.model_json_schema(), openai.pydantic_function_tool(model)["function"]["parameters"]):
        for _, _, [(_, arguments)], _ in Chat(
            name, [tool(schema)], "required", False, variables={"enable_thinking": False}
        ).walks(3):
            model.model_validate_json(arguments)


@pytest.mark.parametrize("expression", ["a", "^a", "a$", "(^a)", "^a$|^ba$", "[^b]a"])
def test_a_pattern_means_the_same_for_a_raw_string(expression):
    chat = Chat("qwen3_coder", [tool({"properties": {"s": {"type": "string", "pattern": expression}}})], "required")
    for text in ("a", "ab", "ba", "cab", "b"):
        reply = f"<tool_call>\n<function=trip>\n<parameter=s>\n{text}\n</parameter>\n</function>\n</tool_call>"
        assert chat.accepts(reply) == bool(re.search(expression, text))


@pytest.mark.parametrize("name", OWN_NOTATION)
def test_a_schema_that_cannot_be_enforced_is_refused_only_when_it_has_to_be(name):
    tools = [tool({"properties": {"a": {"not": {"type": "string"}}, "b": {"type": 3}}})]
    assert Chat(name, tools).read(written(name, assistant("", tool_calls=[call("trip", {"a": 1})]), tools))[2] == [
        ("trip", '{"a": 1}')
    ]
    with pytest.raises(InvalidRequestError, match="tools cannot be enforced"):
        Chat(name, tools, "required")


@pytest.mark.parametrize("name", sweep(FORMATS, VERSIONS))
def test_a_reply_can_be_sent_back_wherever_it_was_cut(name):
    tools = [tool(TRIP_SCHEMA), WEATHER, {"type": "function", "function": {"name": "bare"}}]
    chat = Chat(name, tools)
    ids = chat.tokenizer.encode(written(name, assistant("", tool_calls=[call("trip", TRIP)]), TOOLS))
    for length in range(0, len(ids), 9):
        reasoning, content, calls, _ = chat.parse(ids[:length])
        said = turn(
            "assistant", content or None, reasoning_content=reasoning, tool_calls=[call(*each) for each in calls]
        )
        follow = turn("tool", "RESULT", tool_call_id="a") if calls else turn("user", "RESULT")
        assert "RESULT" in Chat(name, tools, messages=[QUESTION, said, follow]).prompt.text


@pytest.mark.parametrize("name", sweep(FORMATS, VERSIONS))
def test_no_call_or_result_is_lost_and_only_calls_are_scored(name):
    calls = [call("weather", '{"city": "Oslo"}', "a"), call("trip", "{code: 7", "b")]
    results = [turn("tool", "FIRST", tool_call_id="a"), turn("tool", "SECOND", tool_call_id="b")]
    messages = [turn("developer", "Obey."), QUESTION, assistant("Wait.", tool_calls=calls), *results[::-1]]
    text = Chat(name, [WEATHER, *TOOLS], messages=messages).prompt.text
    assert all(
        words in text for words in ("Obey.", "Report the weather", "Wait.", "Oslo", "code: 7", "FIRST", "SECOND")
    )
    tokenizer = tokenizer_for(template_text(name))
    for then in ([], [turn("assistant", "Done.")], [turn("user", "SECOND")]):
        own = "|".join(scored(tokenizer, [*messages, *then], tools=[WEATHER, *TOOLS]))
        assert all(words in own for words in ("Oslo", "code: 7"))
        assert ("Done." in own) == any(message["role"] == "assistant" for message in then)
        assert "Wait." in own or name == "gptoss"  # It takes those words for reasoning, and drops that in the end.
        assert not any(words in own for words in ("Obey.", "Plan", "FIRST", "SECOND"))


def test_gpt_oss_takes_calls_one_at_a_time_and_a_second_developer_message():
    calls = [call("clock", "{}", "a"), call("trip", "{}", "b")]
    results = [turn("tool", "B", tool_call_id="b"), turn("tool", "A", tool_call_id="a")]
    messages = [
        turn("system", "One."),
        turn("developer", "Two."),
        QUESTION,
        turn("assistant", None, tool_calls=calls),
        *results,
    ]
    text = Chat("gptoss", TOOLS, messages=messages).prompt.text
    assert "One.\n\nTwo." in text
    for name, result in (("clock", "A"), ("trip", "B")):
        assert f'<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"{result}"' in text


NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("reply", "reasoning", "content", "calls", "in_grammar"),
    [
        ("<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}", "", "", [("clock", "{}")], True),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT} to=functions.clock<|channel|>commentary<|message|>{{}}",
            "",
            "Wait.",
            [("clock", "{}")],
            True,
        ),
        ("<|channel|>analysis to=functions.clock code<|message|>\n{}", "", "", [("clock", "{}")], False),
        (
            f"<|channel|>analysis<|message|>A{NEXT}<|channel|>analysis<|message|>B{NEXT}"
            "<|channel|>final<|message|> C\n",
            "A\n\nB",
            " C\n",
            [],
            False,
        ),
        ("<|channel|>analysis to=python<|message|>{1}", "{1}", "", [], False),
        (f"<|channel|>analysis<|message|>Cut{NEXT}<|channel|>fin", "Cut", "", [], False),
        ("<|channel|>final It has no message token.", "", "It has no message token.", [], False),
        (" to be, with no header", "", " to be, with no header", [], False),
    ],
)
def test_channels(reply, reasoning, content, calls, in_grammar):
    chat = Chat("gptoss", TOOLS, parallel=False)
    assert (chat.read(reply)[:3], chat.accepts(reply)) == ((reasoning, content, calls), in_grammar)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*markup.HARMONY.markers, "analysis", " to=functions.clock", "{", "}", " ", "\n", "<"]))
)
def test_any_jumble_of_channels_is_read_the_same_letter_by_letter(pieces):
    def read(chunks):
        parser = ChannelParser(None, Tools.from_request(TOOLS))
        deltas = [*map(parser.feed, chunks), parser.feed("", final=True)]
        arguments = "".join(piece.arguments for delta in deltas for piece in delta.tool_calls)
        return "".join(delta.content for delta in deltas), "".join(delta.reasoning for delta in deltas), arguments

    assert read("".join(pieces)) == read(["".join(pieces)])


def test_a_prefill_continues_the_final_channel():
    chat = Chat("gptoss", messages=[QUESTION, assistant("It is")], prefill=True, guided_choice=[" to=do"])
    assert (chat.read(" to=do"), chat.accepts(" to=do")) == (("", " to=do", [], "stop"), True)


def test_gemma_reasons_on_after_a_result():
    messages = [
        QUESTION,
        assistant("Wait.", tool_calls=[call("clock", "{}")]),
        turn("tool", "<channel|>", tool_call_id="a"),
    ]
    chat = Chat("gemma4_v10", TOOLS, messages=messages)
    assert "<|turn>model\nWait.<|channel>" in chat.prompt.text
    assert chat.prompt.text.endswith("<tool_response|><|channel>thought\n")
    assert chat.read("Late.\n<channel|>Go.")[:2] == ("Late.", "Go.")
