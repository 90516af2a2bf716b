"""Any valid mix of options: the stream joins to the whole reply, and entries, ids and usage agree."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import joined

texts = st.text("ab é天\n", min_size=1, max_size=6)
counts = st.sampled_from([0, 1, 7, -1])
SWITCHES = (
    *("include_logprobs_decode_token", "return_tokens_as_token_ids", "return_entropy", "include_stop_str_in_output"),
    *("skip_special_tokens", "temp_scaled_logprobs", "top_p_normalized_logprobs"),
)
options = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "max_tokens": st.integers(0, 20), "return_token_ids": st.just(True)},
    optional={
        "n": st.integers(1, 3),
        "prompt_logprobs": counts,
        "top_p": st.just(0.5),
        "temperature": st.sampled_from([0, 2]),
        "stop": st.lists(texts, max_size=3),
        # The end token, letters, and the bytes of é and 天, so that stops match and characters are split.
        "allowed_token_ids": st.just([2, 259, 260, 261, 262, *(3 + byte for byte in "é天".encode())]),
        "logprob_token_ids": st.just([261, 3 + ord("b"), 319]),
        "logprobs_mode": st.sampled_from(["processed_logprobs", "raw_logits", "processed_logits"]),
        **dict.fromkeys(SWITCHES, st.booleans()),
    },
)
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@seeded
@given(prompt=st.lists(texts, min_size=1, max_size=2), logprobs=counts, echo=st.booleans(), body=options)
def test_completions(guarded, prompt, logprobs, echo, body):
    body = {"prompt": prompt, "logprobs": logprobs, "echo": echo, **body}
    whole = guarded.post("/v1/completions", **body)
    assert joined(guarded.stream("/v1/completions", **body)) == whole["choices"]
    assert sum(len(choice["token_ids"]) for choice in whole["choices"]) == whole["usage"]["completion_tokens"]
    for choice in whole["choices"]:
        rows = len(choice["token_ids"]) + echo * len(choice["prompt_token_ids"])
        assert {len(column) for column in choice["logprobs"].values()} == {rows}
        assert all(offset <= len(choice["text"]) for offset in choice["logprobs"]["text_offset"])


@seeded
@given(text=texts, count=counts, body=options)
def test_chat(guarded, text, count, body):
    body = {"messages": [{"role": "user", "content": text}], "logprobs": True, "top_logprobs": count, **body}
    whole = guarded.post("/v1/chat/completions", **body)
    streamed = joined(guarded.stream("/v1/chat/completions", **body))
    assert [{"prompt_logprobs": None, **choice} for choice in streamed] == whole["choices"]
    for choice in whole["choices"]:
        assert [entry["token_id"] for entry in choice["logprobs"]["content"]] == choice["token_ids"]
