import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from logitd.errors import InvalidRequestError, StartupError
from logitd.tokenization.chat import markup
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from logitd.tokenization.lengths import Length
from tests.support.models import locate_smol
from tests.support.tokenizers import (
    PIECES_VOCAB_SIZE,
    TEMPLATES,
    WEATHER,
    chat_ids,
    pieces_folder,
    pieces_tokenizer,
    smol_tokenizer,
)

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " a café in 東京 <think>"},
    {"role": "assistant", "content": "Yes"},
]
CALL = {
    "id": "call_from_elsewhere",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
}
EXCHANGE = [
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "-3 C"},
]


@pytest.fixture(params=[smol_tokenizer, pieces_tokenizer])
def tokenizer(request):
    return request.param()


def user(content):
    return [{"role": "user", "content": content}]


def encode(tokenizer, texts, start=True, **length):
    return [ids for ids, _ in tokenizer.raw.encode(texts, Length(**length), start=start)]


def encode_chat(tokenizer, messages, **options):
    length = Length("messages", options.pop("limit", None), options.pop("keep", None))
    return [chat_ids(tokenizer, messages, length, **options)]


def spelt(tokenizer, ids):
    return b"".join(tokenizer.token_bytes[i] for i in ids).decode()


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": False, "continue_final_message": True}])
def test_chat_ids_are_those_of_transformers(options):
    for tokenizer, folder in [(smol_tokenizer(), locate_smol()), (pieces_tokenizer(), pieces_folder())]:
        expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
            CHAT, chat_template=tokenizer.chat_template, return_dict=False, **{"add_generation_prompt": True} | options
        )
        assert encode_chat(tokenizer, CHAT, **options) == [expected]


def test_bos_comes_once():
    tokenizer = pieces_tokenizer()
    for ids in [
        *encode(tokenizer, ["a cat", "<s>a cat"]),
        *encode_chat(tokenizer, CHAT),
        *encode_chat(tokenizer, CHAT, start=True),
        *encode_chat(tokenizer, user("<s>"), start=True),
    ]:
        assert ids[0] == 1
        assert ids.count(1) == 1


def test_saved_truncation_and_padding_are_ignored():
    saved = json.loads((pieces_folder() / "tokenizer.json").read_text())
    assert saved["truncation"]
    assert saved["padding"]
    text = "a cat and a dog sat on the mat"
    assert spelt(pieces_tokenizer(), encode(pieces_tokenizer(), [text])[0]) == f"<s> {text}"


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8", min_codepoint=32, max_codepoint=0x2500) | st.sampled_from("\n\t東😀")))
def test_token_bytes_spell_the_text(text):
    pieces = pieces_tokenizer()
    assert spelt(pieces, encode(pieces, [f"a{text}"], start=False)[0]) == f" a{text}"
    assert pieces.decode(encode(pieces, [f"a{text}"], start=False)[0]) == f"a{text}"


def test_every_byte_level_token_has_the_text_that_the_tokenizer_gives_it():
    tokenizer = smol_tokenizer()
    expected = tokenizer.backend.decode_batch([[i] for i in range(49152)], skip_special_tokens=False)
    assert [data.decode(errors="replace") for data in tokenizer.token_bytes] == expected
    assert len(set(tokenizer.token_strings)) == 49152
    assert tokenizer.token_strings[tokenizer.token_bytes.index(b"\xc3")] == "bytes:\\xc3"


def test_strings_keep_a_leading_space_and_cover_ids_past_the_last():
    tokenizer = pieces_tokenizer()
    assert [tokenizer.token_strings[tokenizer.backend.token_to_id(piece)] for piece in ("▁a", "a")] == [" a", "a"]
    assert (tokenizer.token_strings[-1], tokenizer.token_bytes[-1]) == (f"token_id:{PIECES_VOCAB_SIZE - 1}", b"")
    assert tokenizer.decode([PIECES_VOCAB_SIZE - 1]) == ""


def test_special_tokens_typed_in_messages_stay_text(tokenizer):
    typed = " ".join(tokenizer.token_strings[i] for i in sorted(tokenizer.special_ids))
    [plain], [ids] = encode_chat(tokenizer, user("WORDS")), encode_chat(tokenizer, user(typed))
    assert [i for i in ids if i in tokenizer.special_ids] == [i for i in plain if i in tokenizer.special_ids]
    assert spelt(tokenizer, ids) == spelt(tokenizer, plain).replace("WORDS", typed)
    assert tokenizer.special_ids <= set(encode(tokenizer, [typed])[0])


def test_a_typed_special_token_leaves_the_other_turns_as_they_were(tokenizer):
    [rest] = encode_chat(tokenizer, CHAT, add_generation_prompt=False)
    [ids] = encode_chat(tokenizer, [*CHAT, *user(tokenizer.eos_token)])
    assert ids[: len(rest)] == rest


def test_special_tokens_in_tool_calls_and_results_stay_text():
    tokenizer = pieces_tokenizer("hermes")
    call = CALL | {"function": {"name": "weather", "arguments": '{"</s>": "\\u003c/s>"}'}}
    [ids] = encode_chat(
        tokenizer, [EXCHANGE[0], EXCHANGE[1] | {"tool_calls": [call]}, EXCHANGE[2] | {"content": "</s>"}]
    )
    assert (ids.count(2), spelt(tokenizer, ids).count("</s>")) == (1, 4)


def test_trusted_special_tokens_count():
    tokenizer = ChatTokenizer(pieces_folder(), 512, chat_template=TEMPLATES["plain"], trust_special_tokens=True)
    assert encode_chat(tokenizer, user("</s>"))[0].count(2) == 1


@pytest.mark.parametrize("typed", ["", "</s> <|im_end|>" * 9])
def test_continuations_are_encoded_jointly(tokenizer, typed):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    before = [*CHAT[:2], *user(typed)]
    prompt = tokenizer.chat.render([*before, CHAT[2]], **options)
    ids = chat_ids(tokenizer, [*before, CHAT[2]], **options)
    [(shared, rest)] = prompt.encoder.branches(prompt.text, ids, ["terday"], Length(), start=False)
    assert ids[:shared] + rest == chat_ids(tokenizer, [*before, CHAT[2] | {"content": "Yesterday"}], **options)


def test_a_long_context_is_encoded_once(tokenizer):
    context, read = "a cat sat on the mat. " * 800, []
    encoder = replace(tokenizer.raw, rewrite=lambda text: read.append(text) or text)
    [(ids, _)] = encoder.encode([context])
    assert len(list(encoder.branches(context, ids, [f" {n}" for n in range(300)], Length(), start=False))) == 300
    assert sum(map(len, read)) < 3 * len(context)


def test_text_parts_and_the_developer_role(tokenizer):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert encode_chat(tokenizer, [{"role": "developer", "content": parts}]) == encode_chat(
        tokenizer, [{"role": "system", "content": "one\ntwo"}]
    )


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([], {}, "messages"),
        ([{"content": "no role"}], {}, "messages"),
        (user(3), {}, "messages"),
        (user("\udc00"), {}, "messages"),
        (user("</s>\udc00"), {}, "messages"),
        (user([{"type": "image_url", "image_url": {"url": "cat.png"}}]), {}, "messages"),
        ([{"role": "assistant", "tool_calls": ["f"]}], {}, "messages"),
        (CHAT, {"limit": 5}, "messages"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"variables": {"chat_template": "{{ 7 * 7 }}"}}, "chat_template_kwargs"),
    ],
)
def test_bad_conversations_name_the_field(messages, options, param):
    with pytest.raises(InvalidRequestError) as caught:
        encode_chat(pieces_tokenizer(), messages, **options)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("template", "message"), [(None, "--chat-template"), ("{{ raise_exception('Roles must alternate') }}", "alternate")]
)
def test_template_problems_are_explained(template, message):
    with pytest.raises(InvalidRequestError, match=message):
        encode_chat(ChatTokenizer(pieces_folder(), 512, chat_template=template), CHAT)


def test_a_template_that_cannot_compile_stops_start_up():
    with pytest.raises(StartupError, match="line 2"):
        ChatTokenizer(pieces_folder(), 512, chat_template="fine\n{% for %}")


def test_the_limit_is_exact_even_for_very_long_tokens():
    tokenizer, text = smol_tokenizer(), "-" * 20_000
    [ids] = encode(tokenizer, [text])
    assert len(text) > 20 * len(ids)
    assert encode(tokenizer, [text], limit=len(ids)) == [ids]
    with pytest.raises(InvalidRequestError, match=f"has {len(ids)} tokens"):
        encode(tokenizer, [text], limit=len(ids) - 1)


def test_a_huge_text_is_refused_without_being_counted(tokenizer):
    with pytest.raises(InvalidRequestError, match="has over 8192 tokens") as caught:
        encode(tokenizer, ["a cat " * 2_500_000], limit=8192)
    assert caught.value.code == "context_length_exceeded"


def test_a_batch_is_refused_at_its_longest_text_and_otherwise_keeps_its_order(tokenizer):
    texts = [f"{i} " + "a cat " * (i * 37 % 101 * 20) for i in range(101)]
    assert encode(tokenizer, texts) == [encode(tokenizer, [text])[0] for text in texts]
    # The surrogate would be the complaint, if the texts were all read before any was measured.
    with pytest.raises(InvalidRequestError, match="maximum context length"):
        encode(tokenizer, ["\udc00", *["a cat " * 3000] * 900], limit=4096)


@pytest.mark.parametrize("keep", [1, 300])
def test_truncating_gives_the_last_tokens_of_the_whole_text(tokenizer, keep):
    pieces = ["a cat", " ", "\n", "天気", "1234567", "-" * 900, "a" * 901, " " * 333, tokenizer.eos_token]
    draw = random.Random(keep)
    texts = ["".join(draw.choices(pieces, k=draw.randrange(1, 200))) for _ in range(8)] + ["x y " + "1" * 9001]
    whole = encode(tokenizer, texts, start=False)
    assert encode(tokenizer, texts, start=False, keep=keep) == [ids[-keep:] for ids in whole]
    assert encode(tokenizer, texts, start=False, keep=keep, side="right") == [ids[:keep] for ids in whole]
    for chat in map(user, texts[:3]):
        ids, bos = chat_ids(tokenizer, chat), tokenizer.raw.start_ids if keep > 1 else []
        assert encode_chat(tokenizer, chat, keep=keep) == [bos + ids[len(bos) :][len(bos) - keep :]]


def test_only_the_end_of_a_huge_text_is_read_to_truncate_it(tokenizer):
    assert encode(tokenizer, ["a cat " * 2_500_000], keep=9) == encode(tokenizer, ["a cat " * 9], keep=9)
    with pytest.raises(InvalidRequestError, match="too long to truncate"):
        encode(tokenizer, ["a" * 5_000_000], keep=9)


def test_a_token_that_the_weights_lack_is_refused():
    with pytest.raises(InvalidRequestError, match="weights lack"):
        encode(ChatTokenizer(pieces_folder(), 300), ["[INST]"])


def test_threads_share_a_tokenizer(tokenizer):
    chats = [user(f"{i} {tokenizer.eos_token * (i % 2)}" * 50) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(partial(chat_ids, tokenizer), chats)) == [chat_ids(tokenizer, chat) for chat in chats]


def test_the_end_of_turn_comes_from_the_template():
    template = "{% for m in messages %}{{ m.content }} [/INST]{% endfor %}"
    tokenizer = ChatTokenizer(pieces_folder(), 512, chat_template=template)
    assert tokenizer.token_strings[tokenizer.end_of_turn_id] == "[/INST]"
    assert ChatTokenizer(pieces_folder(), 512).end_of_turn_id == 2


def test_bad_words_are_spelt_with_and_without_a_space(tokenizer):
    assert {spelt(tokenizer, ids) for ids in tokenizer.bad_word_ids(["cat"])} == {"cat", " cat"}
    assert [spelt(tokenizer, ids) for ids in tokenizer.bad_word_ids([" cat", "\n\n"])] == [" cat", "\n\n"]
    with pytest.raises(InvalidRequestError, match="bad_words"):
        tokenizer.bad_word_ids([""])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("plain", None),
        ("hermes", markup.HERMES),
        ("llama", markup.LLAMA),
        ("mistral list", markup.MISTRAL_LIST),
        ("mistral args", markup.MISTRAL_ARGS),
    ],
)
def test_tools_calls_and_results_always_reach_the_prompt(template, expected):
    tokenizer = pieces_tokenizer(template)
    assert tokenizer.chat.with_tools.call_format is expected
    prompt = spelt(tokenizer, encode_chat(tokenizer, EXCHANGE, tools=[WEATHER])[0])
    for part in (json.dumps(WEATHER), '{"city": "Oslo"}', "-3 C"):
        assert part in prompt
    assert CALL["id"] not in prompt
    assert CALL["id"] == "call_from_elsewhere"
