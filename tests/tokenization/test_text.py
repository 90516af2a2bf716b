from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from logitd.tokenization.text import StopMatcher, TextStream
from tests.support.tokenizers import smol_tokenizer

# Whole letters, a skipped token, parts of "é" and "東", and a byte that is never valid.
TABLE = [b"a", b"b", b"ab", b"ba", b"abab", b"", b"\xc3", b"\xa9", b"\xa9a", b"b\xe6", b"\x9d", b"\xb1", b"\xff"]


def whole_text(ids):
    return b"".join(TABLE[i] for i in ids).decode(errors="replace")


def settled_text(ids):
    """The text without a last character that more bytes could complete."""
    unfinished = b"".join(TABLE[i] for i in ids).endswith((b"\xc3", b"\xe6", b"\xe6\x9d", b"\xe6\xa9", b"\xe6\xb1"))
    return whole_text(ids)[:-1] if unfinished else whole_text(ids)


def expected_reply(ids, stops, include_stop, min_tokens):
    """Search the whole text after every token. Returns the ids, the stop string and the text."""
    for count in range(min_tokens + 1, len(ids) + 1):
        text = settled_text(ids[:count])
        for end in range(len(settled_text(ids[: count - 1])) + 1, len(text) + 1):
            if stop := max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None):
                return ids[:count], stop, text[: end if include_stop else end - len(stop)]
    return ids, None, whole_text(ids)


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(
    ids=st.lists(st.integers(0, len(TABLE) - 1), min_size=1, max_size=16),
    stops=st.lists(st.text("abé東", min_size=1, max_size=5), max_size=3),
    include_stop=st.booleans(),
    min_tokens=st.sampled_from([0, 0, 3]),
    cuts=st.sets(st.integers(0, 16)),
)
def test_incremental_text_equals_whole_text_decoding(ids, stops, include_stop, min_tokens, cuts):
    kept, stop, text = expected_reply(ids, stops, include_stop, min_tokens)
    if stops:
        found = list(map(StopMatcher(TABLE, stops), kept))
        assert found[min_tokens:] == ([None] * (len(kept) - 1) + [stop])[min_tokens:]

    stream = TextStream(TABLE, stops, include_stop=include_stop)
    bounds = [0, *sorted(cut for cut in cuts if cut < len(kept))]
    pieces = [stream.push(kept[start:end]) for start, end in pairwise(bounds)]
    pieces.append(stream.finish(kept[bounds[-1] :], stop))
    assert "".join(piece.text for piece in pieces) == text
    offsets = [min(len(settled_text(kept[:i])), len(text)) for i in range(len(kept))]
    assert [offset for piece in pieces for offset in piece.offsets] == offsets


def test_only_a_possible_stop_is_held_back_and_a_near_miss_is_flushed():
    stream = TextStream([b"one t", b"w", b"in"], ["two"])
    assert [stream.push([i]) for i in range(3)] == [("one ", [0]), ("", []), ("twin", [5, 6])]


def test_a_stop_id_has_an_offset_and_no_text():
    assert TextStream(TABLE).finish([2, 1], 1) == ("ab", [0, 2])
    assert TextStream(TABLE, include_stop=True).finish([2, 1], 1) == ("abb", [0, 2])
    assert TextStream(TABLE).finish() == ("", [])


def test_special_tokens_are_skipped_unless_kept():
    tokenizer = smol_tokenizer()
    ids = tokenizer.encode("<|im_start|>今日<|im_end|>")

    def text(*options):
        return TextStream(tokenizer.text_table(*options)).finish(ids).text

    assert [text(True), text(True, {2}), text(False)] == ["今日", "今日<|im_end|>", "<|im_start|>今日<|im_end|>"]
