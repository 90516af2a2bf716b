"""The request log and trace.log. Neither ever gets a key or a logprob."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from typing import Any, TypeVar

from logitd.errors import StartupError
from logitd.server.bodies import GenerateBody
from logitd.server.replies import Reply
from logitd.server.settings import MIB, ServerSettings

T = TypeVar("T")

_LONGEST_TEXT, _MOST_TEXTS = 2048, 16  # At level 2.
# The control characters, line breaks and surrogates that `json.dumps` lets through.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Named one by one, so that no field that holds a caller's text is logged by accident.
_PARAMETERS = {
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"),
    *("n", "truncate_prompt_tokens", "ignore_eos", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprobs_mode", "logprobs_format", "echo", "return_entropy"),
    *("temp_scaled_logprobs", "top_p_normalized_logprobs", "include_logprobs_decode_token", "score_end_token"),
    *("thinking_token_budget", "return_sampling_mask", "return_routed_experts", "return_hidden_states"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens", "return_token_ids"),
}


class Logs:
    def __init__(self, settings: ServerSettings) -> None:
        self.level = settings.log_requests_level if settings.log_requests else None
        self._as_json = settings.log_requests_format == "json"
        self._requests = logging.StreamHandler(sys.stderr)
        self._trace = None
        if settings.log_dir:
            try:
                settings.log_dir.mkdir(parents=True, exist_ok=True)
                self._trace = RotatingFileHandler(settings.log_dir / "trace.log", "a", 64 * MIB, 4, "utf-8")
            except OSError as error:
                message = f"cannot write to {settings.log_dir}: {error.strerror}; choose another --log-dir"
                raise StartupError(message) from None

    def trace(self, event: str, request_id: str, at: float | None = None) -> None:
        if self._trace:
            _emit(self._trace, _json({"time": _stamp(at), "event": event, "request_id": request_id}))

    def record(self, event: str, fields: dict[str, Any]) -> None:
        if self.level is None:
            return
        if self._as_json:
            _emit(self._requests, _json({"time": _stamp(), "event": event, **fields}))
        else:
            pairs = (f"{name}={_json(value)}" for name, value in fields.items())
            _emit(self._requests, " ".join([_stamp(), event, *pairs]))

    def request_fields(self, reply: Reply) -> dict[str, Any]:
        """What both records say about a request. This decodes its prompts, so call it in a thread."""
        if self.level is None:
            return {}
        fields: dict[str, Any] = {"stream": reply.streamed, "prompt_tokens": reply.job.prompt_tokens}
        if self.level >= 1:
            params = reply.body.sampling_params if isinstance(reply.body, GenerateBody) else reply.body
            fields["params"] = {name: getattr(params, name) for name in sorted(params.model_fields_set & _PARAMETERS)}
        if self.level >= 2:
            fields["input"] = self._texts(reply.job.prompts, lambda prompt: prompt.text)
        return fields

    def result_fields(self, reply: Reply) -> dict[str, Any]:
        if self.level is None:
            return {}
        job = reply.job
        fields: dict[str, Any] = {"cached_tokens": job.cached_tokens, "completion_tokens": job.completion_tokens}
        if reply.texts:
            fields["finish_reasons"] = reply.finish_reasons
            if self.level >= 2:
                fields["output"] = self._texts(reply.texts, "".join)
        return fields

    def _texts(self, items: list[T], text_of: Callable[[T], str]) -> str | list[str]:
        cut, half = len(items) - _MOST_TEXTS, _MOST_TEXTS // 2
        if self.level == 3:
            texts = [text_of(item) for item in items]
        else:
            texts = [_shorten(text_of(item)) for item in (items[:half] + items[-half:] if cut > 0 else items)]
            if cut > 0:
                texts.insert(half, f"...[{cut} texts cut]...")
        return texts[0] if len(texts) == 1 else texts


def _shorten(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]} ...[{len(text) - _LONGEST_TEXT} characters cut]... {text[-half:]}"


def _json(value: object) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def _stamp(at: float | None = None) -> str:
    return datetime.fromtimestamp(at or time.time(), UTC).isoformat(timespec="milliseconds")


def _emit(handler: logging.Handler, line: str) -> None:
    handler.handle(logging.makeLogRecord({"msg": line}))
