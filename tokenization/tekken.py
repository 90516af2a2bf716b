"""Reads Mistral's tekken.json: byte strings ranked as in tiktoken, after a block of special tokens."""

import json
from base64 import b64decode
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from logitd.tokenization.vocabulary import BYTE_OF_LETTER

# Files before version 7 leave their special tokens unnamed, and all have these.
_EARLY_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(path: Path) -> tokenizers.Tokenizer:
    file = json.loads(path.read_bytes())
    config = file["config"]
    names = {token["rank"]: token["token_str"] for token in file.get("special_tokens") or ()}
    names = names or dict(enumerate(_EARLY_SPECIALS))
    specials = [names.get(rank, f"<SPECIAL_{rank}>") for rank in range(config["default_num_special_tokens"])]

    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    entries = file["vocab"][: config["default_vocab_size"] - len(specials)]
    pieces = [b64decode(entry["token_bytes"]).decode("latin-1").translate(letters) for entry in entries]
    vocabulary = {piece: token_id for token_id, piece in enumerate(specials + pieces)}

    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges_of(pieces), ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex(config["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return backend


def merges_of(pieces: list[str]) -> list[tuple[str, str]]:
    """Two neighbours merge whenever they spell a piece, and the piece's place in the list says how soon."""
    known = set(pieces)
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]
