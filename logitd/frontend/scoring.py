"""Scoring continuations of a context, with nothing generated."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, SkipValidation, model_validator

from logitd.engine.scores import ScoreRows, ScoreSpec
from logitd.engine.task import Task
from logitd.errors import EngineError, InvalidRequestError
from logitd.frontend.fields import Count, Messages, TextOrIds, defaults_of
from logitd.frontend.inputs import as_list
from logitd.frontend.job import Job, Prompt
from logitd.frontend.limits import check_logprobs_enabled
from logitd.frontend.params import MAX_TEMPERATURE, MIN_TEMPERATURE, ChatOptions, CommonOptions, SamplingParams
from logitd.frontend.reporting import count_spec, width
from logitd.frontend.unsupported import UNSUPPORTED
from logitd.tokenization.encoder import Branch

if TYPE_CHECKING:
    from logitd.frontend.frontend import Frontend

# Those that would change the scores or the reply, if they applied.
_GENERATION_FIELDS = {"stream": False} | defaults_of(
    SamplingParams,
    *("logprobs", "prompt_logprobs", "logprobs_mode", "top_p_normalized_logprobs", "truncate_prompt_tokens"),
    *("allowed_token_ids", "bad_words", "logit_bias"),
)


class ScoreItem(ChatOptions):
    """A context and its continuations."""

    context: TextOrIds | None = None
    messages: Messages | None = None
    continuations: SkipValidation[list[str | list[int]] | None] = None
    logprob_token_ids: SkipValidation[list[int] | list[list[list[int]]] | None] = Field(
        default=None, description="one list for all positions, or per continuation one list per position"
    )


class ScoreRequest(ScoreItem, CommonOptions):
    items: SkipValidation[list[ScoreItem] | None] = Field(default=None, description="in place of one context")
    score_end_token: bool = False
    top_logprobs: Count | None = None
    temperature: float = Field(default=1.0, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self.refuse_extra(_GENERATION_FIELDS, "is for generating, and does not apply to scoring")
        if self.items is not None and (beside := self.model_fields_set & {"context", "messages", "continuations"}):
            raise InvalidRequestError(f"items cannot be sent with {min(beside)}", "items")
        return self


class _ListedItem(ScoreItem):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_misplaced(self) -> Self:
        self.refuse_extra(_GENERATION_FIELDS | dict.fromkeys(ScoreRequest.model_fields), "cannot be set for one item")
        self.refuse_extra(UNSUPPORTED, "is not supported")
        return self


@dataclass(slots=True)
class Continuation:
    logprob: float  # The sum over the rows that have a prediction.
    probability: float  # Among the continuations of its item.
    is_greedy: bool
    rows: ScoreRows


@dataclass(slots=True)
class ScoredItem:
    context_tokens: int  # With 0, each continuation's first row is blank.
    results: list[Continuation]


class Scoring(Job):
    def __init__(self, frontend: "Frontend", request: ScoreRequest) -> None:
        super().__init__(frontend.engine)
        self.request = request
        self._frontend = frontend
        self._inputs = frontend.inputs
        self._items: list[list[Task]] = []
        if request.top_logprobs is None:
            check_logprobs_enabled("continuations", frontend.config)
        spec = count_spec(
            request.top_logprobs or 0, "top_logprobs", request.packed, frontend.config, frontend.engine.vocab_size
        )
        spec = replace(spec, entropy=request.return_entropy, temperature=request.temperature)
        if request.items is None:
            self._add_item(request, spec)
            return
        items = as_list(request.items, "items", "a list of objects")
        frontend.limits.check("max_prompts", len(items), "items", "items")
        if not items or not all(isinstance(item, dict) for item in items):
            raise InvalidRequestError("items must be a list of at least one object", "items")
        for index, fields in enumerate(items):
            try:
                item = _ListedItem(**fields)
                own = {name: getattr(item, name) for name in item.model_fields_set & ScoreItem.model_fields.keys()}
                self._add_item(request.model_copy(update=own), spec)
            except InvalidRequestError as error:
                where = f"items[{index}]"
                raise InvalidRequestError(f"{where}: {error}", f"{where}.{error.param}", error.code) from None

    def read(self) -> list[ScoredItem]:
        """Return one result per item. The job must be `done`."""
        self.raise_failure()
        if any(updates[-1].finish_reason == "abort" for updates in self._unread.values()):
            raise EngineError("scoring was aborted before it finished")
        return [_summarize(tasks) for tasks in self._items]

    def _add_item(self, item: ScoreRequest, spec: ScoreSpec) -> None:
        limits = self._frontend.limits
        continuations = as_list(item.continuations, "continuations", "a list of texts or of id lists")
        if not continuations:
            raise InvalidRequestError("continuations cannot be empty", "continuations")
        limits.check("max_choices", len(self.tasks) + len(continuations), "continuations", "continuations")
        start, sequences = self._encode(item, continuations)
        lengths = [len(ids) - start for ids in sequences]
        chosen = self._chosen_ids(item.logprob_token_ids, lengths)
        spec = replace(spec, selected=max((len(ids) for positions in chosen for ids in positions), default=0))
        self.entries += sum(lengths) * width(spec)
        limits.check_entries(self.entries, item.packed, "top_logprobs" if spec.k else "logprob_token_ids")
        self._items.append(
            [
                self.add_task(
                    Prompt(ids, self._frontend.tokenizer.decode),
                    cache_salt=item.cache_salt,
                    prompt_scores=spec,
                    score_from=start,
                    prompt_selected_ids=_padded(chosen[i], lengths[i], spec.selected) if spec.selected else None,
                )
                for i, ids in enumerate(sequences)
            ]
        )

    def _encode(self, item: ScoreRequest, continuations: list[Any]) -> tuple[int, list[list[int]]]:
        """Return the first position to score, and each continuation's ids with the context before them."""
        field = "continuations"
        length = self._inputs.length(field)
        context, texts = self._branch_texts(item, [text for text in continuations if isinstance(text, str)])
        ending = []
        if item.score_end_token:
            if (end := self._frontend.tokenizer.end_of_turn_id) is None:
                raise InvalidRequestError("score_end_token: this model has no end token", "score_end_token")
            ending.append(end)

        start, sequences = len(context), []
        for index, given in enumerate(continuations):
            shared, own = (
                next(texts) if isinstance(given, str) else (len(context), as_list(given, field, "texts or id lists"))
            )
            if not own:
                raise InvalidRequestError(f"continuations[{index}] is empty", field)
            if not context and len(own) + len(ending) == 1:  # Its sum would be 0, which reads as certain.
                raise InvalidRequestError(f"continuations[{index}] is one token, so it needs a context", field)
            length.check(shared + len(own) + len(ending))
            sequences.append(context[:shared] + self._inputs.ids(own, field) + ending)
            start = min(start, shared)
        if context and not start:
            message = "context and a continuation merge into the first token, which cannot be scored; lengthen context"
            raise InvalidRequestError(message, "context")
        return start, sequences

    def _branch_texts(self, item: ScoreRequest, texts: list[str]) -> tuple[list[int], Iterator[Branch]]:
        """Return the context's ids, and each text as it is encoded after them."""
        inputs, tokenizer = self._inputs, self._frontend.tokenizer
        length, joint_length = (
            inputs.length("context" if item.messages is None else "messages"),
            inputs.length("continuations"),
        )
        if item.messages is not None:
            if item.context is not None:
                raise InvalidRequestError("context cannot be sent with messages", "context")
            context, encoder, _ = inputs.render(item.messages, item)
            start = bool(item.add_special_tokens)
        elif isinstance(item.context, str | None):
            context, encoder, start = item.context or "", tokenizer.raw, item.add_special_tokens is not False
        else:
            ids = inputs.ids(length.cut(as_list(item.context, "context", "a text or token ids")), "context")
            encoder = tokenizer.raw if ids in ([], tokenizer.raw.start_ids) else tokenizer.mid_text
            return ids, (Branch(len(ids), own) for own, _ in encoder.encode(texts, joint_length))
        [(ids, _)] = encoder.encode([context], length, start=start)
        return ids, encoder.branches(context, ids, texts, joint_length, start=start)

    def _chosen_ids(self, given: Any, lengths: list[int]) -> list[list[list[int]]]:
        """Return per continuation a list of ids for each position, or a single list for all of them."""
        field = "logprob_token_ids"
        given = [] if given is None else as_list(given, field, "a list")
        if not given or not hasattr(given[0], "__len__"):
            return [[self._inputs.id_set(given, field)]] * len(lengths)
        if len(given) != len(lengths):
            raise InvalidRequestError(f"{field} has {len(given)} lists for {len(lengths)} continuations", field)
        chosen = []
        for index, length in enumerate(lengths):
            positions = as_list(given[index], field, "one list of ids per position")
            if len(positions) != length:
                message = f"{field}[{index}] has {len(positions)} lists, but that continuation has {length} positions"
                raise InvalidRequestError(message, field)
            chosen.append([self._inputs.id_set(ids, field) for ids in positions])
        return chosen


def _padded(positions: list[list[int]], length: int, columns: int) -> NDArray[np.int32]:
    table = np.full((len(positions), columns), -1, np.int32)
    for row, ids in zip(table, positions, strict=True):
        row[: len(ids)] = ids
    return np.broadcast_to(table, (length, columns))


def _summarize(tasks: list[Task]) -> ScoredItem:
    start = tasks[0].score_from
    results = []
    for task in tasks:
        rows = task.prompt_rows
        assert rows is not None
        scored = rows if start else rows[1:]
        logprob = float(scored["logprob"].astype(np.float64).sum())
        results.append(Continuation(logprob, 0.0, bool((scored["rank"] == 1).all()), rows))
    sums = np.array([result.logprob for result in results])
    weights = np.exp(sums - sums.max())
    for result, probability in zip(results, (weights / weights.sum()).tolist(), strict=True):
        result.probability = probability
    return ScoredItem(start, results)
