"""Limits across requests, and clients that leave or stall."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import IncompleteRead

import pytest

from tests.support.server import reply_on

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


@contextmanager
def paused(server):
    server.post("/pause", mode="keep")
    try:
        yield
    finally:
        server.post("/resume")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(guarded, stream):
    with guarded.send(PATH, **ENDLESS, n=4, stream=stream, cache_salt="slow"):
        guarded.wait_for(sequences_running=4)
        before = guarded.metrics()["steps_total"]
    guarded.wait_until_idle()
    assert guarded.metrics()["steps_total"] - before < 100

    with paused(guarded):
        with guarded.send(PATH, **ENDLESS, stream=stream):
            guarded.wait_for(sequences_waiting=1)
        guarded.wait_until_idle()


def test_a_full_queue_is_429_and_those_in_it_are_served(guarded):
    with ExitStack() as stack:
        with paused(guarded):
            connections = [stack.enter_context(guarded.send(PATH, prompt="a")) for _ in range(3)]
            guarded.wait_for(sequences_waiting=3)
            reply = guarded.http.post(PATH, json={"prompt": "a"})
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert guarded.http.get("/health").status_code == 200
        assert [reply_on(connection).status for connection in connections] == [200] * 3


def test_prompt_rows_are_reserved_at_admission(guarded):
    body = {"prompt": [[5] * 600] * 10, "prompt_logprobs": 300, "max_tokens": 0}  # 14 MiB of the budget's 24.
    with paused(guarded), guarded.send(PATH, **body):
        guarded.wait_for(sequences_waiting=10)
        assert "--max-result-memory-mib" in guarded.refusal(PATH, 429, **body)["message"]
    guarded.wait_until_idle()
    # No retry can help a request that is larger than the whole budget.
    assert "--max-result-memory-mib" in guarded.refusal(PATH, **{**body, "prompt": body["prompt"] * 2})["message"]


def test_generated_rows_are_charged_and_only_the_largest_holder_is_dropped(guarded):
    small = {"prompt": "b", "max_tokens": 400, "ignore_eos": True, "seed": 0}
    with guarded.send(PATH, prompt="a", n=64, max_tokens=500, ignore_eos=True, logprobs=300) as connection:
        beside = guarded.post(PATH, **small)["choices"]
        assert reply_on(connection).status == 429
    assert beside == guarded.post(PATH, **small)["choices"]
    guarded.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_slows_nobody_and_is_dropped(guarded, stream):
    with guarded.send(PATH, prompt=[5] * 1500, prompt_logprobs=-1, max_tokens=1, stream=stream) as connection:
        reply = reply_on(connection)
        assert guarded.complete("a", max_tokens=50, ignore_eos=True)["usage"]["completion_tokens"] == 50
        guarded.wait_until_idle()
        with pytest.raises(IncompleteRead):
            reply.read()


def test_a_stalled_sender_gets_408(guarded):
    with guarded.send("/tokenize", prompt="a") as connection:
        assert json.load(reply_on(connection))["count"] == 2
        head = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {guarded.key}\r\nContent-Length: 9\r\n\r\n"
        connection.sendall(head.encode() + b"{")
        assert reply_on(connection).status == 408


def test_the_body_limit_counts_while_reading(guarded):
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        reply = guarded.http.post(PATH, content=content)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "body_too_large")
    assert guarded.http.post(PATH, content=b'{"prompt": "a"}'.ljust(2**20)).status_code == 200


@pytest.mark.parametrize(
    ("body", "status"),
    [({"prompt": "word " * (3 * 2**20)}, 400), ({"prompt": list(range(256)), "prompt_logprobs": 2000}, 200)],
    ids=["a text just under the body limit", "k=2000"],
)
def test_health_and_streams_keep_moving_beside_a_heavy_request(server, body, status):
    with (
        server.send(PATH, **ENDLESS, stream=True) as connection,
        reply_on(connection) as stream,
        ThreadPoolExecutor(1) as pool,
    ):
        heavy = pool.submit(server.http.post, PATH, json=body)
        rounds = 0
        while not heavy.done():
            assert server.http.get("/health").status_code == 200
            assert stream.read1()
            rounds += 1
    assert heavy.result().status_code == status and rounds > 1
    server.wait_until_idle()


def test_a_full_queue_refuses_the_key_that_filled_it(guarded):
    with ExitStack() as stack:
        with paused(guarded):
            flood = []
            for count in range(1, 4):
                flood.append(stack.enter_context(guarded.send(PATH, prompt="a", max_tokens=1)))
                guarded.wait_for(sequences_waiting=count)
            other = stack.enter_context(guarded.send(PATH, key="second-key", prompt="a", max_tokens=1))
            assert reply_on(flood.pop()).status == 429
            assert guarded.refusal(PATH, 429, prompt="a")["code"] == "overloaded"
        assert [reply_on(connection).status for connection in (*flood, other)] == [200] * 3


def test_priority_orders_a_keys_waiting_requests(guarded):
    with ExitStack() as stack:
        with paused(guarded):
            body = {"prompt": [5] * 3000, "max_tokens": 1}
            replies = []
            for count, priority in enumerate((7, -7), 1):
                replies.append(stack.enter_context(guarded.send(PATH, **body, cache_salt="ranked", priority=priority)))
                guarded.wait_for(sequences_waiting=count)
        cached = [json.load(reply_on(reply))["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [3000, 0]
