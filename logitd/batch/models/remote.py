"""A model behind a running `logitd serve`."""

import threading
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx
import orjson

from logitd.batch.models.base import Call, CallError, Json, Model
from logitd.batch.records import to_json
from logitd.errors import InvalidRequestError, LogitdError, StartupError
from logitd.packed import unpack

_CONNECTIONS = 32
_RETRY_SECONDS = 1
_CONNECT_SECONDS = 10  # A reply itself may take any time: it waits behind other clients' work.
# Guesses that only bound how far calls run ahead.
_BODY_BYTES_PER_TOKEN, _VOCABULARY = 4, 1 << 17
_ENVELOPE = {"id", "object", "created", "model", "system_fingerprint"}


class RemoteModel(Model):
    def __init__(self, url: str, key: str, name: str | None) -> None:
        """If a `name` is given, the server must know its model by it."""
        try:
            self._http = httpx.Client(
                base_url=url.rstrip("/").removesuffix("/v1"),
                headers={"authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx.Limits(
                    max_connections=None, max_keepalive_connections=_CONNECTIONS + 1, keepalive_expiry=2
                ),
            )
        except httpx.InvalidURL as error:
            raise StartupError(f"--url: {error}") from None
        self._shown = self._http.base_url.copy_with(userinfo=b"")
        self._closed = threading.Event()
        self._choice: Json = {}  # What picks the model in a request. The server may also have adapters.
        try:
            served, tokens = self._send("/v1/models")["data"], self._send("/tokenizer_info")
            entry = next((entry for entry in served if name in (None, entry["id"], entry["root"])), None)
            if entry is None:
                raise StartupError(f"{self._shown} serves {served[0]['root']}, not {name}")
            self.name, self.max_model_len = entry["root"], entry["max_model_len"]
            self.bos_token, self.eos_token = tokens["bos_token"], tokens["eos_token"]
            self._choice = {"model": entry["id"]}
            probe = self._choice | {"continuations": [[0, 0]]}
            self.fingerprint = self._send("/v1/logprobs", probe)["system_fingerprint"]
        except (LookupError, TypeError):
            raise StartupError(f"{self._shown} is not a logitd server") from None
        self._pool = ThreadPool(_CONNECTIONS)  # Unlike an executor's, its threads do not keep Ctrl-C waiting.

    def reply(self, request: Json) -> Call:
        return self._start("/v1/logprobs", request, lambda reply: {k: reply[k] for k in reply if k not in _ENVELOPE})

    def score(self, request: Json) -> Call:
        packed = request | {"logprobs_format": "base64"}
        return self._start("/v1/logprobs", packed, lambda reply: unpack(reply.get("items", [reply])))

    def complete(self, ids: list[int], fields: Json) -> Call:
        body = fields | {"prompt": ids, "logprobs_format": "base64"}
        return self._start("/v1/completions", body, lambda reply: unpack(reply["choices"][0]))

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        body = {"prompt": text, "add_special_tokens": add_special_tokens, "return_token_strs": False}
        return list(self._send("/tokenize", body)["tokens"])

    def detokenize(self, ids: list[int]) -> str:
        return str(self._send("/detokenize", {"tokens": ids})["prompt"])

    def close(self) -> None:
        self._closed.set()
        self._pool.terminate()
        self._http.close()

    def _start(self, path: str, body: Json, read: Callable[[Json], Any]) -> Call:
        def call() -> Any:
            reply = self._send(path, body if body.get("model") else body | self._choice)
            if reply["system_fingerprint"] != self.fingerprint:
                if body.get("model") and reply["model"] != self._choice["model"]:
                    raise InvalidRequestError(f"model is {body['model']!r:.200}, but --model is {self.name!r}", "model")
                raise LogitdError(f"the model at {self._shown} has changed during this run")
            return read(reply)

        scored = len(to_json(body.get("continuations") or body)) // _BODY_BYTES_PER_TOKEN
        k = body.get("top_logprobs")
        width = _VOCABULARY if k == -1 else 2 * k if isinstance(k, int) else 0
        tokens = len(to_json(body)) // _BODY_BYTES_PER_TOKEN
        return Call.sized(self._pool.apply_async(call).get, tokens, 4 * scored * width)

    def _send(self, path: str, body: Json | None = None) -> Any:
        """A full server is waited for. Only a fault of the request itself may become a row's error."""
        while True:
            try:
                response = self._http.request("POST" if body else "GET", path, content=to_json(body) if body else None)
                reply = orjson.loads(response.content)
                if response.is_success:
                    return reply
                message, param, code = (reply["error"][name] for name in ("message", "param", "code"))
            except httpx.HTTPError as error:
                raise LogitdError(f"no answer from {self._shown}: {error}") from None
            except (ValueError, LookupError, TypeError):
                raise LogitdError(f"{self._shown} gave status {response.status_code}, and no reply of logitd") from None
            if code in ("overloaded", "aborted") and not self._closed.wait(_RETRY_SECONDS):
                continue
            # If the run's own adapter has been unloaded, no row is at fault.
            names_another_model = param == "model" and body and body.get("model") != self._choice.get("model")
            if response.status_code in (400, 413) or names_another_model:
                raise InvalidRequestError(message, param, code)
            if code == "engine_error":
                self._send("/health")  # It raises if the whole engine has failed.
                raise CallError(message)
            advice = "; give its key in LOGITD_API_KEY or --api-key" if response.status_code == 401 else ""
            raise LogitdError(f"{self._shown} says: {message}{advice}")
