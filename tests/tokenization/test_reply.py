"""Grammars and parsers together: whatever a grammar lets through must come out valid."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jsonschema
import numpy as np
import pytest

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.reply import RuleMaker
from logitd.tokenization.chat.tools import Tools
from logitd.tokenization.text import TextStream
from tests.support.tokenizers import CLOCK, PIECES_VOCAB_SIZE, TEMPLATES, WEATHER, pieces_tokenizer

END = 2
STRICT_WEATHER = {"type": "function", "function": WEATHER["function"] | {"strict": True}}


@cache
def rule_maker(template):
    return RuleMaker(pieces_tokenizer(template))


def rules_for(template="plain", tools=None, choice=None, parallel=None, think=None, **output):
    offered = Tools.from_request(tools, choice, parallel)
    prompt = pieces_tokenizer(template).chat.render(
        [{"role": "user", "content": "What is </think> or <think>?"}],
        tools=tools,
        variables={"enable_thinking": think},
    )
    return rule_maker(template).chat(prompt.turn, OutputFormat.from_request(**output), offered, {END})


def allowed_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def allowed_ids(constraint):
    mask = constraint.allowed()
    assert (mask.dtype, mask.shape) == (np.int32, (PIECES_VOCAB_SIZE // 32,))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def random_replies(rules, count=20, leaning=1):
    """Yield the parsed result of random walks through the grammar, which lean towards added tokens so that they end."""
    rng, tokenizer = np.random.default_rng(0), pieces_tokenizer()
    weights = np.ones(PIECES_VOCAB_SIZE) * leaning
    weights[[*tokenizer.special_ids, tokenizer.added_ids["</think>"]]] = 20
    for _ in range(count):
        constraint, ids = rules.new_constraint(), []
        while END not in ids:
            options = allowed_ids(constraint)
            ids.append(int(rng.choice(options, p=weights[options] / weights[options].sum())))
            constraint.advance(ids[-1])
        text = TextStream(tokenizer.text_table(True, rules.keep)).finish(ids, END).text
        parser = rules.parser()
        yield (*parser.feed(text, final=True), parser.finish_reason("stop")) if parser else (text, "", [], "stop")


def accepts(rules, text):
    constraint = rules.new_constraint()
    # The leading tag keeps SentencePiece from adding a space.
    for token_id in [*pieces_tokenizer().encode(f"<s>{text}")[1:], END]:
        if token_id not in allowed_ids(constraint):
            return False
        constraint.advance(token_id)
    return True


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        ({"guided_regex": r"\d{2}/[a-c]é"}, "[0-9]{2}/[a-c]é"),
        ({"guided_regex": "a</s>"}, "a</s>"),
        ({"guided_choice": ["a.b", 'say "東"', "a.b\n"]}, r'a\.b\n?|say "東"'),
        ({"guided_grammar": 'root ::= "x" [0-9] tail\ntail ::= "!" | "?"'}, "x[0-9][!?]"),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "o"', "json": None}}, r"\(*o\)*"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
    ],
)
@pytest.mark.parametrize("template", ["plain", "thinking", "mistral args"])
def test_replies_follow_the_format(template, output, pattern):
    for content, *_ in random_replies(rules_for(template, **output)):
        assert re.fullmatch(pattern, content)


@pytest.mark.parametrize("wanted", [{"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "x"}}])
def test_json_without_a_schema_takes_any_object_and_nothing_else(wanted):
    rules = rules_for(response_format=wanted)
    assert accepts(rules, '{"a": [1, null], "b": {}}')
    assert not any(accepts(rules, text) for text in ("[1]", '{"a": 1', '{"a": 1} and more'))


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("choice", "parallel", "names"),
    [
        ("required", None, {"weather", "clock"}),
        ("required", False, {"weather", "clock"}),
        ({"type": "function", "function": {"name": "weather"}}, None, {"weather"}),
        (allowed_tools("required", "weather"), False, {"weather"}),
    ],
)
def test_a_demanded_call_is_always_made_and_valid(template, choice, parallel, names):
    seen, most = set(), 0
    for content, _, calls, reason in random_replies(rules_for(template, [WEATHER, CLOCK], choice, parallel)):
        assert (content, reason) == ("", "tool_calls")
        for call in calls:
            assert re.fullmatch("[a-z0-9]{9}" if "mistral" in template else r"call_\w+", call.id)
            schema = WEATHER["function"]["parameters"] if call.name == "weather" else {}
            jsonschema.validate(json.loads(call.arguments), schema | {"additionalProperties": False})
            seen.add(call.name)
        most = max(most, len(calls))
    assert seen == names
    assert (most > 1) == (choice == "required" and parallel is None and template != "llama")


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("hermes", 'Let me see.\n<tool_call>\n{"name": "weather", "arguments": {"city": CITY}}\n</tool_call>'),
        ("llama", '{"name": "weather", "parameters": {"city": CITY}}'),
        ("mistral list", 'Wait.[TOOL_CALLS][{"name": "weather", "arguments": {"city": CITY}}]'),
        ("mistral args", '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": CITY}'),
    ],
)
def test_auto_is_free_unless_a_tool_is_strict_or_calls_are_single(template, call):
    good, bad = call.replace("CITY", '"Oslo"'), call.replace("CITY", "3")
    assert rules_for(template, [WEATHER]).new_constraint is None
    strict, single = rules_for(template, [STRICT_WEATHER]), rules_for(template, [WEATHER], parallel=False)
    assert [accepts(strict, text) for text in ("No call <here>.", good, bad)] == [True, True, False]
    assert [accepts(single, text) for text in ("No call <here>.", bad, f"{good}\n{good}")] == [True, True, False]


@pytest.mark.parametrize(
    ("weather", "mode", "expected"),
    [
        (WEATHER, "auto", [True, True, True, True, False]),
        (STRICT_WEATHER, "auto", [True, True, True, False, False]),
        (WEATHER, "required", [False, True, True, False, False]),
    ],
)
def test_only_allowed_tools_can_be_called(weather, mode, expected):
    call = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'.format
    good, bad, other = call("weather", '{"city": "Oslo"}'), call("weather", '{"city": 3}'), call("clock", "{}")
    rules = rules_for("hermes", [weather, CLOCK], allowed_tools(mode, "weather"))
    assert [accepts(rules, text) for text in ("No call.", good, f"{good}\n{good}", bad, other)] == expected
    assert Tools.from_request([weather, CLOCK], allowed_tools(mode, "weather")).definitions == [weather, CLOCK]


def test_with_tools_and_a_format_a_reply_is_one_or_the_other():
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    for choice, expected in [("auto", [True, True]), ("none", [True, False]), ("required", [False, True])]:
        rules = rules_for("hermes", [CLOCK], choice, guided_choice=["yes"])
        assert [accepts(rules, text) for text in ("yes", call, "no")] == [*expected, False]
    assert rules_for("hermes", [CLOCK], "none").parser() is None


@pytest.mark.parametrize(
    ("think", "expected"), [(None, [True, True, False]), (True, [False, True, True]), (False, [True, False, False])]
)
def test_the_format_applies_after_any_reasoning(think, expected):
    rules = rules_for("thinking", think=think, guided_choice=["yes"])
    assert [accepts(rules, text) for text in ("yes", "<think>Hm.</think>\n\nyes", "Hm.</think>yes")] == expected


def test_a_complete_grammar_allows_exactly_the_ids_that_end_the_reply():
    rules = rule_maker("plain").completion(OutputFormat.from_request(guided_choice=[""]), {40})
    assert list(allowed_ids(rules.new_constraint())) == sorted(rules.stop_ids) == [END, 40]


def test_a_forbidden_token_is_an_error_and_not_a_wrong_reply():
    (constraint := rules_for(guided_choice=["yes"]).new_constraint()).advance(40)
    with pytest.raises(InvalidRequestError, match="guided_choice"):
        constraint.allowed()


def test_a_slow_mask_is_made_in_another_thread_and_is_the_same(monkeypatch):
    def masks():
        constraint = rules_for(guided_grammar="start: s\ns: s s | /[a-z ]/").new_constraint()
        for token_id in pieces_tokenizer().encode("a cat and a dog")[1:]:
            yield constraint.ready, list(allowed_ids(constraint))
            constraint.advance(token_id)

    expected = [mask for _, mask in masks()]
    with ThreadPoolExecutor(1) as thread:
        submit = thread.submit
        monkeypatch.setattr(thread, "submit", lambda *work: submit(time.sleep, 0.2) and submit(*work))
        monkeypatch.setattr("logitd.tokenization.chat.constraint._MASK_THREADS", {-1: thread})
        assert list(masks()) == [(place == 0, mask) for place, mask in enumerate(expected)]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("request_fields", "param"),
    [
        (schema_format({"type": "string", "pattern": "[a-"}), "response_format"),
        (schema_format({"type": "colour"}) | {"tools": [CLOCK]}, "response_format"),
        (schema_format({"type": "array", "uniqueItems": True}), "response_format"),
        (schema_format({"$ref": "other.json"}), "response_format"),
        (schema_format({"$ref": "#"}), "response_format"),
        (schema_format({"$ref": "#"}) | {"template": "thinking"}, "response_format"),
        (schema_format(None), "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "(?<=a)b"}, "guided_regex"),
        ({"guided_regex": "\udc00"}, "guided_regex"),
        ({"guided_regex": "a" * 500_000}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "choice": "any"}, "tool_choice"),
        ({"tools": [CLOCK], "choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [CLOCK], "choice": allowed_tools("auto", "other")}, "tool_choice"),
        ({"tools": [CLOCK], "choice": allowed_tools("none", "clock")}, "tool_choice"),
        ({"tools": [CLOCK], "choice": allowed_tools("required")}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "array"}}}]}, "tools"),
    ],
)
def test_bad_requests_name_the_field(request_fields, param):
    with pytest.raises(InvalidRequestError) as caught:
        rules_for(**request_fields)
    assert caught.value.param == param


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    chain = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(10_000)} | {"a10000": {"const": 7}}
    assert accepts(rules_for(guided_json={"$ref": "#/$defs/a0", "$defs": chain}), "7")
