"""A grammar either holds for a whole reply or is refused before it starts. A real vocabulary costs it far more."""

from functools import cache

import numpy as np
import pytest

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.formats import OutputFormat
from logitd.tokenization.chat.grammar import GrammarWriter
from logitd.tokenization.chat.reply import RuleMaker
from tests.support.tokenizers import smol_tokenizer

WORDS = r"(\w+\s?){1,200}"
TANGLE = r"(.{1,40}\s?){1,300}"


@cache
def rule_maker():
    return RuleMaker(smol_tokenizer())


def rules_for(**output):
    return rule_maker().completion(OutputFormat.from_request(**output), ())


def with_text_like(pattern):
    text = {"type": "string", "pattern": f"^{pattern}$"}
    return {"type": "object", "properties": {"first": {"type": "boolean"}, "text": text}, "required": ["text"]}


@pytest.mark.parametrize(
    ("output", "start"), [({"guided_regex": WORDS}, ""), ({"guided_json": with_text_like(WORDS)}, '{"text": "')]
)
def test_a_counted_repeat_of_words_holds_for_a_long_reply(output, start):
    constraint, tokenizer = rules_for(**output).new_constraint(), smol_tokenizer()
    text = start + "Uncharacteristically long words leave the count of repeats wide open " * 12
    for token_id in tokenizer.backend.encode(text, add_special_tokens=False).ids:
        assert np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")[token_id]
        constraint.advance(token_id)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("guided_regex", f"Say: {TANGLE}", "too complex"),
        ("guided_json", with_text_like(TANGLE), "too complex"),
        ("guided_grammar", 'root ::= ([a-z]+ " "?){1,200}', "too complex"),
        ("guided_grammar", 'start: "a" X\nX: /a+/ & /b+/', "no text can satisfy"),
    ],
)
def test_what_would_fail_in_mid_reply_is_refused(field, value, reason):
    with pytest.raises(InvalidRequestError, match=f"{field} cannot be enforced: .*{reason}"):
        rules_for(**{field: value})


@pytest.mark.parametrize("pattern", [r"(\d{1,3}\.){3}\d{1,3}", r"[\w.]+@\w+\.\w+", r"\w{1,200}", r"(\w+\s?)+"])
def test_ordinary_patterns_are_spared_the_walks(pattern):
    writer = GrammarWriter({})
    formats = [{"guided_regex": pattern}, {"guided_json": with_text_like(pattern)}]
    assert not writer.finish(" | ".join(writer.output(OutputFormat.from_request(**f)) for f in formats)).doubtful
