"""The three forms of output, and resuming each."""

import json
import shutil
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.files import LONG, model_with_bos, read_rows, totals, write_rows
from tests.support.server import ROOT, wait_until

FLAGS = ("--template", "{text} in the", "--labels", " city", " mat")
ROWS = [{"text": 'a "cat"\nsat', "note": {"row": 1, "digest": "x"}}, {"text": None}, {"text": LONG}, {"text": ""}]
each_form = pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])


@each_form
def test_no_column_is_overwritten(run, name):
    own = {"text": "a cat", "Prediction": "a", "logitd_prediction": "b", "error": "c", "row": "d", "digest": "e"}
    [plain] = run("classify", [{"text": "a cat"}], *FLAGS)
    for count in (1, 2):
        row = run("classify", [own] * count, *FLAGS, output=name)[-1]
        assert own.items() <= row.items()
        assert (row["logitd_logitd_prediction"], int(row["logitd_row"])) == (plain["prediction"], count)
        assert float(row["p_city"]) == plain["p_city"]


def test_json_values_come_along_unchanged(run):
    first = {
        "text": "a cat",
        "id": 2**80,
        "n": 1,
        "date": "2024-01-02",
        "tags": [{"a": "007"}],
        "mixed": "007",
        "e": {},
    }
    rows = [first | {"flag": True}] * 300 + [{"text": "a dog", "n": 2**62, "mixed": 7, "late": 0.1, "flag": 0.5}]
    for given, written in zip(rows, run("classify", rows, *FLAGS), strict=True):
        assert json.dumps({name: written[name] for name in given}) == json.dumps(given)
    stored = run("classify", rows, *FLAGS, "--part-seconds", "0.01", output="out.parquet")
    assert (first | {"flag": "true", "e": "{}", "late": None}).items() <= stored[0].items()
    assert (rows[-1] | {"mixed": "7", "flag": "0.5"}).items() <= stored[-1].items()


def test_parquet_columns_keep_their_types(run, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a cat", "a dog"], pa.large_string()),
            "at": pa.array([1_000_000_001, None], pa.timestamp("ns")),
            "days": pa.array([[1], []], pa.list_(pa.date32())),
            "price": [Decimal("1.50"), None],
            "raw": [b"\xff", b""],
            "small": pa.array([1, None], pa.int8()),
            "kind": pa.array(["x", "y"]).dictionary_encode(),
            "pairs": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int32())),
        }
    )
    pq.write_table(table, file := tmp_path / "in.parquet")
    run("classify", file, *FLAGS, output="out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").select(table.column_names).equals(pq.read_table(file))
    row, _ = run("perplexity", tmp_path / "out.parquet", output="out.csv")
    assert [row[name] for name in ("at", "days", "price", "raw")] == [
        *("1970-01-01 00:00:01.000000001", '["1970-01-02"]', "1.50", "/w==")
    ]


def test_only_csv_guards_formulas(run, tmp_path):
    risky, safe = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["-5", "+1.5e3", "007", "a=b", "'x"]
    risky += ["'@you' is a tag", "''=1"]  # Read back, these must not pass for texts that were guarded.
    rows = [{"text": "a cat", "=note": note} for note in risky + safe]
    for name in ("out.csv", "out.tsv"):
        written = run("perplexity", rows, output=name)
        assert [row["'=note"] for row in written] == [f"'{note}" for note in risky] + safe
        assert float(written[0]["logprob"]) < 0
        assert [row["=note"] for row in run("perplexity", tmp_path / name)] == risky + safe
    for name in ("out.jsonl", "out.parquet"):
        assert [row["=note"] for row in run("perplexity", rows, output=name)] == risky + safe


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("requests", [False, True])
def test_an_output_cut_anywhere_is_completed(run, tmp_path, capsys, name, requests):
    lines = [{"id": "a\nb", "context": "a", "continuations": [" cat", " dog"]}, {"continuations": []}] * 2
    job = ("score", lines) if requests else ("perplexity", ROWS)
    run(*job, output=name)
    whole, printed = (output := tmp_path / name).read_bytes(), capsys.readouterr().out
    breaks = [place + step for place, byte in enumerate(whole) if byte == ord("\n") for step in (0, 1)]
    for size in (0, 3, 40, len(whole) // 2, *breaks):
        output.write_bytes(whole[:size])
        run(*job, output=name)
        assert (output.read_bytes(), capsys.readouterr().out) == (whole, printed)


@each_form
def test_totals_cover_earlier_runs(run, tmp_path, capsys, name):
    for command in ("perplexity", ["compare", model_with_bos(), model_with_bos(seed=1)]):
        run(command, ROWS)
        expected = totals(capsys.readouterr().out)
        for rows in (ROWS[:1], ROWS, ROWS):
            run(command, rows, output=f"{command[0]}-{name}")
            printed = capsys.readouterr()
            assert (totals(printed.out) == expected) == (rows is ROWS)
        assert "already complete" in printed.err and "1 failed" in printed.err


@each_form
def test_only_the_same_job_continues_an_output(run, tmp_path, capsys, name):
    before = run("perplexity", ROWS, output=name)
    for words, options in (
        (("perplexity", [ROWS[0], {"text": "a"}]), {}),
        (("perplexity", ROWS, "--stride", 8), {}),
        (("perplexity", ROWS, "--max-model-len", 16), {}),
        (("perplexity", ROWS), {"model": model_with_bos(seed=1)}),
        (("classify", ROWS, *FLAGS), {}),
    ):
        assert run(*words, **options, output=name, status=1) == before
        assert "--output" in capsys.readouterr().err.splitlines()[-1]


def test_new_weights_under_the_old_name_do_not_get_the_old_totals(run, tmp_path, capsys):
    folder = shutil.copytree(model_with_bos(), tmp_path / "checkpoint")
    run("perplexity", ROWS, model=folder, output="out.jsonl")
    shutil.copytree(model_with_bos(seed=1), folder, dirs_exist_ok=True)
    run("perplexity", ROWS, "--max-num-seqs", 7, model=folder, output="out.jsonl", status=1)  # The flag has it reload.
    assert "other weights" in capsys.readouterr().err


def test_damaged_and_foreign_files_are_left_alone(logitd, run, tmp_path, capsys):
    run("perplexity", [{"text": "a cat"}] * 3, output="out.csv")
    header, first, second, third = (output := tmp_path / "out.csv").read_bytes().splitlines(keepends=True)
    for data, cause in (
        (header + first + third, "row 2 is missing"),
        (header + first + first, "doubled"),
        (header + first[:9] + b"\r\n" + second, "record 2: it is not a whole record"),
        (header + b'"a"b' + first + second, "record 2: it is not a whole record"),
        (b"text,mine\n", "something other than scores"),
    ):
        output.write_bytes(data)
        assert logitd("perplexity", "in.jsonl", "--model", model_with_bos(), "--output", output) == 1
        assert cause in capsys.readouterr().err
        assert output.read_bytes() == data


def test_a_model_that_does_not_load_leaves_no_output(refusal, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("out.csv", "out.parquet"):
        assert "config.json" in refusal("perplexity", ROWS, model=tmp_path / "empty", output=name)
    assert "cannot be .xlsx" in refusal("perplexity", ROWS, output="out.xlsx")


def test_a_killed_run_resumes(run, tmp_path):
    rows = [{"id": f"{number:04d}", "text": f"a cat\n{number}"} for number in range(5000)]
    file, output = write_rows(tmp_path / "many.jsonl", rows), tmp_path / "out.csv"
    command = [sys.executable, "-m", "logitd", "classify", file, "--model", model_with_bos(), "--output", output]
    with subprocess.Popen([*command, *FLAGS], cwd=ROOT) as process:
        try:
            wait_until(lambda: output.exists() and output.stat().st_size, 120)
        finally:
            process.kill()
    assert 0 < len(read_rows(output)) < len(rows)
    written = run("classify", file, *FLAGS, output=output)
    assert [{"id": row["id"], "text": row["text"]} for row in written] == rows
    fresh = run("classify", rows[::50], *FLAGS)
    assert [float(row["p_city"]) for row in written[::50]] == [row["p_city"] for row in fresh]
