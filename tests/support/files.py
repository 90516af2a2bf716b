"""Writing the inputs of the file commands and reading their outputs, with none of logitd's own code."""

import csv
import json
import shutil
from functools import cache

import pyarrow.parquet as pq
import tokenizers

from tests.support.models import scratch_folder, tiny_model
from tests.support.tokenizers import PIECES_VOCAB_SIZE, TEMPLATES, pieces_folder

CONTEXT = 48
LONG = " ".join(f"a cat and {count} dogs sat in the city." for count in range(12))


@cache
def model_with_bos(seed=0):
    """Like Llama: a SentencePiece-style tokenizer that adds BOS."""
    folder = scratch_folder("with-bos")
    for source in (
        tiny_model(vocab_size=PIECES_VOCAB_SIZE, max_position_embeddings=CONTEXT, seed=seed),
        pieces_folder(),
    ):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATES["plain"])
    return folder


def model_without_bos():
    """gpt2's layers, which have no position past the context, with SmolLM2's tokenizer."""
    return tiny_model("gpt2", max_position_embeddings=CONTEXT)


@cache
def file_tokenizer(model):
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    if path.is_dir():
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def totals(printed):
    return {name: float(value) for name, value in map(str.split, printed.splitlines())}
