"""Every kind of tokenizer, through the HTTP routes, on seeded texts in many scripts."""

import random
import unicodedata
from itertools import pairwise

import pytest

from tests.support.models import reference_logprobs
from tests.support.server import InProcessServer, joined
from tests.support.tokenizer_kinds import KINDS, file_tokenizer, model_with

PIECES = [
    *("The sky", " is", " blue", "Answer:", "Yes", "it's", "I'LL", ".", ", ", "?!", "--------", "a" * 40),
    *(" ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000"),
    *("1", "1.", "12", "2024", "3.14159", "1" * 31, "٣٤", "½"),
    *("café", "cafe\u0301", "Malmö", "Å", "ﬁ", "Привет", "مرحبا", "नमस्ते", "東京都", "天気", "한국어", "ไทย"),
    *("😀", "👨‍👩‍👧‍👦", "🇯🇵", "<think>", "def f(x):\n    return x"),
]


def texts(seed, count, longest=12):
    draw = random.Random(seed)
    return ["".join(draw.choices(PIECES, k=draw.randint(1, longest))) for _ in range(count)]


@pytest.fixture(scope="module", params=KINDS)
def server(request):
    with InProcessServer(model_with(request.param)) as server:
        server.folder = model_with(request.param)
        server.file = file_tokenizer(server.folder)
        yield server


def prompt_ids(server, text):
    """The file's ids, without an end token that it appends."""
    encoding = server.file.encode(text)
    return encoding.ids[:-1] if encoding.sequence_ids[-1:] == [None] and text else encoding.ids


def spelling(server, ids):
    """The ids' text, as the library decodes it in the middle of a text."""
    lead = server.file.encode("x", add_special_tokens=False).ids
    return server.file.decode(lead + ids, skip_special_tokens=False).partition("x")[2]


def normalized(server, text):
    return unicodedata.normalize("NFC", text) if "NFC" in str(server.file.normalizer) else text


def test_ids_are_those_of_the_file(server):
    for text in ["Steps:\n\n1. Boil water.", *texts(0, 80)]:
        assert server.post("/tokenize", prompt=text)["tokens"] == server.file.encode(text).ids
        bare = server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
        assert bare == server.file.encode(text, add_special_tokens=False).ids


def test_ids_come_back_as_their_text(server):
    for text in texts(1, 40):
        ids = server.file.encode(f"x{text}", add_special_tokens=False).ids
        # A byte-level prefix space cannot be told from a typed one, and stays.
        assert server.post("/detokenize", tokens=ids)["prompt"].lstrip(" ") == normalized(server, f"x{text}")


def test_echo_returns_the_prompt_and_offsets_that_cut_it(server):
    prompts = texts(2, 40)
    reply = server.complete(prompts, echo=True, logprobs=0, max_tokens=2, ignore_eos=True, return_token_ids=True)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        ids, offsets = prompt_ids(server, prompt), choice["logprobs"]["text_offset"]
        assert choice["prompt_token_ids"] == ids
        assert choice["text"].startswith(prompt)
        assert (offsets[0], offsets[len(ids)]) == (0, len(prompt))
        assert all(earlier <= later for earlier, later in pairwise(offsets))
        # Where a token starts a character, the tokens from there on spell the rest of the prompt.
        for place in range(1, len(ids)):
            if offsets[place - 1] < offsets[place] and "Malmö" not in prompt:  # The library garbles that added token.
                rest = spelling(server, ids[place:])
                assert rest == normalized(server, prompt[offsets[place] :]) or rest.startswith("\ufffd")


def test_continuations_are_encoded_as_the_whole_text_is(server):
    """Long contexts too, of which the server encodes only the end again."""
    continuations = texts(3, 12, longest=3)
    for context in [*texts(4, 12), *texts(5, 12, longest=90), "1" * 400, "a" * 601, "天気" * 90, "-" * 500 + " "]:
        context = f"Read this: {context}"
        whole = [prompt_ids(server, context + text) for text in continuations]
        reply = server.post("/v1/logprobs", context=context, continuations=continuations)
        start = reply["context_tokens"]
        assert [result["token_ids"] for result in reply["results"]] == [ids[start:] for ids in whole]
        known = prompt_ids(server, context)
        assert all(ids[:start] == known[:start] for ids in whole)
        assert start == len(known) or any(ids[: start + 1] != known[: start + 1] for ids in whole)


def test_a_continuation_of_ids_is_spelt_by_its_tokens(server):
    continuations = ["Yes", " Yes", *texts(6, 40, longest=4)]
    reply = server.post("/v1/logprobs", context=prompt_ids(server, "Answer:\n"), continuations=continuations)
    for text, result in zip(continuations, reply["results"], strict=True):
        tokens = [
            bytes.fromhex(token[6:].replace("\\x", "")) if token.startswith("bytes:") else token.encode()
            for token in result["tokens"]
        ]
        assert b"".join(tokens).decode() == normalized(server, text)


def test_streamed_equals_whole(server):
    for seed, prompt in enumerate(texts(7, 6)):
        body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 24, "seed": seed, "stop": ["e ", "\n\n"]}
        assert joined(server.stream("/v1/completions", **body)) == server.post("/v1/completions", **body)["choices"]


def test_the_three_ways_to_score_a_text_agree_with_transformers(server):
    for text in texts(8, 8):
        context, continuation = f"{text} and", " the sky is blue"
        ids, start = prompt_ids(server, context + continuation), len(prompt_ids(server, context))
        expected = reference_logprobs(server.folder, ids)[range(start - 1, len(ids) - 1), ids[start:]]

        [choice] = server.complete(context + continuation, echo=True, logprobs=0, prompt_logprobs=0, max_tokens=0)[
            "choices"
        ]
        pairs = zip(choice["logprobs"]["text_offset"], choice["logprobs"]["token_logprobs"], strict=True)
        echoed = [value for offset, value in pairs if offset >= len(context)]
        listed = [entry["logprob"] for row in choice["prompt_logprobs"][start:] for entry in row.values()]
        [result] = server.post("/v1/logprobs", context=context, continuations=[continuation])["results"]
        assert echoed == listed == result["logprobs"] == pytest.approx(expected, abs=1e-3)
