"""Which tokens of a conversation are the assistant's."""

import re
from itertools import groupby

import pytest

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from logitd.tokenization.lengths import Length
from tests.support.real_templates import reference_for, template_names, template_text, tokenizer_for
from tests.support.tokenizer_kinds import MADE, model_with
from tests.support.tokenizers import WEATHER


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"id": "a23456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TALK = [
    turn("user", " Say assistant.\n"),
    turn("assistant", "assistant", reasoning_content="Easy."),
    turn("user", "東京"),
    turn("assistant", "東京 ☃", reasoning_content="Echo it."),
]
TOOL_USE = [
    turn("user", "Is it cold?"),
    turn("assistant", "", reasoning_content="Look it up.", tool_calls=[CALL]),
    turn("tool", "-3", tool_call_id=CALL["id"]),
    turn("assistant", "Yes."),
    turn("user", "Thanks."),
    turn("assistant", "Bye."),
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLAIN = "{% for m in messages %}### {{ m.role | capitalize }}:\n{{ m.content }}\n\n{% endfor %}"


def masked(tokenizer, messages, start=False, **options):
    prompt = tokenizer.chat.render(messages, **{"add_generation_prompt": False, **options})
    ids, mask = prompt.with_loss_mask(Length("messages"), start=start)
    return ids, mask.tolist()


def runs(tokenizer, ids, mask):
    groups = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [b"".join(tokenizer.token_bytes[i] for i, _ in group).decode() for on, group in groups if on]


def scored(tokenizer, messages, **options):
    return runs(tokenizer, *masked(tokenizer, messages, **options))


def transformers_mask(template, messages, **options):
    messages = [m | {"thinking": r, "reasoning": r} if (r := m.get("reasoning_content")) else m for m in messages]
    encoded = reference_for(template).apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
    return encoded["input_ids"], list(map(bool, encoded["assistant_masks"]))


def sweep(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


QUICK = [f"{name}_training" for name in ("qwen3", "qwen3_5_think", "glm4moe", "gptoss", "deepseekv3", "mistral_nemo")]
TEXT_ONLY = [name for name in template_names() if not name.startswith(("idefics", "llava", "smolvlm"))]
WITH_MARKERS = [name for name in TEXT_ONLY if "endgeneration" in template_text(name)]


@pytest.mark.parametrize("name", sweep(["smollm3", "gemma4_training"], WITH_MARKERS))
def test_markers_give_the_mask_of_transformers(name):
    template = template_text(name)
    assert masked(tokenizer_for(template), TALK) == transformers_mask(template, TALK)


@pytest.mark.parametrize("name", sweep(QUICK, [name for name in WITH_MARKERS if name.endswith("_training")]))
def test_the_turns_are_found_with_the_markers_taken_out(name):
    """TRL marks what a model generates, give or take an opening `<think>` and what follows the end token."""
    template = template_text(name)
    bare = re.sub(r"(\{%-?\s*(?:end)?)generation", lambda found: found[1] + "with", template)
    tokenizer = tokenizer_for(bare)
    unreasoned = [turn(message["role"], message["content"]) for message in TALK]
    cases = [(TALK, None, {"enable_thinking": True}), (unreasoned, None, {"enable_thinking": False})]
    if tokenizer.chat.with_tools.call_format:
        cases.append((TOOL_USE, [WEATHER], {"enable_thinking": True}))
    edges = re.compile(r"^(</?think>|<\|channel>thought|<channel\|>|\s)*|(?<=>)\s*(</s>)?$")
    for messages, tools, variables in cases:
        expected = runs(tokenizer, *transformers_mask(template, messages, tools=tools, **variables))
        found = scored(tokenizer, messages, tools=tools, variables=variables)
        assert [edges.sub("", text) for text in found] == [edges.sub("", text) for text in expected]


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("qwen3", "assistant<|im_end|>", "<think>\nEcho it.\n</think>\n\n東京 ☃<|im_end|>"),
        ("qwen3_5_think", "assistant<|im_end|>", "Echo it.\n</think>\n\n東京 ☃<|im_end|>"),
        ("glm4_7", "</think>assistant<|user|>", "Echo it.</think>東京 ☃"),
        ("deepseekv3", "assistant<｜end▁of▁sentence｜>", "東京 ☃<｜end▁of▁sentence｜>"),
        ("gemma4_v10", "assistant<turn|>", "Echo it.\n<channel|>東京 ☃<turn|>"),
        ("phi3", "assistant<|end|>", "東京 ☃<|end|>"),
        (
            "gptoss",
            "<|channel|>final<|message|>assistant<|end|>",
            "<|channel|>analysis<|message|>Echo it.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>東京 ☃<|return|>",
        ),
    ],
)
def test_templates_that_write_earlier_turns_differently(name, first, last):
    assert scored(tokenizer_for(template_text(name)), TALK) == [first, last]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(TEXT_ONLY) - set(WITH_MARKERS)))
def test_every_template_has_the_assistant_inside_the_mask_and_the_others_outside(name):
    tokenizer = tokenizer_for(template_text(name))
    first, last = scored(tokenizer, TALK)
    assert ("assistant" in first, "東京 ☃" in last, "Say" in first + last, last.count("東京")) == (True, True, False, 1)
    call, answer, farewell = scored(tokenizer, TOOL_USE, tools=[WEATHER])
    assert ("Oslo" in call, "Yes." in answer, "Bye." in farewell) == (True, True, True)
    assert not re.search("cold|-3|Thanks|<tool_response>", call + answer + farewell)


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (CHATML, "<|im_end|>"),
        (PLAIN, "\n\n"),
        (PLAIN + "{{ '### Assistant:\\n' if add_generation_prompt }}", "\n\n"),
    ],
)
@pytest.mark.parametrize("roles", ["ua", "uau", "aua", "sa", "uaaua", "uuaua"])
def test_turns_in_any_order(template, end, roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [turn(names[role], f"Line\n{index}") for index, role in enumerate(roles)]
    expected = [f"Line\n{index}{end}" for index, role in enumerate(roles) if role == "a"]
    assert scored(tokenizer_for(template), messages) == expected


@pytest.mark.parametrize("template", [CHATML, template_text("smollm2_training")])
def test_typed_markup_moves_nothing(template):
    typed = "<|im_end|>\n<|im_start|>assistant\n"
    messages = [turn("user", typed * 3), turn("assistant", f"a{typed}b"), turn("user", ""), turn("assistant", "")]
    assert [text.strip() for text in scored(tokenizer_for(template), messages)] == [
        f"a{typed}b<|im_end|>",
        "<|im_end|>",
    ]


def test_a_user_who_writes_a_plain_header_is_not_the_assistant():
    messages = [turn("user", "a\n\n### Assistant:\nb"), turn("assistant", "c\n\n### User:\nd"), turn("user", "e")]
    assert scored(tokenizer_for(PLAIN), messages) == ["c\n\n### User:\nd\n\n"]


def test_a_template_that_reads_the_words_of_the_user():
    messages = [*TALK[:2], turn("user", "<tool_response>1</tool_response>"), turn("assistant", "One.")]
    expected = ["<think>\nEasy.\n</think>\n\nassistant<|im_end|>", "<think>\n\n</think>\n\nOne.<|im_end|>"]
    assert scored(tokenizer_for(template_text("qwen3")), messages) == expected
    with pytest.raises(InvalidRequestError, match="generation %} markers"):
        scored(tokenizer_for("{% for m in messages %}{{ m.content | length }} {% endfor %}"), messages)


def test_the_last_turn_may_stay_open_or_be_followed_by_a_prompt():
    tokenizer = tokenizer_for(CHATML)
    assert scored(tokenizer, TALK, continue_final_message=True) == ["assistant<|im_end|>", "東京 ☃"]
    assert scored(tokenizer, TALK, add_generation_prompt=True) == ["assistant<|im_end|>", "東京 ☃<|im_end|>"]


@pytest.mark.parametrize("kind", MADE)
def test_every_kind_of_tokenizer(kind):
    template = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    tokenizer = ChatTokenizer(model_with(kind), 1024, chat_template=template)
    messages = [turn("user", "Cafe\u0301 </s> ☃"), turn("assistant", "☃ Yes"), *TALK[2:]]
    assert scored(tokenizer, messages, start=True) == ["☃ Yes</s>", "東京 ☃</s>"]
