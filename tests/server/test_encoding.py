"""The JSON writer against `json.loads`."""

import base64
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd.encoding import rows as rows_module
from logitd.encoding.document import Document
from logitd.encoding.logprobs import LogprobWriter
from logitd.encoding.rows import PIECE_BYTES, Layout, RowList, TokenTable
from logitd.engine.scores import ScoreSpec, blank
from tests.support.server import ROOT, strict_json

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
texts = st.text(max_size=60) | st.sampled_from(["a", " a", '"', "\\", "\0", "$id", "bytes:\\xe2", "\u2028", "x" * 500])
values = st.floats(width=32, allow_nan=False, max_value=1e4) | st.floats(-30, 0, width=32)


def table_of(strings):
    return TokenTable(strings, [text.encode() for text in strings])


def read(value):
    """The value as a client gets it, with every float rounded to float32."""
    data = b"".join(Document(value))
    strict_json(data)
    return json.loads(data, parse_float=lambda digits: float(np.float32(digits)))


def written(floats):
    """The floats as a JSON list, in which actual tokens and alternatives have the same digits."""
    column, row = np.zeros(len(floats), ScoreSpec().dtype), np.zeros(1, ScoreSpec(k=len(floats)).dtype)
    column["logprob"] = row["top_logprobs"] = floats
    text = bytes(Document(RowList(table_of(["a"]), Layout("$value"), column)))
    assert bytes(Document(RowList(table_of(["a"]), Layout("", "$value"), row))) == text
    return text


def floored(value):
    return max(float(value), -9999.0)


@st.composite
def cases(draw):
    strings = draw(st.lists(texts, min_size=1, max_size=12))
    k = draw(st.integers(0, len(strings)))
    rows = np.zeros(draw(st.integers(0, 5)), ScoreSpec(k=k).dtype)
    for row in rows:
        order = draw(st.permutations(range(len(strings))))
        falling = sorted(draw(st.lists(values, min_size=len(order), max_size=len(order))), reverse=True)
        place = draw(st.integers(0, len(order) - 1))
        row["token_id"], row["logprob"], row["rank"] = order[place], falling[place], place + 1
        row["top_ids"], row["top_logprobs"] = order[:k], falling[:k]
    if len(rows) and draw(st.booleans()):
        blank(rows[:1])
        rows["token_id"][0] = 0
    return strings, rows


def entries(row):
    """(id, value, rank) of the actual token, then of the best k."""
    best = zip(row["top_ids"].tolist(), map(floored, row["top_logprobs"]), strict=True)
    actual = int(row["token_id"]), floored(row["logprob"]), int(row["rank"])
    return [actual, *((token, value, rank) for rank, (token, value) in enumerate(best, 1))]


@seeded
@given(cases(), st.sampled_from([1, 50, PIECE_BYTES]))
def test_every_shape_equals_plain_python_wherever_pieces_are_cut(case, piece_bytes):
    strings, rows = case
    writer = LogprobWriter(table_of(strings), with_ids=True)
    shapes = [writer.prompt(rows), writer.completion(rows, []), writer.chat(rows), writer.arrays(rows), strings]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "PIECE_BYTES", piece_bytes)
        prompt, completion, chat, arrays, plain = read(shapes)

    assert plain == strings
    assert len(prompt) == len(chat["content"]) == len(completion["top_logprobs"]) == len(rows)
    assert completion["tokens"] == [strings[token] for token in rows["token_id"]]
    assert arrays["token_ids"] == rows["token_id"].tolist()
    for i, row in enumerate(rows):
        if row["rank"] < 0:
            assert prompt[i] is completion["top_logprobs"][i] is completion["token_logprobs"][i] is None
            assert arrays["ranks"][i] is arrays["top_logprobs"][i] is None
            continue
        by_id, by_string, listed = {}, {}, []
        for token, value, rank in entries(row):
            text = strings[token]
            by_id.setdefault(str(token), {"logprob": value, "rank": rank, "decoded_token": text})
            by_string[text] = max(value, by_string.get(text, -math.inf))
            listed.append({"token": text, "logprob": value, "bytes": list(text.encode()), "token_id": token})
        assert list(prompt[i].items()) == list(by_id.items())
        assert list(completion["top_logprobs"][i].items()) == list(by_string.items())
        assert completion["token_logprobs"][i] == arrays["logprobs"][i] == listed[0]["logprob"]
        assert chat["content"][i] == {**listed[0], "top_logprobs": listed[1:]}
        assert arrays["top_token_ids"][i] == row["top_ids"].tolist()
        assert arrays["top_logprobs"][i] == [entry["logprob"] for entry in listed[1:]]


@seeded
@given(cases(), st.sampled_from([1, PIECE_BYTES]))
def test_packed_arrays_keep_their_bits(case, piece_bytes):
    strings, rows = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "PIECE_BYTES", piece_bytes)
        packed = read(LogprobWriter(table_of(strings), packed=True).arrays(rows))
    columns = {"token_ids": "token_id", "ranks": "rank", "top_token_ids": "top_ids", "top_logprobs": "top_logprobs"}
    for name, column in columns.items():
        assert (packed[name]["dtype"], packed[name]["shape"]) == (rows[column].dtype.name, list(rows[column].shape))
        assert base64.b64decode(packed[name]["data"], validate=True) == rows[column].tobytes()


def test_floats_read_back_with_the_same_bits():
    rng = np.random.default_rng(0)
    edges = np.float32([sign * base**power for sign in (1, -1) for base in (2.0, 10.0) for power in range(-45, 39)])
    near_edges = (edges.view(np.int32)[:, None] + np.arange(3, dtype=np.int32) - (edges != 0)[:, None]).ravel()
    bits = np.concatenate([rng.integers(-(2**31), 2**31, 200_000, np.int32), near_edges], dtype=np.int32)
    floats = np.concatenate([bits.view(np.float32), -rng.exponential(8, 100_000).astype(np.float32)])
    floats = floats[np.isfinite(floats)]
    back = np.array(json.loads(written(floats))).astype(np.float32)
    assert back.tobytes() == np.where(floats < -9999, np.float32(-9999), floats).tobytes()


def test_floats_are_short_and_always_json():
    floats = [-6.5, -0.1, 0.0, -2.0, -1e-5, -1.5e-7, 120.0, 1e10, -math.inf, -1e30, math.nan]
    assert written(floats) == b"[-6.5,-0.1,0.0,-2.0,-0.00001,-1.5e-7,120.0,1.0e10,-9999.0,-9999.0,null]"


def test_one_huge_row_comes_in_bounded_pieces():
    size = 60_000
    rows = np.zeros(1, ScoreSpec(k=size).dtype)
    rows["top_ids"], rows["top_logprobs"], rows["rank"] = np.arange(size), -np.arange(size) / 8, 1
    pieces = list(Document(LogprobWriter(table_of([f"token {i}" for i in range(size)])).prompt(rows)))
    assert len(pieces) > 4 and max(map(len, pieces)) < 2 * PIECE_BYTES
    [row] = json.loads(b"".join(pieces))
    assert [(key, entry["logprob"]) for key, entry in row.items()] == [(str(i), -i / 8) for i in range(size)]


@pytest.mark.parametrize("token", [-1, 1])
def test_an_id_outside_the_table_raises_and_reads_no_stray_memory(token):
    rows = np.zeros(1, ScoreSpec().dtype)
    rows["token_id"] = token
    with pytest.raises(IndexError):
        bytes(Document(LogprobWriter(table_of(["a"])).tokens(rows)))


def test_the_writer_and_the_command_line_load_no_web_framework_and_no_torch():
    code = "import sys, logitd.cli, logitd.encoding.document; print({'starlette', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
