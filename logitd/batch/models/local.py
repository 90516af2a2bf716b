"""A model in this process."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from logitd.batch.models.base import Call, CallError, Json, Model
from logitd.encoding.rows import TokenTable
from logitd.encoding.scoring import score_reply
from logitd.engine.config import EngineConfig
from logitd.engine.engine import Engine
from logitd.engine.request import DEFAULT_ADAPTER
from logitd.errors import EngineError, InvalidRequestError, StartupError
from logitd.frontend.dispatch import BlockingDispatcher
from logitd.frontend.frontend import Frontend
from logitd.frontend.job import Job
from logitd.frontend.limits import Limits
from logitd.frontend.open_params import ScoreBody
from logitd.frontend.params import SamplingParams
from logitd.frontend.scoring import Scoring

_ARRAYS = ("token_ids", "logprobs", "ranks", "top_token_ids", "top_logprobs", "entropy")
_RESULT_FIELDS = ("logprob", "probability", "is_greedy", "tokens", "selected_logprobs", "loss_mask", *_ARRAYS)
_TOKENS_PER_PRIORITY = 8192
_LEAST_KEPT_TOKENS = 1 << 15


class LocalModel(Model):
    def __init__(self, config: EngineConfig, limits: Limits, *, forgets: bool = True) -> None:
        """Unless it `forgets`, the cache fills up, which takes gigabytes and only serves rows that lie far apart."""
        if any(module.partition("=")[0] != DEFAULT_ADAPTER for module in config.lora_modules):
            raise StartupError(
                "--lora-modules names an adapter that this command would never use; "
                f"give the adapter as the model, or name it {DEFAULT_ADAPTER}"
            )
        with ExitStack() as stack:
            self._engine = Engine(config)
            stack.callback(self._engine.close)
            self.frontend = Frontend(self._engine, config, limits)
            self._dispatcher = stack.enter_context(BlockingDispatcher(self._engine))
            gc.freeze()  # A full collection would otherwise walk every object of torch, with the engine stopped.
            stack.callback(gc.unfreeze)
            self._stack = stack.pop_all()
        self._tokenizer = tokenizer = self.frontend.tokenizer
        self.name, self.fingerprint = config.model, self.frontend.fingerprint()
        self.max_model_len = self._engine.max_model_len
        self.bos_token, self.eos_token = tokenizer.bos_token, tokenizer.eos_token
        self._forgets = forgets
        self._started_tokens = self._longest = 0

    def reply(self, request: Json) -> Call:
        job = self._scoring(request)
        return self._start(job, lambda: score_reply(job, self._table))

    def score(self, request: Json) -> Call:
        def items() -> list[Json]:
            return [
                {"context_tokens": item.context_tokens, "results": [_fields(r, _RESULT_FIELDS) for r in item.results]}
                for item in job.read()
            ]

        job = self._scoring(request)
        return self._start(job, items)

    def complete(self, ids: list[int], fields: Json) -> Call:
        def choice() -> Json:
            [output] = job.read()
            return {"text": output.text, "logprobs": output.logprobs and _fields(output.logprobs, _ARRAYS)}

        job = self.frontend.complete([ids], SamplingParams(**self._priority() | fields))
        return self._start(job, choice)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def _table(self) -> TokenTable:
        return TokenTable(self._tokenizer.token_strings, self._tokenizer.token_bytes)

    def _priority(self) -> Json:
        """Earlier calls go first. Long ones would otherwise take turns, and all end late, with the cache full."""
        return {"priority": self._started_tokens // _TOKENS_PER_PRIORITY}

    def _scoring(self, request: Json) -> Scoring:
        body = ScoreBody(**self._priority() | request)
        body.log_unknown_fields()
        if body.model not in (None, "", DEFAULT_ADAPTER, self.name):  # An output has one fingerprint.
            raise InvalidRequestError(f"model is {body.model!r:.200}, but --model is {self.name!r}", "model")
        return self.frontend.score(body.model_copy(update={"model": None}))

    def _start(self, job: Job, read: Callable[[], Any]) -> Call:
        def result() -> Any:
            while not job.done:
                self._dispatcher.wait()
                self._forget()
            try:
                return read()
            except EngineError as error:
                if self._engine.failure:  # No fault of this row's, so a later run must score it.
                    raise
                raise CallError(str(error)) from None

        self._dispatcher.start(job)
        self._started_tokens += job.prompt_tokens
        self._longest = max(self._longest, *(len(prompt.ids) for prompt in job.prompts))
        return Call.sized(result, job.prompt_tokens, job.held_bytes)

    def _forget(self) -> None:
        """What rows share is computed again afterwards, which costs at most a sixteenth of the work."""
        if self._forgets and self._engine.stats().cached_slots > max(_LEAST_KEPT_TOKENS, 16 * self._longest):
            self._engine.reset_prefix_cache().result()


def _fields(result: object, names: tuple[str, ...]) -> Json:
    return {name: getattr(result, name) for name in names}
