"""Reads a model's tokenizer files.

tokenizer.json holds the steps that the model was trained with. transformers' tokenizer classes swap some of them for
their own, so the file is read through the generic class, which keeps them.
"""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from logitd.errors import StartupError
from logitd.tokenization.prefix_space import set_prefix_space
from logitd.tokenization.tekken import read_tekken

logger = logging.getLogger(__name__)

_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")  # The first that exists decides.
_SAMPLE = " Steps:\n\n1. It's 12345  cafés, CAFE\u0301S\t東京\n"


class LoadedTokenizer(NamedTuple):
    source: Any  # transformers' wrapper, which knows the special tokens' names and the chat templates.
    backend: tokenizers.Tokenizer  # It adds no tokens, and neither truncates nor pads.
    start_ids: list[int]  # What the model's tokenizer puts before a text.
    end_ids: list[int]  # And after it.


def load_tokenizer(folder: Path, *, allow_missing: bool) -> LoadedTokenizer:
    name = next((name for name in _FILES if (folder / name).exists()), None)
    if name is None:
        if not allow_missing:
            raise StartupError(f"{folder} has no tokenizer; put the model's tokenizer.json there.")
        return _prepared(_one_id_per_byte(), {})
    try:
        settings = folder / "tokenizer_config.json"
        switches = json.loads(settings.read_bytes()) if settings.exists() else {}
        if name in ("tekken.json", "tokenizer.model"):  # Neither says so, but their models start every text with BOS.
            switches.setdefault("add_bos_token", True)
        loaded = _prepared(_read(folder, name), switches)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise StartupError(f"The tokenizer in {folder} cannot be read from {name}: {reason:.300}") from error
    if name == "tokenizer.json":
        _consult_class(folder, loaded)
    return loaded


def _read(folder: Path, name: str) -> Any:
    if name == "vocab.json":  # Only the class knows the steps.
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if name != "tekken.json":
        return PreTrainedTokenizerFast.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as converted:
        read_tekken(folder / name).save(f"{converted}/tokenizer.json", pretty=False)
        for path in (*folder.glob("tokenizer_config.json"), *folder.glob("chat_template.*")):
            Path(converted, path.name).symlink_to(path.resolve())
        return PreTrainedTokenizerFast.from_pretrained(converted, bos_token="<s>", eos_token="</s>")


def _one_id_per_byte() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def _prepared(source: Any, switches: dict[str, Any]) -> LoadedTokenizer:
    backend = source.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if isinstance(wanted := switches.get("add_prefix_space"), bool):
        set_prefix_space(backend, wanted)
    probe = backend.encode("a")
    own = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    start_ids = _switched(probe.ids[: own[0]], switches.get("add_bos_token"), source.bos_token_id)
    end_ids = _switched(probe.ids[own[-1] + 1 :], switches.get("add_eos_token"), source.eos_token_id)
    backend.post_processor = None  # It would also move offsets past a token's leading space.
    return LoadedTokenizer(source, backend, start_ids, end_ids)


def _switched(added: list[int], switch: bool | None, token_id: int | None) -> list[int]:
    if switch is False:
        return []
    return [token_id] if switch and not added and token_id is not None else added


def _consult_class(folder: Path, loaded: LoadedTokenizer) -> None:
    """Take the token names that only the tokenizer's class knows, as with GPT-2, and say if its ids would differ."""
    try:
        usual = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        usual_ids = usual.encode(_SAMPLE)
    except Exception:  # The file is all that is needed.
        return
    for name, token in usual.special_tokens_map.items():
        if isinstance(token, str) and loaded.backend.token_to_id(token) is not None:
            setattr(loaded.source, name, loaded.source.special_tokens_map.get(name, token))
    if usual_ids != [*loaded.start_ids, *loaded.backend.encode(_SAMPLE).ids, *loaded.end_ids]:
        logger.warning(
            "transformers' AutoTokenizer gives some texts other ids than this model's tokenizer files do. "
            "logitd follows the files, so compare by ids."
        )
