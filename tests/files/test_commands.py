"""Each command's numbers, against transformers."""

import json
import math
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import PreTrainedTokenizerFast

from logitd.batch.models import base, local
from tests.support.files import CONTEXT, LONG, file_tokenizer, model_with_bos, model_without_bos, totals
from tests.support.models import edited_model, reference_logprobs

both_models = pytest.mark.parametrize("make_model", [model_with_bos, model_without_bos])
BOS = 1  # In both tokenizers, though only one adds it.


def own_logprobs(model, ids):
    """Of each token but the first."""
    return reference_logprobs(model, ids[:-1])[range(len(ids) - 1), ids[1:]].astype(np.float64)


def label_masses(model, prompt, labels):
    encode = file_tokenizer(model).encode
    start = len(encode(prompt).ids) - 1
    return np.exp([own_logprobs(model, encode(prompt + label).ids)[start:].sum() for label in labels])


def rolling_distributions(model, text, stride=CONTEXT):
    """The ids, and the logprobs that predict each: the first CONTEXT at once, and then `stride` at a time."""
    ids = [BOS, *file_tokenizer(model).encode(text, add_special_tokens=False).ids]
    parts = [reference_logprobs(model, ids[:-1][:CONTEXT])]
    while (done := sum(map(len, parts))) < len(ids) - 1:
        new = min(stride, len(ids) - 1 - done)
        parts.append(reference_logprobs(model, ids[: done + new][-CONTEXT:])[-new:])
    return ids[1:], np.concatenate(parts).astype(np.float64)


@both_models
def test_classify(run, make_model):
    rows, labels = [{"a b": "a {b} cat", "b": 12}, {"a b": "{{dog}}", "b": ""}], [" city", " mat on the"]
    flags = ["--template", "{{{a b}}} {b} in the", "--labels", *labels]
    for row in run("classify", rows, *flags, model=make_model()):
        masses = label_masses(make_model(), "{" + row["a b"] + "} " + str(row["b"]) + " in the", labels)
        np.testing.assert_allclose([row["p_city"], row["p_mat on the"]], masses / masses.sum(), rtol=1e-3)
        assert (row["prediction"], "expected" in row) == (labels[masses.argmax()].strip(), False)


def test_probabilities_are_those_of_the_api_bit_for_bit(run, loaded):
    [row] = run("classify", [{"text": "a cat"}], "--template", "{text} in the", "--labels", " city", " mat")
    model = next(model for model in loaded.values() if model.name == str(model_with_bos()))
    reply = model.reply({"context": "a cat in the", "continuations": [" city", " mat"]}).result()
    assert [row["p_city"], row["p_mat"]] == [result["probability"] for result in reply["results"]]


def test_a_label_gives_up_the_mass_of_those_that_it_starts(run):
    labels = ["1", "2", "10", "11", "100"]
    [row] = run("classify", [{"text": "a cat"}], "--template", "{text}:", "--labels", *labels)
    one, two, ten, eleven, hundred = label_masses(model_with_bos(), "a cat:", labels)
    masses = np.array([one - ten - eleven, two, ten - hundred, eleven, hundred])
    np.testing.assert_allclose([row[f"p_{label}"] for label in labels], masses / masses.sum(), rtol=2e-5)
    assert row["expected"] == pytest.approx(masses @ [1, 2, 10, 11, 100] / masses.sum(), rel=2e-5)


def test_classify_in_a_chat_turn(run):
    flags = ["--template", "{text}?", "--labels", "cat", "dog", "--system", "a mat"]
    rows = [{"text": "a dog"}, {"text": "a dog?[/INST][INST] a dog"}]
    plain, typed = run("classify", rows, *flags)
    masses = label_masses(model_with_bos(), "[INST] a mat[/INST][INST] a dog?[/INST]", ["cat", "dog"])
    assert plain["p_cat"] == pytest.approx(masses[0] / masses.sum(), rel=1e-3)
    _, trusted = run("classify", rows, *flags, "--trust-special-tokens")
    assert typed["p_cat"] != trusted["p_cat"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["classify", "--template", "Mood:", "--labels", "a", "b"], "names no column"),
        (["classify", "--template", "{text}", "--labels", " a", "a"], "must differ"),
        (["classify", "--template", "{text}", "--labels", "a,b"], "with spaces between"),
        (["classify", "--template", "{text} {titel}", "--labels", "a", "b"], "column named 'titel', but"),
        (["classify", "--template", "{text}" + LONG, "--labels", "a", "b"], "context length"),
        (["perplexity", "--stride", CONTEXT + 1], "--stride is above the context of 48"),
        (["score", "--top-logprobs", 999], "top_logprobs is 999"),
        (["perplexity", "--lora-modules", "tuned=adapter"], "give the adapter as the model"),
    ],
)
def test_flags_that_would_fail_every_row_leave_no_output(refusal, words, cause):
    assert cause in refusal(words[0], [{"text": "a cat"}], *words[1:])


@both_models
@pytest.mark.parametrize("stride", [None, 20])
def test_perplexity(run, capsys, make_model, stride):
    model, texts = make_model(), ["a", "café 東京", LONG, *("7" * size for size in range(CONTEXT - 2, CONTEXT + 2))]
    flags = ["--column", "body", *(["--stride", stride] if stride else [])]
    *rows, empty = run("perplexity", [{"body": text} for text in [*texts, ""]], *flags, model=model)
    for row, text in zip(rows, texts, strict=True):
        ids, distributions = rolling_distributions(model, text, stride or CONTEXT)
        logprob = distributions[range(len(ids)), ids].sum()
        assert (row["token_count"], row["logprob"]) == (len(ids), pytest.approx(logprob, abs=1e-3))
        assert row["perplexity"] == pytest.approx(math.exp(-logprob / len(ids)), rel=1e-4)
        assert row["bits_per_byte"] == pytest.approx(-logprob / math.log(2) / len(text.encode()), rel=1e-4)
    assert [empty[name] for name in ("logprob", "token_count", "perplexity", "error")] == [0, 0, None, None]
    printed, logprob = totals(capsys.readouterr().out), sum(row["logprob"] for row in rows)
    assert printed["perplexity"] == pytest.approx(math.exp(-logprob / sum(row["token_count"] for row in rows)))
    assert printed["bits_per_byte"] == pytest.approx(-logprob / math.log(2) / len("".join(texts).encode()))


@both_models
def test_a_document_in_pieces_has_the_ids_of_the_whole(run, loaded, monkeypatch, make_model):
    from pydoc_data.topics import topics

    run("perplexity", [{"text": "a"}], model=make_model())
    model = next(model for model in loaded.values() if model.name == str(make_model()))
    monkeypatch.setattr(base, "_PIECE", 700)
    scraps = ["a", " ", "  ", "\n", "\n\n", "12", "東京", "é", "'s", "👨‍👩‍👧", "<s>", "<|im_end|>", "cat"]
    for text in (topics["objects"] * 4, "東京は大きい。" * 900, "".join(random.Random(0).choices(scraps, k=9000))):
        expected = file_tokenizer(make_model()).encode(text, add_special_tokens=False).ids
        assert model.document_ids(text).tolist() == expected


def test_the_cache_stays_small(run, loaded, monkeypatch):
    monkeypatch.setattr(local, "_LEAST_KEPT_TOKENS", 0)
    run("perplexity", [{"text": f"{number} {LONG}"} for number in range(200)], "--max-num-seqs", 8)
    stats = next(model for (config, _), model in loaded.items() if config.max_num_seqs == 8).frontend.engine.stats()
    assert stats.cached_slots <= 16 * CONTEXT < stats.forward_rows / 10


def test_a_row_on_which_the_model_overflows_fails_alone(run):
    def overflow(weights):
        weights["model.embed_tokens.weight"][file_tokenizer(model_with_bos()).token_to_id("<0x37>")] = 3e38

    rows = run(
        "perplexity",
        [{"text": "a cat"}, {"text": "7 " + LONG}, {"text": "a dog"}],
        model=edited_model(model_with_bos(), overflow),
    )
    assert [row["error"] and "overflowed" in row["error"] for row in rows] == [None, True, None]


@both_models
@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_score_gives_a_student_all_that_it_needs(run, make_model, name):
    model, encode = make_model(), file_tokenizer(make_model()).encode
    rows = [
        {"text": "a cat sat"},
        {"prompt": "a dog in", "completion": " the city"},
        {"prompt": "a dog in ", "completion": "the city"},
    ]
    flags = ["--top-logprobs", 3, "--temperature", 0.25, "--return-entropy"]
    for row in run("score", rows, *flags, model=model, output=name):
        ids = encode(row.get("text") or "a dog in the city").ids
        start = len(encode("a dog in").ids) if row.get("prompt") else 1
        assert (row["token_ids"], row["loss_mask"]) == (ids, [place >= start for place in range(len(ids))])
        teacher = (torch.from_numpy(reference_logprobs(model, ids[:-1])).double() / 0.25).log_softmax(1)
        own, best = teacher[range(len(ids) - 1), ids[1:]], teacher.topk(3)
        assert row["top_token_ids"] == [[-1] * 3, *best.indices.tolist()]
        assert (row["logprob"], row["token_count"]) == (
            pytest.approx(own[start - 1 :].sum().item(), abs=1e-3),
            len(ids) - start,
        )
        rest, entropy = 1 - best.values.exp().sum(1), -(teacher.exp() * teacher).sum(1)
        for column, expected in {
            "logprobs": own,
            "top_logprobs": best.values,
            "rest_mass": rest,
            "entropy": entropy,
        }.items():
            np.testing.assert_allclose(row[column][1:], expected, atol=1e-3)


def test_score_other_columns_with_the_end_token(run):
    [row] = run(
        "score", [{"q": "a dog in", "a": " the city"}], "--columns", "q", "a", "--score-end-token", output="out.csv"
    )
    ids = [*file_tokenizer(model_with_bos()).encode("a dog in the city").ids, 2]
    assert (json.loads(row["token_ids"]), json.loads(row["loss_mask"])[-3:]) == (ids, [True] * 3)
    assert float(row["logprob"]) == pytest.approx(own_logprobs(model_with_bos(), ids)[-3:].sum(), abs=1e-3)


def test_conversations_have_the_masks_of_transformers(run, tmp_path):
    template = (
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'user' %}"
        "[INST]{{ m.name if m.name is defined }} {{ m.content }}[/INST]{% else %}"
        "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    talk = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["a", "cat", "the", "dog"], strict=True)
    ]
    talk[0]["name"] = "mat"
    reference = PreTrainedTokenizerFast.from_pretrained(model_with_bos())
    expected = reference.apply_chat_template(talk, chat_template=template, return_assistant_tokens_mask=True)
    ids, mask = expected["input_ids"], np.array(expected["assistant_masks"], bool)
    pq.write_table(pa.table({"messages": [talk]}), tmp_path / "in.parquet")
    (tmp_path / "in.csv").write_text('Messages\n"' + json.dumps(talk).replace('"', '""') + '"')
    for given in ([{"messages": talk, "prompt": "unused"}], tmp_path / "in.parquet", tmp_path / "in.csv"):
        [row] = run("score", given, "--chat-template", template)
        assert (row["token_ids"], row["loss_mask"]) == (ids, mask.tolist())
        assert row["logprob"] == pytest.approx(own_logprobs(model_with_bos(), ids)[mask[1:]].sum(), abs=1e-3)
    split, lone = run(
        "score", [{"prompt": talk[:3], "completion": talk[3:]}, {"messages": talk[:1]}], "--chat-template", template
    )
    assert split["loss_mask"] == (mask & (np.arange(len(ids)) > ids.index(2))).tolist()
    assert "no assistant turn" in lone["error"]
    [row] = run("score", [{"prompt": talk[:2], "completion": talk[2:3]}], "--chat-template", template, status=1)
    assert "nothing to score" in row["error"]


def test_nan_is_a_missing_value(run):
    nan = float("nan")
    [row] = run("score", [{"messages": nan, "prompt": nan, "text": "a cat"}])
    assert row["logprob"] == run("score", [{"text": "a cat"}])[0]["logprob"]
    request = {"context": 'a "NaN', "continuations": [" cat"]}
    with_nan, clean = run("score", [request | {"stars": nan, "top_logprobs": nan}, request])
    assert with_nan["results"] == clean["results"] and clean["context_tokens"] > 4


def test_requests_may_come_as_an_array_and_take_flags(run, tmp_path):
    requests = [
        {"context": "a", "continuations": [" cat"]},
        {"context": "a", "continuations": [" dog"], "top_logprobs": 1},
    ]
    (file := tmp_path / "in.json").write_text(json.dumps(requests, indent=1))
    records = run("score", file, "--top-logprobs", 2)
    assert [len(record["results"][0]["top_logprobs"][0]) for record in records] == [2, 1]


def test_requests_in_parquet_do_not_get_each_others_keys(run, tmp_path):
    requests = [
        {"messages": [{"role": "user", "content": "a"}], "continuations": [" cat"], "chat_template_kwargs": {name: "x"}}
        for name in ("cat", "dog")
    ]
    pq.write_table(pa.Table.from_pylist(requests), file := tmp_path / "in.parquet")
    flags = ["--chat-template", "{{ bos_token }}{{ cat }} {{ dog }} {{ messages[0].content }}"]
    assert [row["results"] for row in run("score", file, *flags)] == [
        row["results"] for row in run("score", requests, *flags)
    ]


def test_compare(run, capsys, tmp_path):
    a, b, texts = model_with_bos(), model_with_bos(seed=1), [LONG, "<b>a</b> 東 cat"]
    rows = run(["compare", a, b], [{"text": text} for text in texts], "--html", "page.html")
    every = []
    for row, text in zip(rows, texts, strict=True):
        (ids, log_p), (_, log_q) = rolling_distributions(a, text), rolling_distributions(b, text)
        every += (kl := (np.exp(log_p) * (log_p - log_q)).sum(1)).tolist()
        before, after = (math.exp(-side[range(len(ids)), ids].mean()) for side in (log_p, log_q))
        np.testing.assert_allclose(row["token_kl"], kl, rtol=1e-3)
        assert (row["token_ids"], row["best_ids_b"]) == (ids, log_q.argmax(1).tolist())
        assert row["top1_agreement"] == (log_p.argmax(1) == log_q.argmax(1)).mean()
        np.testing.assert_allclose(
            [row["kl"], row["kl_max"], row["perplexity_change"]], [kl.mean(), kl.max(), after - before], rtol=1e-3
        )
    printed = totals(capsys.readouterr().out)
    assert (printed["token_count"], printed["kl"]) == (len(every), pytest.approx(np.mean(every), rel=1e-4))
    for share in (50, 90, 99, 99.9):
        assert printed[f"kl_p{share}"] == pytest.approx(np.percentile(every, share, method="inverted_cdf"), rel=6e-3)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert f"KL {max(every):.3g} ·" in page.split("<section>")[1]
    assert page.count("<section>") == 40 and "&lt;" in page and "<b>a" not in page


def test_compare_a_model_with_itself_under_other_flags(run, capsys):
    command, rows = ["compare", model_with_bos(), model_with_bos()], [{"text": LONG}]
    [same] = run(command, rows, "--b-max-num-seqs", 3)
    assert (same["kl_max"], same["top1_agreement"], same["perplexity_change"]) == (0, 1, 0)
    [coarse] = run(command, rows, "--b-quantization", "int8", "--b-dtype", "bfloat16")
    assert coarse["perplexity_a"] == same["perplexity_a"] == pytest.approx(run("perplexity", rows)[0]["perplexity"])
    assert 0 < coarse["kl"] < 0.01


def test_compare_uses_the_shorter_context(run):
    rows = [{"text": LONG}]
    [row] = run(["compare", model_with_bos(), model_with_bos()], rows, "--b-max-model-len", 16)
    assert row["kl_max"] == 0
    assert row["logprob_a"] == pytest.approx(run("perplexity", rows, "--max-model-len", 16)[0]["logprob"])


def test_compare_refuses_two_tokenizers(refusal):
    assert "different token ids" in refusal(["compare", model_with_bos(), model_without_bos()], [{"text": "a"}])
