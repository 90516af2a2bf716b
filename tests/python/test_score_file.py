"""`logitd score` on requests. Most tests call it in this process; the killed runs are real processes."""

import json
import math
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from logitd import LogitdError, unpack
from logitd.batch.models import local
from logitd.batch.models.choice import ModelChoice
from logitd.batch.run import run_command
from logitd.batch.scorer import Scorer
from logitd.batch.settings import ScoreSettings
from logitd.engine.config import EngineConfig
from logitd.engine.updates import WeightsId
from tests.support.llm import tiny_llm
from tests.support.models import SMOL, tiny_model
from tests.support.server import wait_until

REQUESTS = [
    {
        "id": "a",
        "context": "今日の\u2028天気",
        "continuations": ["は", " is"],
        "top_logprobs": 2,
        "return_entropy": True,
    },
    {"id": 7, "continuations": [[5, 6, 7]], "logprob_token_ids": [9], "logprobs_format": "base64"},
    {"items": [{"context": "A", "continuations": [" b"]}, {"context": "C", "continuations": [" d"]}], "label": 1},
]
LINES = [json.dumps(request, ensure_ascii=False).encode() for request in REQUESTS]
STORED = Path(__file__).parents[1] / "data" / "scores-0.1.0"
both_forms = pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])


@pytest.fixture
def run(monkeypatch, tmp_path):
    llm = tiny_llm()
    monkeypatch.setattr(local, "Engine", lambda _: llm._engine)
    monkeypatch.setattr(local, "Frontend", lambda *_: llm._frontend)
    monkeypatch.setattr(llm._engine, "close", lambda: None)

    def run(data, output="out.jsonl", model=None, status=0, part_seconds=60):
        (file := tmp_path / "in.jsonl").write_bytes(data if isinstance(data, bytes) else b"\n".join(data))
        settings = ScoreSettings(files=[file], output=output and tmp_path / output, part_seconds=part_seconds)
        assert run_command(settings, [ModelChoice(EngineConfig(model=str(model or tiny_model())))]) == status
        return read(settings.destination)

    return run


def read(output):
    if output.is_dir():
        return pq.read_table(output).to_pylist()
    return [json.loads(line) for line in output.read_bytes().splitlines()]


def stored_bytes(output):
    return {path.name: path.read_bytes() for path in (output.iterdir() if output.is_dir() else [output])}


def pieces(output):
    """The records of a file, or the parts of a folder."""
    if output.is_dir():
        return [path.read_bytes() for path in sorted(output.iterdir())]
    return output.read_bytes().splitlines(keepends=True)


def replace_pieces(output, new):
    """Piece i takes the place of the output's piece i, and None leaves that place empty."""
    if output.is_file():
        output.write_bytes(b"".join(filter(None, new)))
        return
    for path, piece in zip(sorted(output.iterdir()), new, strict=True):
        if piece is None:
            path.unlink()
        else:
            path.write_bytes(piece)


def refusal(run, output, data, **options):
    before = stored_bytes(output)
    with pytest.raises(LogitdError) as caught:
        run(data, output.name, **options)
    assert stored_bytes(output) == before
    return str(caught.value)


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def test_both_forms_equal_the_python_api(run, caplog):
    records, rows = run(LINES, output=None), run(LINES, "out.parquet")
    assert [(record["line"], record["id"]) for record in records] == [(1, "a"), (2, 7), (3, None)]
    places = [(row["line"], row["id"], row["item"], row["continuation"]) for row in rows]
    assert places == [(1, "a", 0, 0), (1, "a", 0, 1), (2, "7", 0, 0), (3, None, 0, 0), (3, None, 1, 0)]
    items = [{key: value for key, value in request.items() if key != "id"} for request in REQUESTS[:2]]
    expected = [result for output in tiny_llm().score(items=items + REQUESTS[2]["items"]) for result in output.results]
    written = [
        result for record in unpack(records) for item in record.get("items", [record]) for result in item["results"]
    ]
    for result, *copies in zip(expected, written, rows, strict=True):
        for name, value in ((name, getattr(result, name)) for name in result.to_dict()):
            for copy in copies:
                if isinstance(value, np.ndarray) and value.size:
                    np.testing.assert_array_equal(np.array(copy[name], value.dtype), value)
                elif not isinstance(value, np.ndarray):
                    assert copy.get(name) == value
    assert caplog.text.count("'label'") == 1


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b" \n\n\t\n", "\n\ufeff".encode()])
def test_files_as_people_save_them(run, ending):
    def results(records):
        return [{key: value for key, value in record.items() if key not in ("line", "digest")} for record in records]

    assert results(run("\ufeff".encode() + ending.join(LINES) + ending, "saved.jsonl")) == results(run(LINES))


def test_a_bad_line_fails_alone(run):
    bad = {
        b"{oops": "not JSON",
        b'{"model": "other", "continuations": [[5]]}': "--model is",
        '{"continuations": ["é"]}'.encode("cp1252"): "save the file as UTF-8",
        b'{"id": "x", "continuations": [[5, -1]]}': "continuations holds -1",
        b'{"continuations": ["' + b"a" * (17 << 20) + b'"]}': "over 16 MiB",
    }
    data = [LINES[1], b"", *bad, LINES[1]]
    first, *failures, last = run(data)
    assert (first["results"], last["line"]) == (last["results"], 8)
    assert [failure["line"] for failure in failures] == [3, 4, 5, 6, 7]
    assert all(cause in failure["error"]["message"] for failure, cause in zip(failures, bad.values(), strict=True))
    assert (failures[3]["id"], failures[3]["error"]["param"]) == ("x", "continuations")
    assert [row["error"] for row in run(data, "out.parquet")] == [
        None,
        *(f["error"]["message"] for f in failures),
        None,
    ]
    with pytest.raises(LogitdError, match="save it as UTF-8"):
        run(b"\n".join(LINES).decode().encode("utf-16"), "utf16.jsonl")


def test_an_output_cut_anywhere_is_completed(run, tmp_path):
    run(LINES)
    whole = (output := tmp_path / "out.jsonl").read_bytes()
    first = whole.index(b"\n") + 1
    for size in (0, 3, 100, first - 1, first, first + 1, first + 90, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:size])
        run(LINES)
        assert output.read_bytes() == whole


@both_forms
def test_only_the_same_job_continues_an_output(run, name, monkeypatch):
    before = run(LINES[:1], name)
    with pytest.raises(LogitdError, match="another input"):
        run(LINES[1:], name)
    with pytest.raises(LogitdError, match="another input"):
        run(LINES, name, model="another/model")
    with monkeypatch.context() as patch, pytest.raises(LogitdError, match="other weights"):
        patch.setattr(tiny_llm()._engine, "weights", WeightsId(0, "others"))
        run(LINES, name)
    assert run(LINES[:1], name) == before
    assert repr(run(LINES, name)) == repr(run(LINES, "fresh-" + name))  # NaN is not equal to itself.


@both_forms
@pytest.mark.parametrize("missing", [0, 1])
def test_a_gap_is_reported_with_the_way_to_mend_it(run, tmp_path, name, missing):
    run(LINES, name, part_seconds=0)
    whole = pieces(output := tmp_path / name)
    replace_pieces(output, [None if index == missing else piece for index, piece in enumerate(whole)])
    place = f"part-{missing + 2:012d}.parquet" if output.is_dir() else f"record {missing + 1}"
    for data in (LINES, LINES * 2):
        message = refusal(run, output, data)
        assert f"line {missing + 1} is missing; remove {place} and all after it" in message
    replace_pieces(output, whole[:missing] + [None] * (2 - missing))
    run(LINES, name, part_seconds=0)
    assert pieces(output) == whole


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda a, b, c: [a, b, b, c], "record 3: line 2 is doubled"),
        (lambda a, b, c: [a, b, c, a, b, c], "record 4: line 1 is doubled"),
        (lambda a, b, c: [b, a, c], "record 1: line 2 stands where line 1"),
        (lambda a, b, c: [a, b[:150] + b"\n", c], "record 2: it is not a whole record"),
        (lambda a, b, c: [a, b[:150], c], "record 2: it is not a whole record"),
        (lambda a, b, c: [a, b[:150], b, c], "record 2: it is not a whole record"),
        (lambda a, b, c: [a, b[:100] + bytes(20) + b[120:], c], "record 2: it is not a whole record"),
        (lambda a, b, c: [a, b"a note\n", b, c], "something other than scores, at its line 2"),
        (lambda a, b, c: [a, b, c, c[:150]], "ends in part of a record"),
    ],
)
def test_damaged_records_are_reported(run, tmp_path, damage, cause):
    run(LINES)
    output = tmp_path / "out.jsonl"
    replace_pieces(output, damage(*pieces(output)))
    assert cause in refusal(run, output, LINES)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda table: table.take([0, 1, 2, 2, 3, 4]), "line 2 is doubled"),
        (lambda table: table.take([0, 1, 1, 2, 3, 4]), "rows of line 1 are"),
        (lambda table: table.take([0, 1, 2, 4]), "rows of line 3 are"),
        (lambda table: table.take([0, 1, 3, 4, 2]), "line 3 stands where line 2"),
        (lambda table: table.slice(2), "line that it is named for"),
        (lambda table: table.slice(0, 0), "line that it is named for"),
        (lambda table: table.drop_columns("digest"), "cannot be read"),
    ],
)
def test_damaged_rows_are_reported(run, tmp_path, damage, cause):
    run(LINES, "out.parquet")
    (part,) = (tmp_path / "out.parquet").iterdir()
    pq.write_table(damage(pq.read_table(part)), part)
    assert cause in refusal(run, part.parent, LINES)


def test_a_cut_middle_part_is_reported(run, tmp_path):
    run(LINES, "out.parquet", part_seconds=0)
    first, second, third = pieces(output := tmp_path / "out.parquet")
    replace_pieces(output, [first, second[:-100], third])
    assert "part-000000000002.parquet: it cannot be read" in refusal(run, output, LINES)


@both_forms
def test_records_of_two_setups_are_reported(run, tmp_path, monkeypatch, name):
    run(LINES, name, part_seconds=0)
    monkeypatch.setattr(tiny_llm()._engine, "weights", WeightsId(0, "others"))
    run(LINES, "other-" + name, part_seconds=0)
    first, _, third = pieces(output := tmp_path / name)
    replace_pieces(output, [first, pieces(tmp_path / f"other-{name}")[1], third])
    assert f"to {tiny_llm()._frontend.fingerprint()} at line 2" in refusal(run, output, LINES)


@both_forms
def test_the_status_and_counts_are_the_whole_outputs(run, capsys, name):
    bad = [b'{"continuations": oops', b'{"id": "\\"total_tokens\\":1}}"}']
    for data, status, counts in (
        (bad[:1], 1, "0 scored, 1 failed"),
        (bad[:1], 1, "0 scored, 1 failed"),
        (bad, 1, "0 scored, 2 failed"),
        (bad + LINES, 0, "3 scored, 2 failed"),
        (bad + LINES + bad, 0, "3 scored, 4 failed"),
        (bad + LINES + bad, 0, "3 scored, 4 failed"),
    ):
        run(data, name, status=status)
        assert f"Lines: {counts}." in capsys.readouterr().err


def test_a_large_record_is_checked_in_little_memory(run, tmp_path):
    run([json.dumps({"continuations": [list(range(5, 45))], "top_logprobs": -1}).encode()])
    settings = ScoreSettings(files=[tmp_path / "in.jsonl"], output=tmp_path / "out.jsonl")
    tracemalloc.start()
    try:
        assert run_command(settings, [ModelChoice(EngineConfig(model=str(tiny_model())))]) == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 << 20 < settings.output.stat().st_size / 3


@pytest.mark.parametrize("name", ["scores.jsonl", "scores.parquet"])
def test_a_stored_output_is_recognised_without_the_model(run, tmp_path, monkeypatch, capsys, name):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    forbid(monkeypatch, local, "Engine")
    run((STORED / "input.jsonl").read_bytes(), name, model=SMOL)
    assert "already complete. Lines: 3 scored, 1 failed." in capsys.readouterr().err
    assert stored_bytes(tmp_path / name) == stored_bytes(STORED / name)


@pytest.mark.parametrize("name", ["scores.jsonl", "scores.parquet"])
def test_an_unfinished_stored_output_is_refused_before_any_scoring(run, tmp_path, monkeypatch, name):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    *kept, last = pieces(output := tmp_path / name)
    replace_pieces(output, [*kept, None if output.is_dir() else last[:150]])  # As a kill leaves it.
    forbid(monkeypatch, Scorer, "records")
    message = refusal(run, output, (STORED / "input.jsonl").read_bytes(), model=SMOL)
    assert all(cause in message for cause in ("weights", "tokenizer", "chat template", "arithmetic", "fp_54a7d5fdd804"))


def test_other_files_are_never_overwritten(run, tmp_path):
    (tmp_path / "data.parquet").mkdir()
    for name, text in {"notes.txt": "notes", "own.jsonl": '{"line":1}', "data.parquet/0.parquet": "rows"}.items():
        for data in (text, text + "\n"):
            (tmp_path / name).write_text(data)
            with pytest.raises(LogitdError, match="something other than scores"):
                run(LINES, name.partition("/")[0])
            assert (tmp_path / name).read_text() == data
    with pytest.raises(LogitdError, match="is the input"):
        run(LINES, "in.jsonl")


@both_forms
def test_a_killed_run_resumes(run, tmp_path, name):
    lines = [json.dumps({"context": [i + 5], "continuations": [[6, 7]]}).encode() for i in range(1500)]
    output = tmp_path / name
    command = ["score", "/dev/stdin", "--model", tiny_model(), "--output", output, "--part-seconds", "0.02"]
    # Its input stays open, so the run is sure to be unfinished when it is killed.
    with subprocess.Popen([sys.executable, "-m", "logitd", *command], stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write(b"\n".join(lines[:1400]) + b"\n")
            process.stdin.flush()
            wait_until(lambda: any(output.glob("part-*")) or (output.is_file() and output.stat().st_size), 120)
            with pytest.raises(LogitdError, match="is writing"):
                run(lines, name)
        finally:
            process.kill()
    records = run(lines, name)
    assert [record["line"] for record in records] == list(range(1, 1501))
    sums = [record.get("results", [record])[0]["logprob"] for record in records]
    assert sums[:3] == [tiny_llm().score([i + 5], [[6, 7]]).results[0].logprob for i in range(3)]
    assert all(map(math.isfinite, sums))
