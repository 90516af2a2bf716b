"""What each inference route answers, whole or as stream chunks."""

import time
from abc import ABC, abstractmethod
from typing import ClassVar

from logitd.encoding.document import Document
from logitd.encoding.logprobs import Json, LogprobWriter
from logitd.encoding.rows import TokenTable
from logitd.encoding.scoring import score_reply, usage
from logitd.engine.scores import ScoreRows
from logitd.frontend.generation import Generation
from logitd.frontend.job import Job
from logitd.frontend.open_params import Body
from logitd.frontend.outputs import CompletionOutput, Logprobs
from logitd.frontend.params import GenerationParams
from logitd.frontend.scoring import Scoring
from logitd.server.bodies import StreamableBody
from logitd.server.failures import HttpError

_REPEATED_TOKEN_BYTES = 40


class Reply(ABC):
    """Reads one job. The values that it returns are for `Document`, and still hold arrays."""

    id_prefix: ClassVar[str]
    streamed = False

    def __init__(self, job: Job, body: Body) -> None:
        self.job = job
        self.body = body
        self.head: Json = {}  # What every chunk starts with.
        self._repeated_tokens = 0  # Of prompts, as the reply's choices spell them out again.
        # For the request log, per choice.
        self.texts: list[list[str]] = []
        self.finish_reasons: list[str | None] = []

    @property
    def held_bytes(self) -> int:
        return self.job.held_bytes + self._repeated_tokens * _REPEATED_TOKEN_BYTES

    def sign(self, request_id: str, model: str) -> None:
        self.head.update(id=f"{self.id_prefix}-{request_id}", created=int(time.time()), model=model)

    @abstractmethod
    def whole(self) -> Json: ...


class ScoreReply(Reply):
    id_prefix = "logprobs"

    def __init__(self, scoring: Scoring, body: Body, table: TokenTable) -> None:
        super().__init__(scoring, body)
        self._scoring, self._table = scoring, table

    def whole(self) -> Json:
        self.head["system_fingerprint"] = self.job.fingerprint
        return {**self.head, "object": "logprobs", **score_reply(self._scoring, self._table)}


class GenerationReply(Reply):
    def __init__(
        self, generation: Generation, body: StreamableBody, params: GenerationParams, table: TokenTable
    ) -> None:
        super().__init__(generation, body)
        self.streamed = body.stream
        self.texts = [[] for _ in range(generation.n_choices)]
        self.finish_reasons = [None] * generation.n_choices
        self._generation = generation
        self._with_ids: bool = getattr(body, "return_token_ids", False)
        self._writer = LogprobWriter(
            table,
            packed=params.packed,
            decode=params.include_logprobs_decode_token,
            ids_as_tokens=getattr(body, "return_tokens_as_token_ids", False),
            with_ids=self._with_ids,
            entropy=params.return_entropy,
        )
        if params.echo or self._with_ids:
            self._repeated_tokens = generation.prompt_tokens * params.n
        self._weights_seen = 0

    @abstractmethod
    def stream_events(self) -> Document:
        """Return the events for all that is new since the last call."""

    @abstractmethod
    def stream_ending(self, failure: HttpError | None) -> bytes:
        """Return a stream's last bytes."""

    def _read(self) -> list[CompletionOutput]:
        outputs = self._generation.read()
        if self._weights_seen != (seen := len(self.job.weights)):
            self._weights_seen, self.head["system_fingerprint"] = seen, self.job.fingerprint
        for output in outputs:
            texts = self.texts[output.index]
            texts.append(output.reasoning + output.text)
            texts += [(call.name or "") + call.arguments for call in output.tool_calls]
            self.finish_reasons[output.index] = output.finish_reason
        return outputs

    def _prompt_ids(self, output: CompletionOutput) -> list[int]:
        return self._generation.prompt_of(output).token_ids


class ChoicesReply(GenerationReply):
    """A reply with a list of `choices`, which a stream sends in chunks of the same shape."""

    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(
        self, generation: Generation, body: StreamableBody, params: GenerationParams, table: TokenTable
    ) -> None:
        super().__init__(generation, body, params, table)
        self.head["object"] = self.chunk_name if body.stream else self.object_name
        self._options = body.stream_options
        self._replays = generation.reporting.replay.spec is not generation.reporting.generated
        self._tokens = 0
        self._unfinished = generation.n_choices

    def whole(self) -> Json:
        outputs = self._read()
        tokens = sum(len(output.token_ids) for output in outputs)
        return {**self.head, **self._whole(outputs), "usage": usage(self.job, tokens)}

    def stream_events(self) -> Document:
        chunks = []
        for output in self._read():
            self._tokens += len(output.token_ids)
            self._unfinished -= bool(output.finish_reason)
            for fields in self._chunks(output):
                chunk = {**self.head, **fields}
                if self._options.continuous_usage_stats:
                    chunk["usage"] = usage(self.job, self._tokens)
                elif self._options.include_usage:
                    chunk["usage"] = None
                chunks.append(chunk)
            if not self._unfinished and self._options.include_usage:
                chunks.append({**self.head, "choices": [], "usage": usage(self.job, self._tokens)})
        return Document(*chunks, prefix=b"data: ", suffix=b"\n\n")

    def stream_ending(self, failure: HttpError | None) -> bytes:
        return (b"data: %b\n\n" % failure.json() if failure else b"") + b"data: [DONE]\n\n"

    @abstractmethod
    def _whole(self, outputs: list[CompletionOutput]) -> Json: ...

    @abstractmethod
    def _chunks(self, output: CompletionOutput) -> list[Json]: ...

    def _prompt_logprobs(self, output: CompletionOutput) -> object:
        return self._writer.prompt(_rows(self._generation.prompt_logprobs(output)))

    def _choice(self, output: CompletionOutput, **fields: object) -> Json:
        fields.update(index=output.index, finish_reason=output.finish_reason, stop_reason=output.stop_reason)
        if self._replays:
            fields |= self._writer.replay(output)
        if output.finish_reason and self._weights_seen > 1:
            fields["weight_versions"] = weight_versions(output)
        return fields


def _rows(logprobs: Logprobs | None) -> ScoreRows | None:
    return None if logprobs is None else logprobs.rows


def weight_versions(output: CompletionOutput) -> list[Json]:
    return [{"first_token": first, "version": version} for first, version in output.weight_versions]


def _empty_choice(output: CompletionOutput, **fields: object) -> Json:
    return {"index": output.index, "logprobs": None, "finish_reason": None, "stop_reason": None, **fields}


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    def _whole(self, outputs: list[CompletionOutput]) -> Json:
        return {"choices": [self._tokens_of(output) | self._prompt_of(output) for output in outputs]}

    def _chunks(self, output: CompletionOutput) -> list[Json]:
        choice = self._tokens_of(output)
        if not output.first:
            return [{"choices": [choice]}]
        if not self._with_ids:
            return [{"choices": [choice | self._prompt_of(output)]}]
        opening = _empty_choice(output, text="", token_ids=[], completion_token_ids=None, **self._prompt_of(output))
        return [{"choices": [opening]}, {"choices": [choice]}]

    def _tokens_of(self, output: CompletionOutput) -> Json:
        logprobs = self._writer.completion(_rows(output.logprobs), output.text_offsets)
        choice = self._choice(output, text=output.text, logprobs=logprobs, prompt_logprobs=None)
        if self._with_ids:
            choice.update(prompt_token_ids=None, token_ids=output.token_ids, completion_token_ids=output.token_ids)
        return choice

    def _prompt_of(self, output: CompletionOutput) -> Json:
        fields: Json = {"prompt_logprobs": self._prompt_logprobs(output)}
        if self._with_ids:
            fields["prompt_token_ids"] = self._prompt_ids(output)
        return fields


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    object_name, chunk_name = "chat.completion", "chat.completion.chunk"

    def _whole(self, outputs: list[CompletionOutput]) -> Json:
        prompt_ids = {"prompt_token_ids": self._prompt_ids(outputs[0])} if self._with_ids else {}
        prompt_logprobs = self._prompt_logprobs(outputs[0])
        choices = []
        for output in outputs:
            content = None if output.tool_calls else ""
            message = {"role": "assistant", "content": content, "refusal": None, **self._said(output), **prompt_ids}
            choices.append({**self._tokens_of(output, "message", message), "prompt_logprobs": prompt_logprobs})
        return {"choices": choices, "prompt_logprobs": prompt_logprobs, **prompt_ids}

    def _chunks(self, output: CompletionOutput) -> list[Json]:
        chunks = [self._role_chunk(output)] if output.first else []
        delta = self._said(output)
        # The OpenAI SDK's stream helper misses a call that opens in the finishing chunk.
        if output.finish_reason and any(call.id for call in output.tool_calls):
            chunks.append({"choices": [_empty_choice(output, delta=delta)]})
            delta = {}
        if delta or output.token_ids or output.finish_reason:
            chunks.append({"choices": [self._tokens_of(output, "delta", delta)]})
        return chunks

    def _role_chunk(self, output: CompletionOutput) -> Json:
        delta: Json = {"role": "assistant", "content": "", "refusal": None}
        choice = _empty_choice(output, delta=delta)
        chunk: Json = {"choices": [choice]}
        if (prompt_logprobs := self._prompt_logprobs(output)) is not None:
            choice["prompt_logprobs"] = prompt_logprobs
        if self._with_ids:
            delta["prompt_token_ids"] = self._prompt_ids(output)
            if output.index == 0:
                chunk["prompt_token_ids"] = self._prompt_ids(output)
        return chunk

    def _tokens_of(self, output: CompletionOutput, name: str, message: Json) -> Json:
        choice = self._choice(output, logprobs=self._writer.chat(_rows(output.logprobs)))
        choice[name] = message
        if self._with_ids:
            choice["token_ids"] = message["completion_token_ids"] = output.token_ids
        return choice

    def _said(self, output: CompletionOutput) -> Json:
        said: Json = {"content": output.text} if output.text else {}
        if output.reasoning:
            said["reasoning_content"] = said["reasoning"] = output.reasoning
        for call in output.tool_calls:
            fields: Json = {"index": call.index} if self.streamed else {}
            if call.id:
                fields.update(id=call.id, type="function", function={"name": call.name, "arguments": call.arguments})
            else:
                fields["function"] = {"arguments": call.arguments}
            said.setdefault("tool_calls", []).append(fields)
        return said


class GenerateReply(ChoicesReply):
    """Ids in and ids out, for training loops."""

    id_prefix = "generate"
    object_name, chunk_name = "generate", "generate.chunk"

    def sign(self, request_id: str, model: str) -> None:
        super().sign(request_id, model)
        self.head["request_id"] = getattr(self.body, "request_id", None) or request_id

    def _whole(self, outputs: list[CompletionOutput]) -> Json:
        choices = []
        for output in outputs:
            logprobs = self._writer.generated(
                _rows(output.logprobs), self._generation.reporting.selected_ids is not None
            )
            choices.append(self._choice(output, token_ids=output.token_ids, logprobs=logprobs))
            if output.finish_reason:
                choices[-1]["weight_versions"] = weight_versions(output)
        prompt_ids = {"prompt_token_ids": self._prompt_ids(outputs[0])} if self._with_ids and outputs[0].first else {}
        return {"choices": choices, "prompt_logprobs": self._prompt_logprobs(outputs[0]), **prompt_ids}

    def _chunks(self, output: CompletionOutput) -> list[Json]:
        return [self._whole([output])]
