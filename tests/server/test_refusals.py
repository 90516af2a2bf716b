"""A caller's mistake is a 4xx that names the field, before any stream opens."""

import json

import openai
import pytest

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SCORE, GENERATE = "/v1/logprobs", "/inference/v1/generate"
V = 49152
VALID = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 1, "stream": True},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True},
    SCORE: {"context": [5], "continuations": [[6]]},
    GENERATE: {"token_ids": [5]},
    "/detokenize": {},
    "/tokenize": {},
}


@pytest.fixture(scope="module")
def refuses(server):
    def usual():
        return server.complete("alive", seed=0, logprobs=1, max_tokens=2)["choices"]

    before = usual()

    def check(path, field, value, **more):
        error = server.refusal(path, **{**VALID[path], field: value, **more})
        assert (error["type"], error["param"]) == ("invalid_request_error", field)
        assert field in error["message"] and "Traceback" not in error["message"]
        assert usual() == before
        return error["message"]

    return check


@pytest.mark.parametrize("bad", [-1, V, 2**63])
def test_bad_ids_in_every_field_that_takes_ids(refuses, bad):
    for path in (COMPLETIONS, CHAT):
        for field in ("prompt_token_ids", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
            refuses(path, field, [5, bad])
        refuses(path, "logit_bias", {str(bad): 1})
    refuses(COMPLETIONS, "prompt", [[5], [bad]])
    refuses(SCORE, "context", [bad])
    refuses(SCORE, "continuations", [[bad]])
    refuses(SCORE, "logprob_token_ids", [[[bad]]])
    refuses(GENERATE, "token_ids", [bad])
    refuses("/detokenize", "tokens", [bad])


@pytest.mark.parametrize("prompt", ["", [], [[]], ["ok", ""], "\udc00", None, 5, [1.5], {"a": 1}, [5] * 8193], ids=type)
def test_bad_prompts(refuses, prompt):
    refuses(COMPLETIONS, "prompt", prompt)


@pytest.mark.parametrize("count", [-2, V + 1, True, 1.5])
def test_bad_counts(refuses, count):
    messages = [
        refuses(COMPLETIONS, "logprobs", count),
        refuses(COMPLETIONS, "prompt_logprobs", count),
        refuses(CHAT, "top_logprobs", count, logprobs=True),
        refuses(SCORE, "top_logprobs", count),
    ]
    assert all(str(count).lower() in message for message in messages)


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "n", 129),
        (COMPLETIONS, "prompt", ["a"] * 1025),
        (COMPLETIONS, "stop", ["a"] * 65),
        (COMPLETIONS, "temperature", -1),
        (COMPLETIONS, "stream", "perhaps"),
        (COMPLETIONS, "stream_options", 3),
        (CHAT, "top_logprobs", 2),
        (CHAT, "chat_template", "{{ 1 }}"),
        (CHAT, "logprobs_format", "base64"),
        (CHAT, "messages", None),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "user", "content": "\udc00"}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
        (CHAT, "messages", [{"role": "user", "content": "a"}] * 40_000),
        (CHAT, "messages", [{"role": "user", "content": "a", "name": json.loads("[" * 600 + "]" * 600)}]),
        (SCORE, "continuations", [""]),
        (GENERATE, "token_ids", [[5], [6]]),
        (SCORE, "truncate_prompt_tokens", 1),
        (SCORE, "prompt_logprobs", 0),
        (SCORE, "return_routed_experts", True),
        (SCORE, "return_sampling_mask", True),
        (GENERATE, "temperature", 0),
        (GENERATE, "token_ids", "text"),
        ("/tokenize", "prompt", None),
    ],
)
def test_other_mistakes(refuses, path, field, value):
    refuses(path, field, value)


def test_both_spellings_of_a_huge_count_get_the_same_refusal_before_any_work(server):
    server.wait_until_idle()
    before = server.metrics()["steps_total"]
    first, second = (server.refusal(COMPLETIONS, prompt=[5] * 4000, prompt_logprobs=count) for count in (-1, V))
    assert first == second and first["param"] == "prompt_logprobs" and "base64" in first["message"]
    assert server.metrics()["steps_total"] == before


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"temperature": NaN}', b"[" * 100_000], ids=len)
def test_bodies_that_are_no_json_object(server, body):
    reply = server.http.post(COMPLETIONS, content=body)
    assert reply.status_code == 400 and "JSON" in reply.json()["error"]["message"]


def test_a_body_of_countless_lists_is_refused_but_brackets_in_a_text_are_not_counted(server):
    for part in ([], {}, ""):
        assert "objects and strings" in server.refusal(COMPLETIONS, user="\\", prompt=[part] * 600_000)["message"]
    body = {"user": '\\"' + "[{" * 600_000, "temperature": 0.5, "max_tokens": 1, "return_token_ids": True}
    assert server.complete([5, 6], **body)["choices"][0]["prompt_token_ids"] == [5, 6]


def test_an_items_unknown_field_is_logged_and_a_misplaced_one_refused(server):
    plain = server.post(SCORE, items=[VALID[SCORE]])["items"]
    assert server.post(SCORE, items=[{**VALID[SCORE], "row_name": "a"}])["items"] == plain
    assert "row_name" in server.log
    assert server.refusal(SCORE, items=[{**VALID[SCORE], "temperature": 2}])["param"] == "items[0].temperature"


def test_model_names(guarded):
    for name in (None, "", "default", "small"):
        assert guarded.complete("a", model=name, max_tokens=0)["model"] == "small"
    assert guarded.openai.models.retrieve("default") == guarded.openai.models.list().data[0]
    assert guarded.http.get("/v1/models/other/model").json()["error"]["code"] == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="small") as caught:
        guarded.openai.chat.completions.create(model="other", messages=[{"role": "user", "content": "a"}])
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_unknown_routes_and_methods(server):
    assert "--enable-weight-updates" in server.refusal("/update_weights", 404)["message"]
    assert "--enable-weight-updates" in server.http.get("/is_sleeping").json()["error"]["message"]
    reply = server.http.get(COMPLETIONS)
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
