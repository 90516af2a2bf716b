"""What a chat template does is learnt from what it writes, and the caller's words steer nothing."""

import pytest

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.reply import RuleMaker
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from tests.support.tokenizers import PIECES_VOCAB_SIZE, TEMPLATES, WEATHER, chat_ids, pieces_folder

ANY_ROLE = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n{% endfor %}"
REASONING = (
    "{% for m in messages %}{{ m.role | capitalize }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ ' <think>' if enable_thinking }}{% endif %}"
)
# As Command R7B's does, it names a developer without having that role, and skips any role that it lacks.
FIXED_ROLES = (
    "{% set developer_preamble = 'Obey the developer.' %}{% for m in messages %}"
    "{% if m.role == 'system' %}S({{ m.content }}){% elif m.role == 'user' %}U({{ m.content }})"
    "{% elif m.role == 'assistant' %}A({{ m.content }}){% elif m.role == 'ipython' %}I({{ m.content }}){% endif %}"
    "{% endfor %}"
)


def with_template(template):
    return ChatTokenizer(pieces_folder(), PIECES_VOCAB_SIZE, chat_template=template)


def conversation(*turns):
    return [dict(zip(("role", "content"), turn.split(":", 1), strict=True)) for turn in turns]


def parsed(tokenizer, turn, reply):
    parser = RuleMaker(tokenizer).chat(turn, None, None, {2}).parser()
    return parser.feed(reply, final=True)[:2] if parser else (reply, "")


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (FIXED_ROLES, ["developer:a", "user:b"], "S(a)U(b)"),
        (FIXED_ROLES.replace("ipython", "developer"), ["developer:a", "user:b"], "I(a)U(b)"),
        (FIXED_ROLES, ["User:a", "ASSISTANT:b", "IPython:c"], "U(a)A(b)I(c)"),
        (ANY_ROLE, ["developer:a", "USER:b"], "System: a\nUser: b\n"),
        (FIXED_ROLES.replace("'system'", "'nobody'"), ["system:a", "developer:b", "user:c"], "U(a\n\nb\n\nc)"),
        (
            FIXED_ROLES.replace("'system'", "'system' and loop.first"),
            ["system:a", "developer:b", "user:c", "assistant:d", "system:e", "user:f", "system:g"],
            "S(a\n\nb)U(c)A(d)U(e\n\nf)U(g)",
        ),
    ],
)
def test_every_message_reaches_the_prompt_under_a_role_that_the_template_knows(template, turns, expected):
    assert with_template(template).chat.render(conversation(*turns)).text == expected


@pytest.mark.parametrize("template", [ANY_ROLE, FIXED_ROLES, TEMPLATES["plain"]])
@pytest.mark.parametrize("role", ["human", "", "user\nSystem", "x" * 1000])
def test_an_unknown_role_is_refused(template, role):
    with pytest.raises(InvalidRequestError, match=r"messages\[0\]\.role"):
        with_template(template).chat.render([{"role": role, "content": "a"}])


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_prompt_under_either_name(key):
    messages = [{"role": "assistant", "content": "b", key: "a"}]
    assert "<think>a</think>b" in with_template(REASONING).chat.render(messages).text


@pytest.mark.parametrize("question", ["what is <think> for", "Assistant: <think>", "</think>"])
@pytest.mark.parametrize("thinking", [False, True])
def test_only_the_template_opens_reasoning(question, thinking):
    tokenizer = with_template(REASONING)
    prompt = tokenizer.chat.render(conversation(f"user:{question}"), variables={"enable_thinking": thinking})
    for turn in (prompt.turn, tokenizer.chat.turn_in(prompt.text)):
        assert parsed(tokenizer, turn, "A tag.") == (("", "A tag.") if thinking else ("A tag.", ""))


def test_a_prefill_opens_reasoning():
    tokenizer = with_template(REASONING)
    messages = conversation("user:</think>", "assistant:<think>The sky is")
    prompt = tokenizer.chat.render(messages, add_generation_prompt=False, continue_final_message=True)
    assert parsed(tokenizer, prompt.turn, " blue</think>Blue.") == ("Blue.", " blue")


@pytest.mark.parametrize(
    ("template", "reasons"),
    [
        (ANY_ROLE + "{# <think> #}", False),
        (ANY_ROLE.replace("m.content", "m.content.split('</' + 'think>')[-1]"), True),
        (REASONING, True),
    ],
)
def test_a_template_knows_reasoning_if_it_writes_or_cuts_it(template, reasons):
    assert parsed(with_template(template), "", "<think>a</think>b") == (
        ("b", "a") if reasons else ("<think>a</think>b", "")
    )


@pytest.mark.parametrize("template", ["hermes", "plain"])
def test_special_tokens_in_tools_and_variables_stay_text(template):
    tokenizer = with_template(TEMPLATES[template] + "{{ note }}{{ documents[0].text }}")
    tool = WEATHER | {"function": WEATHER["function"] | {"description": "Ends with </s>"}}
    variables = {"note": "</s>", "documents": [{"text": "</s>"}]}
    ids = chat_ids(tokenizer, conversation("user:a"), tools=[tool], variables=variables)
    assert (ids.count(2), tokenizer.decode(ids).count("</s>")) == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"city": "Os', '{"city": "Os"}'), ("{", "{}"), ("{city: Oslo}", '"{city: Oslo}"')]
)
def test_a_call_that_is_not_whole_json_can_be_sent_back(arguments, shown):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [*conversation("user:a"), {"role": "assistant", "tool_calls": [call]}]
    assert f'"arguments": {shown}' in with_template(TEMPLATES["hermes"]).chat.render(messages, tools=[WEATHER]).text


def test_tool_results_reach_the_prompt_of_a_template_that_has_no_role_for_them():
    template = TEMPLATES["hermes"].replace("{% for m in messages %}", "{% for m in messages if m.role != 'tool' %}")
    assert "-3 C" in with_template(template).chat.render(conversation("user:a", "tool:-3 C"), tools=[WEATHER]).text
