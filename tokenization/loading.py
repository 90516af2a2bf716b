"""Reads a model's tokenizer files.

tokenizer.json holds the steps that the model was trained with. transformers' tokenizer classes swap some of them for
their own, so the file is read through the generic class, which keeps them. The other files are
converted here, since the ids of transformers' own conversions depend on its version.
"""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from logitd.errors import StartupError
from logitd.tokenization.prefix_space import set_prefix_space
from logitd.tokenization.tekken import merges_of, read_tekken

logger = logging.getLogger(__name__)

_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")  # The first that exists decides.
_COMPANIONS = ("chat_template.*", "additional_chat_templates", "special_tokens_map.json", "added_tokens.json")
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
            raise StartupError(f"{folder} has no tokenizer; put the model's tokenizer.json there, or give --tokenizer.")
        return _prepared(_one_id_per_byte(), {})
    try:
        path = folder / "tokenizer_config.json"
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        # Neither file says so, but their models start every text with BOS.
        implied = {"add_bos_token": True} if name in ("tekken.json", "tokenizer.model") else {}
        loaded = _prepared(_read(folder, name, settings), implied | settings)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise StartupError(f"The tokenizer in {folder} cannot be read from {name}: {reason:.300}") from error
    if name == "tokenizer.json":
        _consult_class(folder, loaded)
    return loaded


def _read(folder: Path, name: str, settings: dict[str, Any]) -> Any:
    if name == "vocab.json":  # Only the class knows the steps.
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if name == "tokenizer.json":
        return PreTrainedTokenizerFast.from_pretrained(folder)
    if name == "tekken.json":
        backend, settings = read_tekken(folder / name), settings | {"bos_token": "<s>", "eos_token": "</s>"}
    else:
        backend, settings = _read_sentencepiece(folder / name, settings)
    with tempfile.TemporaryDirectory() as converted:
        backend.save(f"{converted}/tokenizer.json", pretty=False)
        Path(converted, "tokenizer_config.json").write_text(json.dumps(settings))
        for path in (path for pattern in _COMPANIONS for path in folder.glob(pattern)):
            Path(converted, path.name).symlink_to(path.resolve())
        return PreTrainedTokenizerFast.from_pretrained(converted)


def _read_sentencepiece(path: Path, settings: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """A tokenizer with SentencePiece's ids, and the settings completed from the file."""
    file = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    trainer, kinds = file.trainer_spec, file.SentencePiece
    added = settings.get("added_tokens_decoder", {})
    # The config may rename a piece, though not to the name of one that stays.
    kept = {piece.piece for i, piece in enumerate(file.pieces) if str(i) not in added}
    renamed = {int(i): token["content"] for i, token in added.items() if token["content"] not in kept}
    pieces = [(renamed.get(i, piece.piece), piece) for i, piece in enumerate(file.pieces)]
    whole = [name for name, piece in pieces if piece.type == kinds.USER_DEFINED]

    model: models.Model
    if trainer.model_type == trainer.UNIGRAM:
        model = models.Unigram([(name, piece.score) for name, piece in pieces], trainer.unk_id, trainer.byte_fallback)
    elif trainer.model_type == trainer.BPE:
        scores = {name: piece.score for name, piece in pieces if piece.type == kinds.NORMAL}
        model = models.BPE(
            {name: i for i, (name, _) in enumerate(pieces)},
            merges_of(sorted(scores, key=scores.__getitem__, reverse=True)),
            unk_token=pieces[trainer.unk_id][0],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(whole),
        )
    else:
        raise ValueError("only SentencePiece's BPE and unigram models are supported")
    backend = tokenizers.Tokenizer(model)
    _set_sentencepiece_steps(backend, file.normalizer_spec, whole, legacy=settings.get("legacy", True))
    backend.add_special_tokens([name for name, piece in pieces if piece.type == kinds.CONTROL])

    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    settings = {role: pieces[i][0] for role, i in ids.items() if i >= 0} | settings
    if added and file.normalizer_spec.add_dummy_prefix:  # They are found in the raw text, before it gets the prefix.
        settings["added_tokens_decoder"] = {i: token | {"normalized": False} for i, token in added.items()}
    return backend, settings


def _set_sentencepiece_steps(backend: tokenizers.Tokenizer, spec: Any, whole: list[str], *, legacy: bool) -> None:
    """`whole` are pieces that never merge. With `legacy`, the text after a special token gets the prefix too."""
    cleaning: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    splitting: list[Any] = []
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.remove_extra_whitespaces:
        cleaning.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z"), ""))
        cleaning.append(normalizers.Replace(tokenizers.Regex(" {2,}"), " "))
    if spec.escape_whitespaces:
        cleaning.append(normalizers.Replace(" ", "▁"))
    if spec.add_dummy_prefix:
        if legacy:  # Metaspace gives no prefix to a text that starts with a space, and SentencePiece does.
            cleaning.append(normalizers.Replace(tokenizers.Regex(r"\A▁"), "▁▁"))
        splitting.append(pre_tokenizers.Metaspace(prepend_scheme="always" if legacy else "first", split=False))
        decoding.append(decoders.Strip(" ", left=1))
    if whole:
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        splitting.append(pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    backend.normalizer = normalizers.Sequence(cleaning)
    backend.pre_tokenizer = pre_tokenizers.Sequence(splitting) if splitting else None
    backend.decoder = decoders.Sequence(decoding)


def _one_id_per_byte() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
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
            "logitd follows the files, so to compare results, give transformers the ids from /tokenize."
        )
