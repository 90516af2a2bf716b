"""Tokenizer files as they are published."""

import json
from base64 import b64encode

import pytest
import sentencepiece
import tiktoken

from logitd.errors import StartupError
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from tests.support.models import locate_smol
from tests.support.tokenizer_kinds import CORPUS, WORDS, byte_level, file_tokenizer, model_with

TEXTS = ["The sky is blue", "Steps:\n\n1. Boil  water, 12345 times", "café 東京 😀"]


def load(folder):
    return ChatTokenizer(folder, 50304)


def spelt(tokenizer, text):
    return [tokenizer.token_strings[token_id] for token_id in tokenizer.encode(text)]


def test_smollm2_splits_digits_as_in_training_and_says_that_transformers_does_not(caplog):
    assert load(locate_smol()).encode("Steps:\n\n1.")[2:4] == [1116, 33]
    assert caplog.text.count("AutoTokenizer") == 1


def test_nothing_is_logged_where_transformers_agrees(caplog):
    assert load(model_with("pythia")).eos_token == "<|endoftext|>"
    assert "AutoTokenizer" not in caplog.text


def test_a_byte_level_file_that_is_labelled_llama_keeps_its_spaces():
    assert spelt(load(model_with("byte-level-called-llama")), "The sky is blue") == ["The", " sky", " is", " blue"]


@pytest.mark.parametrize(
    ("kind", "switches", "expected"),
    [
        ("byte-level", {"add_bos_token": True}, ["<s>", "the"]),
        ("byte-level", {"add_prefix_space": True}, [" the"]),
        ("byte-level-prefix-space", {"add_prefix_space": False}, ["the"]),
        ("byte-level-bos", {"add_prefix_space": True}, ["<s>", "the"]),
        ("sentencepiece", {"add_bos_token": False, "add_eos_token": True}, [" the", "</s>"]),
        ("sentencepiece", {"add_prefix_space": False}, ["<s>", "the"]),
        ("sentencepiece-legacy", {"add_prefix_space": False}, ["<s>", "the"]),
        ("sentencepiece-legacy", {"add_prefix_space": True}, ["<s>", " the"]),
        ("sentencepiece-eos", {"add_eos_token": False}, ["<s>", " the"]),
    ],
)
def test_switches_in_the_config_apply(kind, switches, expected):
    assert "".join(spelt(load(model_with(kind, **switches)), "the")) == "".join(expected)


def train_sentencepiece(folder, **options):
    as_llama = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            vocab_size=700,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
            **as_llama | options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_type": "unigram"},
        {"add_dummy_prefix": False},
        {"user_defined_symbols": ["\n\n", "oil"]},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
    ids=str,
)
def test_a_sentencepiece_model_alone(tmp_path, options):
    reference, tokenizer = train_sentencepiece(tmp_path, **options), load(tmp_path)
    for text in [*TEXTS, " one", "  two "]:
        ids = reference.encode(text)
        assert tokenizer.encode(text) == [reference.bos_id(), *ids]
        assert tokenizer.decode(ids) == (reference.decode(ids) if "normalization_rule_name" in options else text)
    assert tokenizer.eos_token_id == reference.eos_id()


def test_the_config_renames_and_adds_to_a_sentencepiece_model(tmp_path):
    reference = train_sentencepiece(tmp_path, control_symbols=["<unused>", "[INST]"])
    names = {3: "<start>", len(reference): "<end>"}
    added = {i: {"content": name, "special": True, "normalized": True} for i, name in names.items()}
    config = {"added_tokens_decoder": added, "eos_token": "<end>", "tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load(tmp_path)
    assert tokenizer.encode("<start>[INST]the<end>") == [1, 3, 4, *reference.encode("the"), len(reference)]
    assert tokenizer.eos_token_id == len(reference)


@pytest.mark.parametrize("named", [False, True])
def test_a_tekken_file_alone(tmp_path, named):
    learnt = load(model_with("byte-level-bos")).token_bytes[4:900]
    ranks = {piece: rank for rank, piece in enumerate(filter(None, learnt))}
    vocab = [{"rank": rank, "token_bytes": b64encode(piece).decode()} for piece, rank in ranks.items()]
    config = {"pattern": WORDS, "default_vocab_size": 30 + len(ranks), "default_num_special_tokens": 30}
    specials = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    file = {"config": config, "vocab": vocab, **({"special_tokens": specials} if named else {})}
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")

    reference = tiktoken.Encoding("test", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})
    tokenizer = load(tmp_path)
    for text in [*TEXTS, *CORPUS[:20]]:
        assert tokenizer.encode(text) == [1, *(30 + rank for rank in reference.encode(text))]
    assert tokenizer.token_strings[3] == ("[THINK]" if named else "[INST]")
    assert tokenizer.chat.render([{"role": "user", "content": "Hi"}]).text == "<s>Hi"


def test_tokenizer_json_wins_over_the_files_beside_it(tmp_path):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    for name in ("tekken.json", "tokenizer.model"):
        (tmp_path / name).write_text("{}")
    assert load(tmp_path).encode(TEXTS[1]) == file_tokenizer(tmp_path).encode(TEXTS[1]).ids


@pytest.mark.parametrize("name", ["tokenizer.json", "tekken.json", "tokenizer.model"])
def test_a_broken_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(StartupError, match=f"cannot be read from {name}"):
        load(tmp_path)


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(StartupError, match="no tokenizer"):
        ChatTokenizer(tmp_path, 1000)
    tokenizer = ChatTokenizer(tmp_path, 1000, allow_missing=True)
    assert tokenizer.decode(tokenizer.encode("東 a")) == "東 a"
