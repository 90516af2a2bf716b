"""Clients that stall while no request of theirs is being answered. `guarded` has a --client-timeout of 1 s."""

import select
import socket
import time
from functools import partial

import psutil

from tests.support.server import reply_on, together, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
KEYLESS = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=20)


def ask(connection, data):
    connection.sendall(data)
    with reply_on(connection) as reply:
        reply.read()
        return reply.status


def closed_within(connection, seconds):
    try:
        return bool(select.select([connection], [], [], seconds)[0]) and connection.recv(1) == b""
    except ConnectionResetError:
        return True


def test_a_stalled_header_is_closed(guarded):
    def stall(answered=b"", unfinished=b"", trickle=b""):
        began = time.monotonic()
        with connect(guarded) as connection:
            if answered:
                ask(connection, answered)
            connection.sendall(unfinished)
            while not closed_within(connection, 0.3):
                if time.monotonic() - began > 15:
                    return "left open"
                connection.sendall(trickle)
        return "closed" if time.monotonic() - began > 0.9 else "closed early"

    clients = {
        "silent": stall,
        "half a header": partial(stall, unfinished=HEALTH[:-5]),
        "trickled": partial(stall, unfinished=HEALTH[:-5], trickle=b"a"),
        "half a second header": partial(stall, HEALTH, HEALTH[:-5]),
        "a trickled second header": partial(stall, HEALTH, HEALTH[:-5], b"a"),
        "half a pipelined header": partial(stall, HEALTH + HEALTH[:-5]),
        "blank lines": partial(stall, HEALTH, trickle=b"\r\n"),
        "half a refused body": partial(stall, KEYLESS, b"{ "),
    }
    assert dict(zip(clients, together(clients.values()), strict=True)) == dict.fromkeys(clients, "closed")
    assert "Traceback" not in guarded.log


def test_an_idle_connection_outlasts_the_client_timeout(guarded):
    with connect(guarded) as plain, connect(guarded) as late_body, connect(guarded) as split:
        assert ask(plain, HEALTH) == 200
        assert ask(late_body, KEYLESS) == 401
        late_body.sendall(b"{  }")
        split.sendall(HEALTH[:10])
        time.sleep(0.1)
        assert ask(split, HEALTH[10:]) == 200
        assert not closed_within(plain, 2)
        assert [ask(connection, HEALTH) for connection in (plain, late_body, split)] == [200] * 3


def test_a_slow_reply_is_not_cut_for_the_header_behind_it(guarded):
    guarded.post("/pause")
    try:
        connection = guarded.send("/v1/completions", prompt="a", max_tokens=1)
        connection.sendall(HEALTH[:-5])
        assert not closed_within(connection, 2)
    finally:
        guarded.post("/resume")
    with connection:
        assert ask(connection, b"") == 200
        assert closed_within(connection, 15)


def test_a_reader_that_never_returns_loses_its_socket(guarded):
    with guarded.send("/v1/completions", prompt=[5] * 1500, prompt_logprobs=-1, max_tokens=1) as connection:

        def held():
            sockets = psutil.Process(guarded.process.pid).net_connections()
            return any(other.raddr == connection.getsockname() for other in sockets)

        with reply_on(connection) as reply:
            assert reply.status == 200 and held()
            wait_until(lambda: not held(), 15)
    guarded.wait_until_idle()
