"""A real `logitd serve` process on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from http.client import HTTPResponse
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
FAULTS = ("-m", "tests.support.faults")


class Client:
    """Requests to a server, through its `http`."""

    def post(self, path, **body):
        """The JSON of a reply that must be 200."""
        reply = self.http.post(path, content=json.dumps(body))
        assert reply.status_code == 200, reply.text
        return strict_json(reply.content)

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def chat(self, messages, **body):
        """`messages` may be one user's text."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.post("/v1/chat/completions", messages=messages, **body)

    def stream(self, path, **body):
        """The chunks of a stream that must end with [DONE]."""
        reply = self.http.post(path, content=json.dumps({**body, "stream": True}))
        assert reply.status_code == 200, reply.text
        return events(reply.content)

    def refusal(self, path, status=400, **body):
        """The error object of a reply that must have this status."""
        reply = self.http.post(path, content=json.dumps(body))
        assert reply.status_code == status, reply.text[:500]
        return reply.json()["error"]


class InProcessServer(Client):
    """The same app without a process or a socket, for tests that need many models."""

    def __init__(self, model, **flags):
        from starlette.testclient import TestClient

        from logitd import LLM
        from logitd.server.app import create_app
        from logitd.server.settings import ServerSettings

        self._llm = LLM(model, **flags)
        self.http = TestClient(create_app(self._llm._frontend, ServerSettings(api_key=[])), "http://localhost")

    def __enter__(self):
        self.http.__enter__()
        return self

    def __exit__(self, *error):
        self.http.__exit__(*error)
        self._llm.close()


class Server(Client):
    """`with Server(model, "--max-logprobs", 5) as server:` starts it, and ends it afterwards.

    The process starts at once and `with` waits for it, so several can load side by side.
    `program` replaces `-m logitd`, for tests that plant a fault first.
    """

    def __init__(self, model, *flags, key=None, env=None, program=("-m", "logitd")):
        self.key = key
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [sys.executable, *program, "serve", model, "--port", 0, *flags, *(["--api-key", key] if key else [])]
        env = {**os.environ, "LOGITD_API_KEY": "", **(env or {})}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, stdout=log, stderr=log)

    def __enter__(self):
        try:
            ready = wait_until(self._address, seconds=240)
        except BaseException:
            self.close()
            raise
        self.url, self.port = ready[1], int(ready[2])
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False, limits=limits)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        """All that the process has written so far."""
        return self._log.read_text("utf-8")

    @cached_property
    def openai(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, http_client=self.http)

    def send(self, path, small_buffer=True, key=None, **body):
        """Send a request on a bare socket, and read nothing: a client that is slow, or leaves."""
        connection = socket.socket()
        if small_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key or self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        return connection

    def wait_for(self, **gauges):
        wait_until(lambda: gauges.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(open_requests=0, result_bytes=0, sequences_running=0, sequences_waiting=0, kv_cache_held_slots=0)

    def metrics(self):
        """Samples by name, without `logitd_` and with any labels."""
        lines = (line.rsplit(" ", 1) for line in self.http.get("/metrics").text.splitlines() if line[0] != "#")
        return {name.removeprefix("logitd_"): float(value) for name, value in lines}

    def _address(self):
        assert self.process.poll() is None, self.log
        return re.search(r"serving .* on (http://\S+:(\d+))\n", self.log)


def reply_on(connection):
    """The reply to `Server.send`, with its head read."""
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def distinct(pairs):
        fields = dict(pairs)
        assert len(fields) == len(pairs), "an object repeats a key"
        return fields

    return json.loads(data, parse_constant=refuse, object_pairs_hook=distinct)


def events(data):
    *chunks, done, end = data.split(b"\n\n")
    assert (done, end) == (b"data: [DONE]", b"")
    assert all(chunk.startswith(b"data: ") for chunk in chunks)
    return [strict_json(chunk.removeprefix(b"data: ")) for chunk in chunks]


def wait_until(condition, seconds=30):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def joined(chunks):
    """Join a stream's chunks into choices: texts and lists add up, and other fields keep their last value."""

    def add(whole, part):
        for name, value in part.items():
            name = "message" if name == "delta" else name
            if isinstance(value, dict):
                whole[name] = add(whole.get(name) or {}, value)
            elif isinstance(value, str | list) and whole.get(name) is not None:
                whole[name] = whole[name] + value
            elif value is not None or name not in whole:
                whole[name] = value
        return whole

    choices = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            add(choices.setdefault(choice["index"], {}), choice)
    return [choices[index] for index in sorted(choices)]


def together(calls):
    """Make all calls at once, and return their results in order."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))
