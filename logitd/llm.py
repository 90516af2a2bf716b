"""The engine in this process, with no server."""

import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload

from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from logitd.engine.config import EngineConfig
from logitd.engine.engine import Engine
from logitd.engine.models.peft import base_weights_of, is_peft_model, tensors_of
from logitd.engine.request import DEFAULT_ADAPTER
from logitd.engine.sleep import TAGS, Tag
from logitd.engine.weights import WeightSource
from logitd.errors import EngineError, InvalidRequestError
from logitd.frontend.dispatch import BlockingDispatcher
from logitd.frontend.frontend import Frontend
from logitd.frontend.generation import Generation
from logitd.frontend.inputs import split_prompts
from logitd.frontend.job import Job
from logitd.frontend.limits import Limits
from logitd.frontend.outputs import CompletionOutput, RequestOutput, ScoreOutput
from logitd.frontend.params import ChatOptions, SamplingParams
from logitd.frontend.score_params import ScoreParams
from logitd.settings import split_settings

J = TypeVar("J", bound=Job)
Params = SamplingParams | Sequence[SamplingParams] | None
Prompt = str | Sequence[int] | Mapping[str, Any]
Prompts = Prompt | Sequence[Prompt]
Conversation = Sequence[Mapping[str, Any]]
Weights = str | os.PathLike[str] | Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Stream = Generator[RequestOutput, None, None]

_COMPILED = "_orig_mod."  # What torch.compile puts into the names of a model's tensors.


class LLM:
    """A loaded model. The keywords are the engine's and the limits' flags of `logitd serve`.

    Its methods may be called from several threads at once, and their work is batched together.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        flags = flags if model is None else {"model": os.fspath(model), **flags}
        config, limits = split_settings(flags, EngineConfig, Limits)
        if "max_logprob_entries" not in flags:  # Results are arrays here, whatever their format.
            limits = limits.model_copy(update={"max_logprob_entries": limits.max_packed_logprob_entries})
        self._engine = Engine(config)
        self._close = weakref.finalize(self, self._engine.close)
        try:
            self._frontend = Frontend(self._engine, config, limits)
        except BaseException:
            self.close()  # A notebook keeps the traceback, and with it this object and the device's memory.
            raise
        self.tokenizer = self._frontend.tokenizer

    @overload
    def generate(
        self, prompts: Prompts, sampling_params: Params = ..., *, use_tqdm: bool = ..., stream: Literal[False] = ...
    ) -> list[RequestOutput]: ...
    @overload
    def generate(
        self, prompts: Prompts, sampling_params: Params = ..., *, use_tqdm: bool = ..., stream: Literal[True]
    ) -> Stream: ...
    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = True, stream: bool = False
    ) -> list[RequestOutput] | Stream:
        """Continue a text or a list of ids, or many. Results are in input order; a stream yields deltas instead."""
        inputs = _each_prompt(prompts)
        params = _one_each(sampling_params, len(inputs))
        jobs = self._prepare(len(inputs), lambda i: self._frontend.complete([inputs[i]], params[i]))
        return self._generate(jobs, inputs, use_tqdm, stream)

    @overload
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = ...,
        *,
        use_tqdm: bool = ...,
        stream: Literal[False] = ...,
        **options: Any,
    ) -> list[RequestOutput]: ...
    @overload
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = ...,
        *,
        use_tqdm: bool = ...,
        stream: Literal[True],
        **options: Any,
    ) -> Stream: ...
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        stream: bool = False,
        **options: Any,
    ) -> list[RequestOutput] | Stream:
        """Answer a conversation, or many. `options` are `tools`, `chat_template_kwargs` and the like."""
        many = isinstance(messages, Sequence) and all(isinstance(entry, list | tuple) for entry in messages)
        inputs: Sequence[Any] = messages if many and not isinstance(messages, str) else [messages]
        params, chat_options = _one_each(sampling_params, len(inputs)), ChatOptions(**options)
        jobs = self._prepare(len(inputs), lambda i: self._frontend.chat(inputs[i], params[i], chat_options))
        return self._generate(jobs, inputs, use_tqdm, stream)

    @overload
    def score(
        self, *, items: Sequence[Mapping[str, Any]], use_tqdm: bool = ..., **fields: Any
    ) -> list[ScoreOutput]: ...
    @overload
    def score(
        self,
        context: str | Sequence[int] | None = ...,
        continuations: Sequence[str | Sequence[int]] = ...,
        *,
        items: None = ...,
        **fields: Any,
    ) -> ScoreOutput: ...
    def score(
        self,
        context: str | Sequence[int] | None = None,
        continuations: Sequence[str | Sequence[int]] | None = None,
        *,
        items: Sequence[Mapping[str, Any]] | None = None,
        use_tqdm: bool = True,
        **fields: Any,
    ) -> ScoreOutput | list[ScoreOutput]:
        """Score continuations of a context, the assistant's turns in `messages`, or each of `items`.

        The fields are those of `/v1/logprobs`.
        """
        fields |= {"context": context, "continuations": continuations, "items": items}
        request = ScoreParams(**fields)
        del fields["items"]
        if items is None:
            jobs = self._prepare(1, lambda _: self._frontend.score(request))
        elif isinstance(items, Sequence) and all(isinstance(item, Mapping) for item in items):
            # A job each, so that the limits on one request do not bound the list.
            jobs = self._prepare(len(items), lambda i: self._frontend.score(ScoreParams(**{**fields, **items[i]})))
        else:
            raise InvalidRequestError("items must be a list of dicts", "items")
        self._finish(jobs, use_tqdm and items is not None)
        results = [output for job in jobs for output in job.read()]
        return results[0] if items is None else results

    def update_weights(
        self, weights: Weights, *, weight_version: int | None = None, subset: bool = False, copy: bool = True
    ) -> None:
        """Take a safetensors folder, a model, or tensors by name. Running work ends first; all or nothing changes.

        With `subset`, the other tensors stay. Of a PEFT model only the adapter is taken, under the name "default".
        `copy=False` saves time and memory, if no other thread changes the tensors during this call.
        """
        if is_peft_model(weights):
            if self._engine.sleep_state.weights_lost:
                self.update_weights(base_weights_of(weights))
            self.load_lora_adapter(DEFAULT_ADAPTER, weights, weight_version=weight_version)
            return
        source, version = _weight_source(weights), _version(weight_version)
        change = self._engine.update_weights(source, version=version, subset=subset, copy=copy).result()
        if change.warning:
            warnings.warn(change.warning, RuntimeWarning, stacklevel=2)

    def load_lora_adapter(self, lora_name: str, adapter: Any, *, weight_version: int | None = None) -> None:
        """Load or replace an adapter, from a PEFT folder or a PEFT model. A request names it in `model`."""
        self._frontend.models.check_adapter_name(lora_name)
        if not (is_peft_model(adapter) or isinstance(adapter, str | os.PathLike)):
            raise InvalidRequestError("adapter must be a PEFT folder or a PEFT model", "adapter")
        source = tensors_of(adapter) if is_peft_model(adapter) else Path(adapter)
        self._engine.load_adapter(lora_name, source, version=_version(weight_version)).result()

    def unload_lora_adapter(self, lora_name: str) -> None:
        self._frontend.models.check_adapter_name(lora_name)
        self._engine.unload_adapter(lora_name).result()

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        """Give the device's memory back, once running work has ended. After level 2, all weights must be updated."""
        if level not in (1, 2):
            raise InvalidRequestError("level must be 1 or 2", "level")
        self._engine.sleep(level).result()

    def wake_up(self, tags: Sequence[Tag] | None = None) -> None:
        """Take the memory again: that of "weights", of "kv_cache", or by default of both."""
        if tags is not None and not (tags and set(tags) <= set(TAGS)):
            raise InvalidRequestError('tags must be a list of "weights", "kv_cache" or both', "tags")
        self._engine.wake_up(tags or TAGS).result()

    def is_sleeping(self) -> bool:
        return bool(self._engine.sleep_state.asleep)

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache().result()

    def close(self) -> None:
        """Stop the engine. Dropping the last reference does the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, count: int, make: Callable[[int], J]) -> list[J]:
        """Check every input before any runs, so that a mistake late in a list costs no work."""
        if not self._close.alive:
            raise EngineError("this LLM is closed")
        self._engine.check_usable()
        jobs = []
        for index in range(count):
            try:
                jobs.append(make(index))
            except InvalidRequestError as error:
                if count == 1:
                    raise
                raise InvalidRequestError(f"input {index}: {error}", error.param, error.code) from None
        return jobs

    def _progress(self, jobs: Sequence[Job], use_tqdm: bool) -> Generator[int, None, None]:
        """Run the jobs, and yield the index of one whenever it has news."""
        with (
            BlockingDispatcher(self._engine) as dispatcher,
            tqdm(total=len(jobs), unit="input", disable=not use_tqdm) as bar,
        ):
            indices = {job: index for index, job in enumerate(jobs)}
            for job in jobs:
                dispatcher.start(job)
            while dispatcher.running:
                for job in dispatcher.wait():
                    if job.done:
                        bar.update()
                    yield indices[job]

    def _finish(self, jobs: Sequence[Job], use_tqdm: bool) -> None:
        with closing(self._progress(jobs, use_tqdm)) as progress:
            for index in progress:
                jobs[index].raise_failure()

    def _generate(
        self, jobs: list[Generation], inputs: Sequence[Any], use_tqdm: bool, stream: bool
    ) -> list[RequestOutput] | Stream:
        if stream:
            return self._stream(jobs, inputs, use_tqdm)
        self._finish(jobs, use_tqdm)
        return [_request_output(index, inputs[index], job, job.read()) for index, job in enumerate(jobs)]

    def _stream(self, jobs: list[Generation], inputs: Sequence[Any], use_tqdm: bool) -> Stream:
        with closing(self._progress(jobs, use_tqdm)) as progress:
            for index in progress:
                if outputs := jobs[index].read():
                    yield _request_output(index, inputs[index], jobs[index], outputs)


def _weight_source(weights: Any) -> WeightSource:
    if isinstance(weights, str | os.PathLike):
        return Path(weights)
    try:
        tensors = weights.state_dict() if isinstance(weights, Module) else dict(weights)
        return {name.replace(_COMPILED, ""): tensor for name, tensor in tensors.items()}
    except (AttributeError, TypeError, ValueError):
        message = "weights must be a folder, a model, a dict of tensors, or pairs of a name and a tensor"
        raise InvalidRequestError(message, "weights") from None


def _version(number: Any) -> int | None:
    if number is not None and (type(number) is not int or not 0 <= number < 2**63):
        raise InvalidRequestError("weight_version must be a whole number, from 0 up", "weight_version")
    return number


def _request_output(index: int, given: Any, job: Generation, outputs: list[CompletionOutput]) -> RequestOutput:
    prompt_logprobs = job.prompt_logprobs(outputs[0]) if outputs[0].index == 0 else None
    text = given if isinstance(given, str) else None
    return RequestOutput(index, text, job.prompts[0].token_ids, prompt_logprobs, outputs, job.done, job.cached_tokens)


def _each_prompt(prompts: Any) -> list[Any]:
    """Code written for vLLM wraps ids as {"prompt_token_ids": ids}, and text as {"prompt": text}."""

    def unwrap(prompt: Any) -> Any:
        known = isinstance(prompt, Mapping) and list(prompt) in (["prompt"], ["prompt_token_ids"])
        return next(iter(prompt.values())) if known else prompt

    prompts = list(map(unwrap, prompts)) if isinstance(prompts, list | tuple) else unwrap(prompts)
    return [] if isinstance(prompts, list) and not prompts else split_prompts(prompts, "prompts")


def _one_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(entry, SamplingParams) for entry in params):
        raise InvalidRequestError("sampling_params must be a SamplingParams or a list of them", "sampling_params")
    if len(params) != count:
        raise InvalidRequestError(f"sampling_params has {len(params)} entries for {count} inputs", "sampling_params")
    return params
