"""A small tokenizer of each kind that models ship, and the real ones that can be downloaded."""

import json
import shutil
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from logitd.engine.models.checkpoint import locate
from tests.support.models import SMOL, scratch_folder, tiny_model

SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<|turn|>"
CORPUS = [
    *topics["execmodel"].split("\n\n"),
    *["The sky is blue. Answer:\nYes\n\n1. 2024 12345 café 東京 Привет -------- \n\n\n    the sky is blue"] * 30,
]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _adding(backend, template):
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return backend


def byte_level(*splits, normalizer=None, prefix_space=False):
    backend = Tokenizer(models.BPE())
    own_split = not any(isinstance(split, pre_tokenizers.Split) for split in splits)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=own_split)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes]) if splits else as_bytes
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def sentencepiece(*, legacy=False, adds="<s> $A"):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")]
    )
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=640, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = {piece: i for i, piece in enumerate(pieces)}, [tuple(pair) for pair in learnt["merges"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(SPECIALS)
    return _adding(backend, adds)


def _with_added_tokens():
    backend = byte_level()
    backend.add_tokens([AddedToken(text, normalized=False) for text in ("Malmö", "<think>", "   ", "東京都")])
    return backend


# The class names are those that such files are published under. Several of those classes would replace some steps.
MADE = {
    "byte-level": (byte_level, "GPT2Tokenizer"),
    "byte-level-bos": (
        lambda: _adding(byte_level(pre_tokenizers.Split(Regex(WORDS), "isolated")), "<s> $A"),
        "PreTrainedTokenizerFast",
    ),
    "byte-level-called-llama": (byte_level, "LlamaTokenizerFast"),
    "byte-level-prefix-space": (lambda: byte_level(prefix_space=True), "PreTrainedTokenizerFast"),
    "digits": (lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)), "GPT2Tokenizer"),
    "nfc": (lambda: byte_level(normalizer=normalizers.NFC()), "Qwen2Tokenizer"),
    "added-tokens": (_with_added_tokens, "PreTrainedTokenizerFast"),
    "sentencepiece": (sentencepiece, "LlamaTokenizer"),
    "sentencepiece-legacy": (lambda: sentencepiece(legacy=True), "LlamaTokenizer"),
    "sentencepiece-eos": (lambda: sentencepiece(adds="<s> $A </s>"), "LlamaTokenizer"),
}
REAL = {
    "smollm2": SMOL,
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
KINDS = [*MADE, *REAL]


@cache
def model_with(kind, **switches) -> Path:
    """A tiny Llama with this kind of tokenizer. `switches` go into tokenizer_config.json."""
    folder = scratch_folder(kind)
    if kind in REAL:
        for path in locate(REAL[kind], None, weights=False).glob("*token*.json"):
            shutil.copyfile(path, folder / path.name)
    else:
        make, class_name = MADE[kind]
        make().save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": class_name, "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": TEMPLATE, **switches}))
    weights = tiny_model(vocab_size=50304 if kind in REAL else 1024, max_position_embeddings=2048)
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(weights / name)
    return folder


def file_tokenizer(folder):
    """The reference: the `tokenizers` library on the file, with nothing between."""
    return Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
