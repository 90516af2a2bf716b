import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd.tokenization.chat.markup import (
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    GEMMA,
    GLM_4_5,
    HERMES,
    LLAMA,
    MISTRAL_ARGS,
    MISTRAL_LIST,
    QWEN_TAGS,
    Thinking,
)
from logitd.tokenization.chat.parsing import ReplyParser
from logitd.tokenization.chat.tools import Tools

THINK = Thinking("<think>", "</think>")
TYPES = {"s": "string", "n": "integer", "b": "boolean", "o": "object", "maybe": ["string", "null"]}
PARAMETERS = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = Tools.from_request(
    [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in "fg"]
)
ARGUMENTS = r'{"a": {"b": "}\"\\"}, "c": "</tool_call>"}'
F = '{"name": "f", "arguments": ' + ARGUMENTS + "}"
G = '{"name":"g","parameters":{}}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]


def parse(chunks, form, thinking=THINK):
    parser, content, reasoning, calls = ReplyParser(thinking, form, TOOLS), "", "", []
    for i, chunk in enumerate(chunks):
        delta = parser.feed(chunk, final=i == len(chunks) - 1)
        content, reasoning = content + delta.content, reasoning + delta.reasoning
        for call in delta.tool_calls:
            assert (call.id is not None) == (call.name is not None) == (call.index == len(calls))
            if call.id:
                assert call.arguments.startswith("{")
                calls.append((call.name, ""))
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return reasoning, content, calls, parser.finish_reason("stop")


def qwen(**arguments):
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def only(arguments):
    return "", "", [("f", arguments)]


CASES = [
    (QWEN_TAGS, qwen(s="5", n="5", b="True", maybe="None"), *only('{"s": "5", "n": 5, "b": true, "maybe": null}')),
    (
        QWEN_TAGS,
        qwen(s="\n a\n", maybe="None yet", n="many"),
        *only(r'{"s": "\n a\n", "maybe": "None yet", "n": "many"}'),
    ),
    (
        QWEN_TAGS,
        qwen(x="007", y="[1]", z="[a", s="", n="NaN"),
        *only('{"x": "007", "y": [1], "z": "[a", "s": "", "n": "NaN"}'),
    ),
    (QWEN_TAGS, qwen(o="{'a': (1, None)}", n=" 1.50 "), *only('{"o": {"a": [1, null]}, "n": 1.50}')),
    (QWEN_TAGS, qwen(o='{"a": "</parameter>"}'), *only('{"o": {"a": "</parameter>"}}')),
    (QWEN_TAGS, qwen(s="a", n=1).replace("</parameter>\n", ""), *only('{"s": "a", "n": 1}')),
    (QWEN_TAGS, "<tool_call><function=f><parameter=s>a</parameter></tool_call>", *only('{"s": "a"}')),
    (QWEN_TAGS, "Sure.\n<function=g>\n</function>\n</tool_call>", "", "Sure.", BOTH[1:]),
    (QWEN_TAGS, "Write <function=other>.", "", "Write <function=other>.", []),
    (QWEN_TAGS, f"<tool_call>{F}</tool_call>", "", "", BOTH[:1]),
    (
        GLM_4_5,
        "\n<think>Hm.</think>\nSure.\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>[1]\n</arg_value>\n</tool_call>"
        "\n<tool_call>g</tool_call>",
        *("Hm.", "Sure.", [("f", r'{"s": "[1]\n"}'), BOTH[1]]),
    ),
    (
        GEMMA,
        '<|tool_call>call:f{a b:{c:[1,None,<|"|>}"<|"|>]}, "d": "\\"", <|"|>e<|"|>:bare word}<tool_call|>',
        *only(r'{"a b": {"c": [1, null, "}\""]}, "d": "\"", "e": "bare word"}'),
    ),
    (
        DEEPSEEK_V3,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
        f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>",
        *only(ARGUMENTS),
    ),
    (
        DEEPSEEK_V4,
        '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n'
        '<｜DSML｜ parameter name="n" string="true">5</｜DSML｜ parameter>'
        "\n</｜DSML｜ invoke>\n</｜DSML｜ calls>",
        *only('{"n": "5"}'),
    ),
    (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "", "", BOTH),
    (HERMES, f"<think>\nHm.\n</think>\n\nSure.\n<tool_call>{G}</tool_call> Done.", "Hm.", "Sure. Done.", BOTH[1:]),
    (HERMES, '<tool_call>{"arguments": {"x": 1}, "name": "f"}</tool_call>', "", "", [("f", '{"x": 1}')]),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', "", "", [("f", '{"x": 1}')]),
    (HERMES, '<tool_call>{"name": "g"}', "", "", BOTH[1:]),
    (HERMES, f"<think><tool_call>{G}</tool_call></think>No.", f"<tool_call>{G}</tool_call>", "No.", []),
    (HERMES, "<think>Cut short </thi", "Cut short </thi", "", []),
    (LLAMA, f"<|python_tag|>{F}; {G}", "", "", BOTH),
    (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', "", "", BOTH[1:]),
    (MISTRAL_LIST, f'Wait.[TOOL_CALLS] [{F[:-1]}, "id": "a1b2c3d4e"}}, {G}]', "", "Wait.", BOTH),
    (MISTRAL_ARGS, f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}", "", "", BOTH),
]


@pytest.mark.parametrize(("form", "text", "reasoning", "content", "calls"), CASES)
def test_replies_are_split_whole_and_letter_by_letter(form, text, reasoning, content, calls):
    expected = (reasoning, content, calls, "tool_calls" if calls else "stop")
    assert parse([text], form) == parse([*text, ""], form) == expected


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL_LIST, MISTRAL_ARGS, QWEN_TAGS, GLM_4_5, GEMMA, None])
@pytest.mark.parametrize(
    "text",
    [
        "  Plain, with <b> and [1] and spaces at both ends \n",
        "Write <think> or <tool_call> or [TOOL_CALLS] to begin. <tool_",
        '<tool_call>{"name": 3}</tool_call>',
        '<tool_call>\n{"name": "f", "argu',
        '{"name": "Ada", "parameters": {}}',
        '{"name": "f"}',
        f"Like this: {G}",
    ],
)
def test_what_is_no_call_stays_in_the_content(form, text):
    assert parse([text], form) == parse([*text, ""], form) == ("", text, [], "stop")


@pytest.mark.parametrize(
    "arguments", ['{"city":"東京",  "n": 1.50}', r'{ "a": "\u00e9é", "name": 1e3, "b": {"c": "}"} }']
)
@pytest.mark.parametrize(
    ("form", "layout"),
    [
        (HERMES, '<tool_call>\n{"arguments": @, "name": "f"}\n</tool_call>'),
        (LLAMA, '{"type": "function", "id": [{"parameters": 1}], "parameters" :@ , "name": "f"}'),
        (MISTRAL_LIST, '[TOOL_CALLS][{"arguments":@,"name":"f"}]'),
    ],
)
def test_arguments_stay_as_the_model_wrote_them(form, layout, arguments):
    for written in (arguments, json.dumps(arguments)):
        text = layout.replace("@", written)
        assert parse([text], form) == parse([*text, ""], form) == ("", "", [("f", arguments)], "tool_calls")


def test_half_a_surrogate_pair_in_quoted_arguments_stays_an_escape():
    text = r'<tool_call>{"name": "f", "arguments": "{\"a\": \"\ud83d\"}"}'
    assert parse([text], HERMES)[2] == [("f", r'{"a": "\ud83d"}')]


def test_the_prompt_may_have_begun_the_reasoning():
    assert parse(["Hm.</think> 4"], None, THINK._replace(begun=True)) == ("Hm.", "4", [], "stop")


@pytest.mark.parametrize("form", [HERMES, LLAMA, None])
@pytest.mark.parametrize(
    ("turn", "text", "reasoning", "content"),
    [
        ("<think>The sky is", " blue\n</think>\n\nBlue.", " blue", "Blue."),
        ("<think>\nFirst.", "\n\nSecond.", "\n\nSecond.", ""),
        ("<think>\n\n</think>\n\n<think>The sky is", " blue</think>Blue.", " blue", "Blue."),
        ("<think>Done.", "\n</think>\n\nBlue.", "", "Blue."),
        ("<think>\n", "\nHm.</think>Blue.", "Hm.", "Blue."),
        ("<think>Hm.</think>The sky is", " blue", "", " blue"),
        ("The sky is", " blue", "", " blue"),
    ],
)
def test_a_prefill_is_continued_with_its_spacing(form, turn, text, reasoning, content):
    thinking = THINK.after(turn)
    assert parse([text], form, thinking) == parse([*text, ""], form, thinking) == (reasoning, content, [], "stop")


def test_content_and_arguments_are_sent_as_they_come():
    parser = ReplyParser(THINK, HERMES)
    assert parser.feed("Hello <").content == "Hello"
    assert parser.feed('tool_call>{"name": "f", "arguments": {"x').tool_calls[0].arguments == '{"x'
    assert parser.feed('": 1').tool_calls == [(0, None, None, '": 1')]


@pytest.mark.parametrize(
    ("form", "start"),
    [
        (QWEN_TAGS, "<tool_call>\n<function=f>\n<parameter=maybe>\n"),
        (GLM_4_5, "<tool_call>f\n<arg_key>maybe</arg_key>\n<arg_value>"),
        (GEMMA, '<|tool_call>call:f{maybe:<|"|>'),
    ],
)
def test_a_raw_string_is_sent_as_it_comes(form, start):
    parser = ReplyParser(None, form, TOOLS)
    assert parser.feed(f"{start}a <").tool_calls[0].arguments == '{"maybe": "a '
    assert parser.feed('"b').tool_calls[0].arguments == r"<\"b"
    assert (parser.feed("", final=True).tool_calls, parser.finish_reason("stop")) == ([], "stop")


def test_a_broken_or_cut_off_call_never_reads_as_complete():
    text = f"<tool_call>{F}"
    assert {parse([text[:length]], HERMES)[3] for length in range(len(text) - 1)} == {"stop"}
    assert parse(['<tool_call>{"name": "f", "arguments": {x}}'], HERMES)[3] == "stop"
    parser = ReplyParser(None, HERMES)
    parser.feed(text, final=True)
    assert parser.finish_reason("length") == "length"


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(st.sampled_from(CASES), st.data())
def test_damaged_replies_parse_the_same_however_they_are_cut(case, data):
    form, text = case[:2]
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(text)))
        patch = data.draw(st.sampled_from(["", " ", "\n", "{", "}", '"', "\\", "<", "[", ",", form.opener]))
        text = text[:at] + patch + text[at + data.draw(st.integers(0, 12)) :]
    size = data.draw(st.integers(1, 7))
    assert parse([text[i : i + size] for i in range(0, len(text) + 1, size)], form) == parse([text], form)
