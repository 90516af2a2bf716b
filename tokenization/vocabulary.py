"""What each id stands for: its true bytes, and the one string that replies show for it."""

import re

import tokenizers

from logitd.errors import StartupError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE_MARK = "\u2581"

# Byte-level BPE writes each byte as a letter. Visible bytes stand for themselves, and the rest start at U+0100.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_OF_LETTER = dict(enumerate(_HIDDEN_BYTES, start=0x100))


def read_token_bytes(backend: tokenizers.Tokenizer, vocab_size: int) -> list[bytes]:
    """Return the bytes of every id below `vocab_size`; empty for an id that the tokenizer lacks."""
    pieces = [backend.id_to_token(token_id) or "" for token_id in range(vocab_size)]
    decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
    if '"ByteLevel"' in decoder:
        # Added tokens are written as plain text, and all others in the byte alphabet.
        added = backend.get_added_tokens_decoder()
        return [
            piece.encode() if token_id in added else piece.translate(BYTE_OF_LETTER).encode("latin-1", "replace")
            for token_id, piece in enumerate(pieces)
        ]
    if _SPACE_MARK in decoder:
        has_fallback = '"ByteFallback"' in decoder
        return [
            bytes.fromhex(match[1])
            if has_fallback and (match := _FALLBACK_BYTE.fullmatch(piece))
            else piece.replace(_SPACE_MARK, " ").encode()
            for piece in pieces
        ]
    raise StartupError(
        "This model's tokenizer is neither byte-level nor SentencePiece; choose a model with one of them."
    )


def drops_first_space(backend: tokenizers.Tokenizer, token_bytes: list[bytes]) -> bool:
    """Whether decoding takes off the space that encoding put before the text, as SentencePiece does."""
    spaced = next((token_id for token_id, data in enumerate(token_bytes) if re.fullmatch(rb" \w+", data)), None)
    return spaced is not None and not backend.decode([spaced]).startswith(" ")


def token_string(token_id: int, data: bytes) -> str:
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
