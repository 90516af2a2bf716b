"""What /v1/responses answers. A whole response is the last event of its stream, so both are built in one way."""

import json
import re
import time
from bisect import bisect_right
from itertools import accumulate, count
from typing import TypeVar, cast

import numpy as np
import orjson

from logitd.encoding.document import Document
from logitd.encoding.logprobs import Json
from logitd.encoding.rows import TokenTable
from logitd.frontend.generation import Generation
from logitd.frontend.outputs import CompletionOutput
from logitd.server.failures import HttpError
from logitd.server.replies import GenerationReply, weight_versions
from logitd.server.responses.body import ResponsesBody
from logitd.server.responses.items import Call, Entries, Item, Message, Reasoning
from logitd.tokenization.chat.tokenizer import ChatTokenizer

AnyItem = TypeVar("AnyItem", bound=Item)

_OPENING_EVENTS = ("response.created", "response.in_progress")
_BLANK_LINE = orjson.Fragment(b"\n\n")


class ResponsesReply(GenerationReply):
    """Every token has one logprob entry: on the reasoning if it is part of that, else on the message or last call."""

    id_prefix = "resp"

    def __init__(
        self, generation: Generation, body: ResponsesBody, table: TokenTable, tokenizer: ChatTokenizer
    ) -> None:
        params = generation.params
        super().__init__(generation, body, params, table)
        self._settings = {**body.settings(), "temperature": params.temperature, "top_p": params.top_p}
        self._carries_reasoning = "reasoning.encrypted_content" in body.include
        self._token_bytes = tokenizer.token_bytes
        template = tokenizer.chat.choose(body.tools)
        self._reasoning_closer = template.reasoning_closer if template else ""

        self._events: list[Json] = []  # Not yet sent.
        self._numbers = count()
        self._items: list[Item] = []
        self._reasoning: Reasoning | None = None  # Each of these three is open.
        self._message: Message | None = None
        self._call: Call | None = None
        # The closing events repeat all logprobs, so the rows stay until then.
        self._ids: list[int] = []
        self._rows = bytearray()
        self._row_type: np.dtype[np.void]  # Known once there are rows.
        self._reasoning_tokens = 0
        self._reported_tokens = 0  # Those whose entries have been in an event.

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + len(self._rows)

    def sign(self, request_id: str, model: str) -> None:
        self.head.update(id=f"{self.id_prefix}_{request_id}", object="response")
        self.head.update(created_at=int(time.time()), model=model)

    def whole(self) -> Json:
        response: Json = self._new_events()[-1]["response"]
        return response

    def stream_events(self) -> Document:
        values: list[object] = []
        for event in self._new_events():
            event["sequence_number"] = next(self._numbers)
            values += [orjson.Fragment(f"event: {event['type']}\ndata: "), event, _BLANK_LINE]
        return Document(*values)

    def stream_ending(self, failure: HttpError | None) -> bytes:
        if failure is None:
            return b""
        # The schema has the error's fields at the top. OpenAI's SDK raises only if they are under `error`.
        error = failure.fields()
        event = {**error, "type": "error", "sequence_number": next(self._numbers), "error": error}
        return f"event: error\ndata: {json.dumps(event)}\n\n".encode()

    def _new_events(self) -> list[Json]:
        for output in self._read():
            if output.first:
                response = self._response("in_progress")
                self._events += [{"type": name, "response": response} for name in _OPENING_EVENTS]
            self._take(output)
            if output.finish_reason:
                self._finish(output)
        events, self._events = self._events, []
        return events

    def _take(self, output: CompletionOutput) -> None:
        self._ids += output.token_ids
        if output.logprobs is not None:
            self._rows += output.logprobs.rows.tobytes()
            self._row_type = output.logprobs.rows.dtype
        if output.reasoning:
            self._reasoning = self._reasoning or self._open(Reasoning(len(self._items), self._carries_reasoning))
            self._events.append(self._reasoning.extend(output.reasoning))
        if self._reasoning and (output.text or output.tool_calls or output.finish_reason):
            self._close_reasoning(self._reasoning, output)
        if output.text:
            self._extend_message(output.text)
        for call in output.tool_calls:
            if call.id and call.name:
                self._events += self._call.finish() if self._call else []
                self._call = self._open(Call(len(self._items), call.id, call.name))
            assert self._call
            self._events.append(self._call.extend(call.arguments))

    def _open(self, item: AnyItem) -> AnyItem:
        self._items.append(item)
        self._events += item.open()
        return item

    def _close_reasoning(self, reasoning: Reasoning, output: CompletionOutput) -> None:
        """Its tokens run through the closing tag and the white space after that."""
        self._reasoning = None
        if reasoning is not self._items[0]:  # gpt-oss may reason after it has spoken. The message has those tokens.
            self._events += reasoning.close("completed" if output.text or output.tool_calls else "incomplete")
            return
        pieces = [self._token_bytes[token] for token in self._ids]
        end = re.search(re.escape(self._reasoning_closer.encode()) + rb"\s*", b"".join(pieces))
        tokens = bisect_right([*accumulate(map(len, pieces))], end.end()) if end else len(pieces)
        self._reasoning_tokens = self._reported_tokens = tokens
        reasoning.logprobs = self._entries(0, tokens)
        self._events += reasoning.close("completed" if end else "incomplete")

    def _extend_message(self, text: str) -> None:
        self._message = self._message or self._open(Message(len(self._items)))
        self._events.append(self._message.extend(text) | {"logprobs": self._entries(self._reported_tokens)})
        self._reported_tokens = len(self._ids)

    def _finish(self, output: CompletionOutput) -> None:
        status = "completed" if output.finish_reason in ("stop", "tool_calls") else "incomplete"
        # Some tokens show no text, such as the end token. And a reply that says nothing is an empty message.
        unreported = self._reported_tokens < len(self._ids)
        if not self._items or (unreported and (self._message or not self._call)):
            self._extend_message("")
        if holder := self._message or self._call:
            holder.logprobs = self._entries(self._reasoning_tokens)
        self._events += self._message.close(status) if self._message else []
        self._events += self._call.finish() if self._call else []

        response = self._response(status) | {"output": [item.json() for item in self._items], "usage": self._usage()}
        if status == "incomplete":  # OpenAI has no reason for a reply that a pause aborted.
            response["incomplete_details"] = {"reason": "max_output_tokens"} if output.finish_reason == "length" else {}
        if self._with_ids:
            response.update(prompt_token_ids=self._prompt_ids(output), token_ids=self._ids)
        if self._weights_seen > 1:
            response["weight_versions"] = weight_versions(output)
        self._events.append({"type": f"response.{status}", "response": response})

    def _entries(self, start: int, end: int | None = None) -> Entries:
        if not self._rows:
            return []
        size = self._row_type.itemsize
        rows = np.frombuffer(self._rows[start * size : None if end is None else end * size], self._row_type)
        return cast(Entries, cast(Json, self._writer.chat(rows))["content"])

    def _response(self, status: str) -> Json:
        nothing = dict.fromkeys(["access_programs", "error", "incomplete_details", "previous_response_id", "usage"])
        stateless = {"background": False, "store": False, "truncation": "disabled"}
        return {**self.head, "status": status, **nothing, "output": [], **self._settings, **stateless}

    def _usage(self) -> Json:
        job = self.job
        return {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(self._ids),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": job.prompt_tokens + len(self._ids),
        }
