"""A file as people save it gives what a clean one gives, or a message that names the cause."""

import csv
import gzip
import io
import json
import os
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logitd.batch.reading import json_rows
from tests.support.files import model_with_bos, read_rows

FLAGS = ("--template", "{text} in the", "--labels", " city", " mat")
ROWS = [
    {"id": "007", "text": 'a cat, a "dog"; a | b'},
    {"id": "1.50", "text": "café\t東京\na mat"},
    {"id": "NA", "text": "null"},
]


def table(separator=",", names=("id", "text"), **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows([names, *(r.values() for r in ROWS)])
    return text.getvalue()


def parquet(columns=None):
    pq.write_table(pa.table(columns) if columns else pa.Table.from_pylist(ROWS), data := io.BytesIO())
    return data.getvalue()


def workbook():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return data.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "clean.csv": table(),
    "unix.csv": table(lineterminator="\n"),
    "semicolons.csv": table(";"),
    "pipes.csv": table("|"),
    "tabs.tsv": table("\t"),
    "bom.CSV": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "hint.csv": "sep=;\r\n" + table(";"),
    "title.csv": 'Reviews, "all of them\n\nExported,today\n' + table(),
    "named like a column.csv": "Text\n" + table(),
    "empty rows.csv": table().replace("\r\n", "\r\n,\r\n\r\n  \r\n"),
    "trailing.csv": table().replace("\r\n", ",\r\n"),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header again.csv": table().replace("NA", "id,text\r\nNA"),
    "no suffix": table(),
    "table.csv.gz": gzip.compress(table().encode()),
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "from jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "table.parquet": parquet(),
    "table.parquet.gz": gzip.compress(parquet()),
}


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.mark.parametrize("name", SAVED)
def test_the_output_is_the_same_however_the_input_was_saved(run, saved, name):
    output = run("classify", saved(name, SAVED[name]), *FLAGS)
    assert [{"id": row["id"], "text": row["text"]} for row in output] == ROWS
    assert output == run("classify", ROWS, *FLAGS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("case.csv", table(names=("ID", " Text "))),
        ("case.jsonl", LINES.replace('"text"', '"TEXT"', 1)),
        ("nan.jsonl", LINES.replace("}", ', "stars": NaN}')),
        ("nan.parquet", parquet({"text": [row["text"] for row in ROWS], "stars": [float("nan")] * 3})),
        ("twice.csv", table().replace("id,", "id,id,").replace("\r\n", "\r\n9,", 3)),
    ],
)
def test_other_columns_and_letter_case_change_no_result(run, saved, name, content):
    clean = [row["p_city"] for row in run("classify", ROWS, *FLAGS)]
    assert [row["p_city"] for row in run("classify", saved(name, content), *FLAGS)] == clean


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", table().encode("utf-16"), "UTF-16"),
        ("a.jsonl", LINES.encode("utf-16-be"), "UTF-16"),
        ("a.csv", b"text\n" + b"a cat\n" * 5000 + "café\n".encode("cp1252"), "line 5002 is not UTF-8"),
        ("a.csv", workbook(), "workbook"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "not with gzip"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "ended before"),
        ("a.parquet", parquet()[:-20], "Parquet"),
        ("a.parquet", table(), "not Parquet"),
        ("a.csv", table(names=("id", "review")), "column named 'text', but its columns are 'id', 'review'"),
        ("a.jsonl", LINES.replace('"text"', '"review"'), "its columns are 'id', 'review'"),
        ("a.parquet", parquet({"review": ["a"]}), "its columns are 'review'"),
        ("a.csv", table(names=("Text", "TEXT")), "more than one"),
        ("a.json", json.dumps(ROWS, indent=1).replace('"NA"', "NA"), "not valid JSON at line 11"),
        ("a.json", json.dumps(ROWS)[:-1], "ends too soon"),
        ("a.jsonl", table(), "line 1 is not JSON"),
    ],
)
@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_file_that_cannot_work_is_refused_at_once(refusal, saved, no_model, name, content, cause, output):
    assert cause in refusal("classify", saved(name, content), *FLAGS, output=output)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "context,continuations\na,b\n"),
        ("a.jsonl", '{"Continuations": [" cat"]}'),
        ("a.parquet", parquet({"Continuations": [[" cat"]]})),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_a_column_of_continuations_that_holds_no_requests_is_refused(refusal, saved, no_model, name, content):
    assert "needs a column named 'messages', or" in refusal("score", saved(name, content))


@pytest.mark.parametrize("content", ["", "id,text\n"])
def test_a_file_without_rows_needs_no_model(run, saved, no_model, content):
    assert run("classify", saved("a.csv", content), *FLAGS) is None


def test_a_bad_row_fails_alone(run, saved):
    content = 'id,text\n1,a cat\n2,"a dog\n3,a mat\n4,a, b\n5\n6,\n7,"a, b"\n8,' + "cat " * 99
    rows = run("classify", saved("a.csv", content), *FLAGS)
    causes = [None, "line 3 has a quote", None, "line 5 has 3 cells", "no text", "no text", None, "context length"]
    assert [row["id"] for row in rows] == list("12345678")
    for row, cause in zip(rows, causes, strict=True):
        assert cause in row["error"] and row["prediction"] is None if cause else row["error"] is None
    lines = ["{oops", "[1]", '{"text": "\\ud83d"}', '{"text": NaN}', "[" * 9999, '{"text": 12}']
    rows = run("classify", saved("a.jsonl", "\n".join(lines)), *FLAGS)
    assert [row["error"] is None for row in rows] == [False] * 5 + [True]


@pytest.mark.parametrize(("name", "header", "rest"), [("a.tsv", "text\tid", "\t1"), ("a.csv", "text", "")])
def test_quotes_and_commas_that_nothing_escapes_stay_text(run, saved, name, header, rest):
    texts = ['"Good" cat, bad dog', "a cat, a dog", '"a mat', "a dog"]
    content = header + "".join(f"\n{text}{rest}" for text in texts)
    assert [(row["text"], row["error"]) for row in run("classify", saved(name, content), *FLAGS)] == [
        (text, None) for text in texts
    ]


def test_two_stray_quotes_in_tsv_do_not_join_rows_in_silence(run, saved):
    rows = run("classify", saved("a.tsv", 'id\ttext\n1\t"a cat\n2\ta dog\n3\ta mat 12"\n4\ta'), *FLAGS)
    assert ["line 2 has a quote that joins it to line 4" in str(row["error"]) for row in rows] == [True, False]


def test_an_array_is_read_in_pieces_that_end_anywhere(monkeypatch):
    rng = random.Random(0)
    rows = [{"text": "".join(rng.choices('a"\\]}{,é\n', k=rng.randrange(30))), "n": [n, 1.5]} for n in range(60)]
    for size in (1, 2, 7, 64):
        monkeypatch.setattr(json_rows, "_PIECE", size)
        for text in (json.dumps(rows), json.dumps(rows, indent=2) + "\n"):
            assert [row.values for row in json_rows.spread_rows(io.StringIO(text))] == rows


@pytest.mark.parametrize("name", ["table.csv.gz", "table.parquet", "lines.json"])
def test_a_pipe_in_and_out(logitd, run, saved, monkeypatch, capsys, name):
    reading, writing = os.pipe()
    os.write(writing, saved(name, SAVED[name]).read_bytes())
    os.close(writing)
    with open(reading) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert logitd("classify", "-", "--model", model_with_bos(), *FLAGS) == 0
    printed = capsys.readouterr()
    assert list(map(json.loads, printed.out.splitlines())) == run("classify", ROWS, *FLAGS)
    assert "3/3" in printed.err


def test_text_files_are_one_document_each(logitd, run, saved, tmp_path, capsys):
    texts = {"a.txt": "text\na cat", "b.md.gz": "{a dog}\n"}
    saved("a.txt", "\ufefftext\r\na cat")
    saved("b.md.gz", gzip.compress(texts["b.md.gz"].encode()))
    assert logitd("perplexity", *texts, "--model", model_with_bos()) == 0
    rows, expected = (
        read_rows(tmp_path / "a.perplexity.jsonl"),
        run("perplexity", [{"text": t} for t in texts.values()]),
    )
    assert [(row["file"], row["logprob"]) for row in rows] == [
        (name, row["logprob"]) for name, row in zip(texts, expected, strict=True)
    ]
    assert "text" not in rows[0]
    assert run("perplexity", saved("README", "{a dog}\n"), "--text")[0]["logprob"] == expected[1]["logprob"]
    assert logitd("perplexity", "a.txt", saved("c.csv", table())) == 1
    assert "only text files" in capsys.readouterr().err


def test_a_pipe_among_text_files_is_read_whole(logitd, saved, tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"a dog sat")
    os.close(writing)
    with open(reading):
        files = saved("a.txt", "a dog sat"), f"/dev/fd/{reading}"
        assert logitd("perplexity", *files, "--text", "--model", model_with_bos()) == 0
    on_disk, piped = read_rows(tmp_path / "a.perplexity.jsonl")
    assert (piped["byte_count"], piped["logprob"]) == (9, on_disk["logprob"])
