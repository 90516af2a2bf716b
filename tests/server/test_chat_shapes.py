import pytest

from tests.support.server import events, joined, reply_on

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "你好"}]


def entries(reply):
    return reply["choices"][0]["logprobs"]["content"]


def test_decoding_off_empties_the_strings_and_nothing_else(smol):
    body = {"logprobs": "true", "top_logprobs": 3, "prompt_logprobs": 3, "temperature": 0, "max_tokens": 6}
    on, off = smol.chat(HELLO, **body), smol.chat(HELLO, **body, include_logprobs_decode_token=False)
    assert off["choices"][0]["message"] == on["choices"][0]["message"]
    assert off["prompt_logprobs"] == off["choices"][0]["prompt_logprobs"]
    assert {entry["decoded_token"] for row in off["prompt_logprobs"][1:] for entry in row.values()} == {None}
    for full, bare in zip(entries(on), entries(off), strict=True):
        for a, b in zip([full, *full["top_logprobs"]], [bare, *bare["top_logprobs"]], strict=True):
            assert (b["token"], b["bytes"], b["logprob"]) == ("", [], a["logprob"])
            assert "token_id" in b and "token_id" not in a and a["token"]


def test_sdk_chat_with_decoding_off(smol):
    extra = {"logprobs": "true", "prompt_logprobs": 3, "include_logprobs_decode_token": False}
    reply = smol.openai.chat.completions.create(
        model="", messages=HELLO, top_logprobs=3, max_tokens=3, extra_body=extra
    )
    entry = reply.choices[0].logprobs.content[0]
    assert (entry.token, entry.bytes, len(entry.top_logprobs)) == ("", [], 3)
    assert {value["decoded_token"] for value in reply.prompt_logprobs[1].values()} == {None}


def test_bytes_join_to_the_text_and_the_end_token(smol):
    reply = smol.chat("Say hi.", logprobs=True, temperature=0, max_tokens=60)
    [only] = reply["choices"]
    assert (only["finish_reason"], only["stop_reason"]) == ("stop", None)
    assert (
        b"".join(bytes(entry["bytes"]) for entry in entries(reply)).decode()
        == only["message"]["content"] + "<|im_end|>"
    )
    assert len(entries(reply)) == reply["usage"]["completion_tokens"]
    assert all(entry["top_logprobs"] == [] for entry in entries(reply))


def test_a_forced_token_displaces_no_alternative_and_keeps_its_raw_value(server):
    body = {"logprobs": True, "max_tokens": 1, "return_token_ids": True}
    [forced] = entries(server.chat(HELLO, **body, top_logprobs=7, logit_bias={"40000": 100}))
    [free] = entries(server.chat(HELLO, **body, top_logprobs=-1))
    assert forced["token_id"] == 40000 and forced["top_logprobs"] == free["top_logprobs"][:7]
    assert forced["logprob"] == next(entry["logprob"] for entry in free["top_logprobs"] if entry["token_id"] == 40000)
    values = [entry["logprob"] for entry in free["top_logprobs"]]
    assert values == sorted(values, reverse=True)


def test_a_lone_byte_keeps_its_value(guarded):
    [entry] = entries(guarded.chat("a", logprobs=True, max_tokens=1, allowed_token_ids=[3 + 0xC3]))
    assert (entry["token"], entry["bytes"]) == ("bytes:\\xc3", [195])


def test_top_logprobs_zero_without_logprobs_gives_none(server):
    assert server.chat(HELLO, top_logprobs=0, max_tokens=1)["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("with_ids", [False, True])
def test_a_stream_opens_each_choice_once_and_joins_to_the_whole(server, with_ids):
    body = {"messages": HELLO, "n": 3, "seed": 1, "max_tokens": 6, "return_token_ids": with_ids}
    body |= {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1}
    whole, chunks = server.post(PATH, **body), server.stream(PATH, **body)
    assert joined(chunks) == whole["choices"]
    parts = [chunk["choices"][0] for chunk in chunks]
    openings = [part for part in parts if "role" in part["delta"]]
    assert [(part["index"], part["logprobs"]) for part in openings] == [(0, None), (1, None), (2, None)]
    assert [part for part in parts if "prompt_logprobs" in part] == openings
    assert all(part["logprobs"]["content"] for part in parts if part["finish_reason"])
    assert {chunk["system_fingerprint"] for chunk in chunks} == {whole["system_fingerprint"]}
    assert sum("prompt_token_ids" in chunk for chunk in chunks) == ("prompt_token_ids" in whole) == with_ids


def test_a_slow_reader_gets_several_tokens_per_chunk_each_with_its_own_alternatives(server):
    # The prompt's rows fill the socket's buffers, so the tokens pile up behind them.
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "max_tokens": 40, "seed": 0, "ignore_eos": True}
    before = server.metrics()["generated_tokens_total"]
    with server.send(PATH, **body, prompt_logprobs=4000, stream=True) as connection:
        server.wait_for(generated_tokens_total=before + 40)
        chunks = events(reply_on(connection).read())
    assert len(chunks) < 40
    assert joined(chunks)[0]["logprobs"] == server.post(PATH, **body)["choices"][0]["logprobs"]
