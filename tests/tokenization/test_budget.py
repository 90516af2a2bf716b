"""A model that would reason for ever, under each family's published template."""

import re

import numpy as np
import pytest

from logitd.tokenization.chat.reply import RuleMaker
from tests.support.real_templates import template_text, tokenizer_for

CHANNEL = "<|channel|>analysis<|message|>"


def reply(name, script, budget, special):
    """Follow the script, but for the tokens that are forced. Return the reasoning and the content."""
    tokenizer = tokenizer_for(template_text(name), special)
    turn = tokenizer.chat.render([{"role": "user", "content": "Hi"}], variables={"enable_thinking": True}).turn
    maker = RuleMaker(tokenizer)
    rules = maker.with_budget(maker.chat(turn, None, None, ()), budget, [turn], None)
    constraint, written = rules.constraint_maker(), []
    wanted = [i for ids, _ in tokenizer.mid_text.encode(re.findall(r"\d|\D+", script)) for i in ids]  # A digit each.
    while wanted:
        allowed = np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little"))
        written.append(int(allowed[0]) if len(allowed) == 1 else wanted.pop(0))
        constraint = constraint.fork()
        constraint.advance(written[-1])
    return rules.parser().feed(b"".join(tokenizer.token_bytes[i] for i in written).decode(), final=True)[1::-1]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [
        ("qwen3_5_think", "", "</think>"),
        ("glm4moe", "\n<think>", "</think>"),
        ("gemma4_v10", "<|channel>thought", "<channel|>"),
        ("gptoss", CHANNEL, "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_ends_at_the_budget_and_an_answer_is_left_alone(name, opener, closer, special):
    assert reply(name, f"{opener}1234567", 4, special) == ("1234", "567")
    assert reply(name, f"{opener}1234567", 0, special) == ("", "1234567")
    assert reply(name, f"{opener}12{closer}34567", 4, special) == ("12", "34567")


def test_a_tag_inside_an_answer_opens_no_reasoning():
    assert reply("glm4moe", "Write <think>1234567", 2, False) == ("", "Write <think>1234567")
