"""Published chat templates, read from the TRL package, on a made tokenizer that has their tokens."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from logitd.tokenization.chat.tokenizer import ChatTokenizer
from tests.support.models import scratch_folder
from tests.support.tokenizer_kinds import byte_level

VOCAB_SIZE = 1088
_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜\w+▁of▁sentence｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
# As in the published tokenizers, these are single tokens, but not special ones.
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|<｜[\w▁]+｜>|｜DSML｜")


def template_names():
    return sorted(path.stem for path in _FOLDER.glob("*.jinja"))


def template_text(name):
    return (_FOLDER / f"{name}.jinja").read_text()


@cache
def _base():
    backend = byte_level()
    backend.post_processor = None  # With trimmed offsets, older transformers loses a turn that starts with a space.
    return backend.to_str()


@cache
def folder_for(template, all_special=False):
    """A tokenizer's files. With `all_special`, tags such as `<think>` are special tokens too."""
    backend = Tokenizer.from_str(_base())
    special = {*_SPECIAL.findall(template), *(["<|constrain|>"] if "<|channel|>" in template else [])}
    added = sorted(set(_ADDED.findall(template)) - special)
    backend.add_special_tokens(sorted(special) + (added if all_special else []))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in added if not all_special])
    backend.save(str((folder := scratch_folder("real-template")) / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": template}))
    return folder


@cache
def tokenizer_for(template, all_special=False):
    return ChatTokenizer(folder_for(template, all_special), VOCAB_SIZE)


@cache
def reference_for(template):
    return PreTrainedTokenizerFast.from_pretrained(folder_for(template, False))
