"""Contexts with their continuations, and whole conversations, become the engine's sequences."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.cancellation import stop_if_unwanted
from logitd.engine.request import PromptIds, SequenceInput
from logitd.engine.scores import ScoreSpec
from logitd.errors import InvalidRequestError
from logitd.frontend.inputs import Inputs, as_list
from logitd.frontend.limits import Limits
from logitd.frontend.reporting import width
from logitd.frontend.score_params import ListedItem, ScoreItem, ScoreParams
from logitd.tokenization.encoder import Branch


class ItemInput(NamedTuple):
    sequences: list[SequenceInput]  # One per continuation, or one for a conversation.
    loss_mask: NDArray[np.bool_] | None  # A conversation's.


class ScoreInputs:
    """One request's items."""

    def __init__(self, params: ScoreParams, spec: ScoreSpec, inputs: Inputs, limits: Limits) -> None:
        self.items: list[ItemInput] = []
        self._inputs, self._limits = inputs, limits
        self._sequences = self._entries = 0
        if params.items is None:
            self._add_item(params, spec)
            return
        items = as_list(params.items, "items", "a list of objects")
        limits.check("max_prompts", len(items), "items", "items")
        if not items or not all(isinstance(item, dict) for item in items):
            raise InvalidRequestError("items must be a list of at least one object", "items")
        for index, fields in enumerate(items):
            try:
                item = ListedItem(**fields)
                own = {name: getattr(item, name) for name in item.model_fields_set & ScoreItem.model_fields.keys()}
                self._add_item(params.model_copy(update=own), spec)
            except InvalidRequestError as error:
                where = f"items[{index}]"
                raise InvalidRequestError(f"{where}: {error}", f"{where}.{error.param}", error.code) from None

    def _add_item(self, item: ScoreParams, spec: ScoreSpec) -> None:
        stop_if_unwanted()
        if item.messages is not None and item.context is not None:
            raise InvalidRequestError("context cannot be sent with messages", "context")
        if item.messages is not None and item.continuations is None:
            self._count_sequences(1)
            ids, loss_mask = self._encode_conversation(item)
            start, prompts = 0, [PromptIds.whole(ids)]
        else:
            continuations = as_list(item.continuations, "continuations", "a list of texts or of id lists")
            if not continuations:
                raise InvalidRequestError("continuations cannot be empty", "continuations")
            self._count_sequences(len(continuations))
            (start, prompts), loss_mask = self._encode(item, continuations), None
        lengths = [len(prompt) - start for prompt in prompts]
        chosen = self._chosen_ids(item.logprob_token_ids, lengths)
        spec = replace(spec, selected=max((len(ids) for positions in chosen for ids in positions), default=0))
        self._entries += sum(lengths) * width(spec)
        self._limits.check_entries(self._entries, item.packed, "top_logprobs" if spec.k else "logprob_token_ids")
        tables = [_padded(positions, spec.selected) for positions in chosen] * (len(prompts) // len(chosen))
        sequences = [
            SequenceInput(
                prompt,
                prompt_scores=spec,
                score_from=start,
                prompt_selected_ids=np.broadcast_to(table, (length, spec.selected)) if spec.selected else None,
            )
            for prompt, length, table in zip(prompts, lengths, tables, strict=True)
        ]
        self.items.append(ItemInput(sequences, loss_mask))

    def _count_sequences(self, more: int) -> None:
        self._sequences += more
        self._limits.check("max_choices", self._sequences, "continuations", "continuations")

    def _encode_conversation(self, item: ScoreParams) -> tuple[list[int], NDArray[np.bool_]]:
        """Its ends of turn are the template's, so `score_end_token` has nothing to add."""
        chat = self._inputs.render(item.messages, item, for_reply=False)
        ids, loss_mask = chat.with_loss_mask(self._inputs.length("messages"), start=bool(item.add_special_tokens))
        if not loss_mask.any():  # Its sum would be 0, which reads as certain.
            raise InvalidRequestError(
                "messages has no assistant turn to score; add one, or send continuations", "messages"
            )
        return ids, loss_mask

    def _encode(self, item: ScoreParams, continuations: list[Any]) -> tuple[int, list[PromptIds]]:
        """Return the first position to score, and each continuation with the context before it."""
        field = "continuations"
        length = self._inputs.length(field)
        context, texts = self._branch_texts(item, [text for text in continuations if isinstance(text, str)])
        ending = []
        if item.score_end_token:
            if (end := self._inputs.tokenizer.end_of_turn_id) is None:
                raise InvalidRequestError("score_end_token: this model has no end token", "score_end_token")
            ending.append(end)

        start, prompts = len(context), []
        for index, given in enumerate(continuations):
            shared, own = (
                next(texts) if isinstance(given, str) else (len(context), as_list(given, field, "texts or id lists"))
            )
            if not own:
                raise InvalidRequestError(f"continuations[{index}] is empty", field)
            if not context and len(own) + len(ending) == 1:  # Its sum would be 0, which reads as certain.
                raise InvalidRequestError(f"continuations[{index}] is one token, so it needs a context", field)
            length.check(shared + len(own) + len(ending))
            prompts.append(PromptIds(context, shared, self._inputs.ids(own, field) + ending))
            start = min(start, shared)
        if context and not start:
            message = "context and a continuation merge into the first token, which cannot be scored; lengthen context"
            raise InvalidRequestError(message, "context")
        return start, prompts

    def _branch_texts(self, item: ScoreParams, texts: list[str]) -> tuple[list[int], Iterator[Branch]]:
        """Return the context's ids, and each text as it is encoded after them."""
        inputs, tokenizer = self._inputs, self._inputs.tokenizer
        length, joint_length = (
            inputs.length("context" if item.messages is None else "messages"),
            inputs.length("continuations"),
        )
        if item.messages is not None:
            chat = inputs.render(item.messages, item)
            context, encoder, start = chat.text, chat.encoder, bool(item.add_special_tokens)
        elif isinstance(item.context, str | None):
            context, encoder, start = item.context or "", tokenizer.raw, item.add_special_tokens is not False
        else:
            ids = inputs.ids(length.cut(as_list(item.context, "context", "a text or token ids")), "context")
            encoder = tokenizer.raw if ids in ([], tokenizer.raw.start_ids) else tokenizer.mid_text
            return ids, (Branch(len(ids), own) for own, _ in encoder.encode(texts, joint_length))
        [(ids, _)] = encoder.encode([context], length, start=start)
        return ids, encoder.branches(context, ids, texts, joint_length, start=start)

    def _chosen_ids(self, given: Any, lengths: list[int]) -> list[list[list[int]]]:
        """Return per continuation a list of ids for each position. A lone list stands for all of them."""
        field = "logprob_token_ids"
        given = [] if given is None else as_list(given, field, "a list")
        if not given or not hasattr(given[0], "__len__"):
            return [[self._inputs.id_set(given, field)]]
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


def _padded(positions: list[list[int]], columns: int) -> NDArray[np.int32]:
    table = np.full((len(positions), columns), -1, np.int32)
    for row, ids in zip(table, positions, strict=True):
        row[: len(ids)] = ids
    return table
