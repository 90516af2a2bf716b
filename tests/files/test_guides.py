"""The guides' commands as written, on a real model, against transformers. Distillation's is with its losses' tests."""

import csv
import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.files import file_tokenizer, read_rows, totals
from tests.support.models import SMOL, locate_smol, reference_logprobs
from tests.support.pages import arguments, blocks

ROUNDING = 0.02  # In nats. The guides use the default precision.


def encode(text):
    return file_tokenizer(locate_smol()).encode(text).ids


def distributions(text):
    ids = encode("<|im_start|>" + text)
    return ids[1:], reference_logprobs(SMOL, ids[:-1])


@pytest.fixture
def follow(logitd, tmp_path):
    def follow(page, command, language, output, *more, which=0):
        words = arguments(page, f"logitd {command}", which)
        file = next(word for word in words if word.endswith(f".{language}"))
        (tmp_path / file).write_text(blocks(page, language)[0])
        assert logitd(command, *words, *more) == 0
        return read_rows(tmp_path / output)

    return follow


def test_classification(follow):
    page = "guides/classification.md"
    shown = csv.DictReader(blocks(page, "csv")[1].splitlines())
    for row, expected in zip(follow(page, "classify", "csv", "moods.csv"), shown, strict=True):
        logprobs = reference_logprobs(SMOL, encode(f"Review: {row['text']} Mood:"))[-1, encode(" good bad")]
        assert float(row["p_good"]) == pytest.approx(torch.tensor(logprobs).softmax(0)[0].item(), abs=ROUNDING / 4)
        for name, cell in expected.items():  # The guide rounds to two digits.
            assert abs(float(row[name]) - float(cell)) < 0.01 if name.startswith("p_") else row[name] == cell


def test_judging(follow):
    for row in follow("guides/classification.md", "classify", "csv", "ratings.csv", which=1):
        turn = {"role": "user", "content": f"Rate this review from 1 (hostile) to 10 (glowing): {row['text']}"}
        prompt = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=False
        )
        first, second = np.exp(reference_logprobs(SMOL, encode(prompt + "1"))[-2:])
        digits, zero = first[encode("123456789")], second[encode("0")[0]]
        expected = (digits @ range(1, 10) + 9 * digits[0] * zero) / digits.sum()
        assert float(row["expected"]) == pytest.approx(expected, abs=ROUNDING)


def test_perplexity(follow, capsys):
    page = "guides/perplexity.md"
    for row in follow(page, "perplexity", "jsonl", "texts.perplexity.jsonl"):
        ids, logprobs = distributions(row["text"])
        assert np.log(row["perplexity"]) == pytest.approx(-logprobs[range(len(ids)), ids].mean(), abs=ROUNDING / 4)
    assert totals(capsys.readouterr().out) == pytest.approx(totals(*blocks(page, "text")), rel=2e-3)


def test_comparison(follow, logitd, tmp_path, capsys):
    """transformers has no such int8, so B's distributions are those that `logitd score` reports."""
    rows = follow("guides/comparison.md", "compare", "jsonl", "texts.compared.jsonl", "--a-dtype", "float32")
    assert 0 < totals(capsys.readouterr().out)["kl"] < 0.05
    assert "--quantization int8" in (tmp_path / "differences.html").read_text("utf-8")
    (tmp_path / "b.json").write_text(json.dumps([{"text": "<|im_start|>" + row["text"]} for row in rows]))
    assert (
        logitd(
            "score", "b.json", "--model", SMOL, "--quantization", "int8", "--top-logprobs", -1, "--output", "b.parquet"
        )
        == 0
    )
    for row, b in zip(rows, read_rows(tmp_path / "b.parquet"), strict=True):
        _, log_p = distributions(row["text"])
        assert row["kl"] == pytest.approx((np.exp(log_p) * (log_p - b["top_logprobs"][1:])).sum(1).mean(), rel=0.005)
