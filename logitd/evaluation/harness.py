"""lm-eval's model interface. It cuts, joins and stops as lm-eval's `hf` back end does, so that the numbers compare."""

import math
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, Self

import lm_eval.models  # noqa: F401  lm-eval lists its own back ends only while it knows of no other.
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from pydantic import BaseModel, ConfigDict, Field
from tqdm import tqdm
from transformers import AutoTokenizer

from logitd.batch.commands.windows import Predictions, Window, predict, windows
from logitd.batch.models.base import Json
from logitd.batch.models.local import LocalModel
from logitd.batch.pipeline import Work, run_ahead
from logitd.engine.config import EngineConfig
from logitd.errors import InvalidRequestError, LogitdError, StartupError
from logitd.frontend.limits import Limits
from logitd.settings import split_settings

NAME = "logitd"
TOKENIZER_FILES = "tokenizer_files"  # --tokenizer, since `hf` means AutoTokenizer by the plain name.
_MAX_GEN_TOKS = 256


class HarnessOptions(BaseModel):
    """Those of `hf`'s --model_args that are not the engine's."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    add_bos_token: bool = True
    max_length: int | None = Field(default=None, ge=1)
    prefix_token_id: int | None = Field(default=None, ge=0)
    tokenizer: str | None = None
    enable_thinking: bool | None = None
    think_end_token: str | None = None
    chat_template_args: dict[str, Any] = {}


@register_model(NAME)
class Harness(TemplateLM):  # type: ignore[misc]
    def __init__(self, model: LocalModel, options: HarnessOptions) -> None:
        super().__init__()
        weakref.finalize(self, model.close)
        self._model, self._options = model, options
        self._own_tokenizer = model.frontend.tokenizer
        self.max_length = options.max_length or model.max_model_len
        if self.max_length > model.max_model_len:
            raise StartupError(f"max_length is above the model's context of {model.max_model_len} tokens")
        self._encode: Callable[..., list[int]] = model.tokenize
        if options.tokenizer:
            self._encode = AutoTokenizer.from_pretrained(options.tokenizer).encode
        self._encode = lru_cache(4)(self._encode)  # Each choice encodes its question again.
        self._prefix = model.detokenize(model.frontend.inputs.ids([self.prefix_token_id], "prefix_token_id"))
        # `hf` decodes a reply by itself, which drops its first space with a SentencePiece-style tokenizer.
        self._dropped = "" if model.detokenize(model.tokenize("a a")[-1:]).startswith(" ") else " "
        self._seed = int(np.random.get_state()[1][0])  # type: ignore[index]  # From lm-eval's --seed.

    @classmethod
    def create_from_arg_obj(cls, arguments: Json, _batching: object = None) -> Self:
        """lm-eval's batch size is left out, since the engine makes its own batches."""
        flags = {"generation_config": "auto"}  # The model's own penalties apply, as in `hf`.
        flags |= {"model" if name == "pretrained" else name: value for name, value in arguments.items()}
        flags.pop("trust_remote_code", None)  # It is meant for data sets too.
        files = flags.pop(TOKENIZER_FILES, None)
        config, limits, options = split_settings(flags, EngineConfig, Limits, HarnessOptions)
        return cls(LocalModel(config.model_copy(update={"tokenizer": files or config.tokenizer}), limits), options)

    @property
    def eot_token_id(self) -> int | None:
        return self._own_tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._model.prefix_id if self._options.prefix_token_id is None else self._options.prefix_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._own_tokenizer.digest

    def get_model_info(self) -> Json:
        return {"system_fingerprint": self._model.fingerprint}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise StartupError("--apply_chat_template takes no name here; give the template in --chat-template")
        return self._own_tokenizer.chat_template

    def apply_chat_template(self, chat_history: list[Json], add_generation_prompt: bool = True) -> str:
        thinking = self._options.model_dump(include={"enable_thinking"}, exclude_none=True)
        return self._own_tokenizer.chat.render(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            variables=self._options.chat_template_args | thinking,
        ).text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._options.add_bos_token and not string.startswith(self._prefix)
        return self._encode(string, add_special_tokens=add_special_tokens)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[Any]:
        """Unlike the base class's, this tokenises while the model runs."""
        return self._answer("loglikelihood", requests, self._likelihood, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[Any]:
        return self._answer("loglikelihood_rolling", requests, self._rolling, disable_tqdm)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[Any]:
        return self._answer("generate_until", requests, self._generation, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: object) -> list[Any]:
        """The base class demands it, though only its own `loglikelihood` calls it."""
        return [outcome for _, outcome in run_ahead(requests, lambda request: self._continuation(*request[1:]))]

    def _answer(self, kind: str, requests: list[Any], begin: Callable[..., Work], quiet: bool) -> list[Any]:
        """In the order of their texts, so that those which share a start meet in the cache."""
        answers: list[Any] = [None] * len(requests)
        order = sorted(range(len(requests)), key=lambda index: requests[index].args[0])
        outcomes = run_ahead(order, lambda index: begin(*requests[index].args))
        for index, outcome in tqdm(outcomes, f"Running {kind} requests", len(order), disable=quiet):
            request = requests[index]
            if isinstance(outcome, LogitdError):
                raise LogitdError(f"{request.task_name}, document {request.doc_id}: {outcome}")
            answers[index] = outcome
            self.cache_hook.add_partial(kind, request.args, outcome)
        return answers

    def _likelihood(self, context: str, continuation: str) -> Work:
        if context:
            return self._continuation(*self._encode_pair(context, continuation))
        ids = self.tok_encode(continuation, add_special_tokens=False)
        return self._continuation([self.prefix_token_id], ids[1:] if ids[:1] == [self.prefix_token_id] else ids)

    def _continuation(self, context: list[int], continuation: list[int]) -> Work:
        if not 0 < len(continuation) <= self.max_length:
            raise InvalidRequestError(f"its continuation has {len(continuation)} tokens, not 1 to {self.max_length}")
        ids = np.array((context or [self.prefix_token_id]) + continuation, np.int32)
        window = Window(max(0, len(ids) - 1 - self.max_length), len(ids) - len(continuation), len(ids))
        return Work(predict(self._model, ids, window), _summed)

    def _rolling(self, text: str) -> Work:
        ids = np.array([self.prefix_token_id, *self.tok_encode(text)], np.int32)
        calls = (call for window in windows(len(ids), self.max_length) for call in predict(self._model, ids, window))
        return Work(calls, lambda parts: _summed(parts)[0])

    def _generation(self, context: str, settings: Json) -> Work:
        fields = dict(normalize_gen_kwargs(settings, _MAX_GEN_TOKS))
        del fields["do_sample"]  # It is in the temperature now.
        if fields.pop("num_beams", 1) != 1:
            raise InvalidRequestError("beam search is not supported")
        stops, budget = [stop for stop in fields.pop("until") if stop], fields.pop("max_gen_toks")
        if budget >= self.max_length:
            raise InvalidRequestError(f"max_gen_toks is {budget}, which fills the context of {self.max_length} tokens")
        self._seed += 1  # Repeats of one request must differ.
        fields = {"seed": self._seed, **fields, "max_tokens": budget}
        if not (think_end := self._options.think_end_token):  # Otherwise the stops count only after the reasoning.
            fields["stop"] = stops
        call = self._model.complete(self.tok_encode(context)[budget - self.max_length :], fields)
        cut = partial(postprocess_generated_text, stop=stops, think_end_token=think_end)
        return Work([call], lambda choices: cut(next(choices)["text"].removeprefix(self._dropped)))


def _summed(parts: Iterator[Predictions]) -> tuple[float, bool]:
    pairs = [(part.logprobs.sum(dtype=np.float64), part.is_greedy) for part in parts]
    return math.fsum(logprob for logprob, _ in pairs), all(greedy for _, greedy in pairs)
