"""From hidden states to drawn tokens and score rows. Logits exist only for one bounded chunk of rows at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.base import Backend, Summary
from logitd.engine.models.decoder import Decoder
from logitd.engine.scores import ScoreRows, ScoreSpec
from logitd.engine.sizes import ceildiv
from logitd.engine.step import Controls, Draws, Edit, HeadResult, HeadRows, Ints, RowEdits, StepResult
from logitd.errors import EngineError

# Copies values into the result, once the step's fence has passed.
Collector = Callable[[], None]

_LARGEST = torch.finfo(torch.float32).max


class Head:
    def __init__(self, backend: Backend, model: Decoder, seats: int) -> None:
        self.chunk_rows = max(1, backend.head_chunk_bytes // (4 * model.vocab_size))
        self.last_draws = backend.empty(seats, dtype=torch.int32).zero_()  # The next step reads its inputs here.
        self._backend = backend
        self._model = model
        self._logits = backend.empty(self.chunk_rows, model.vocab_size)

    def launch(self, parts: list[HeadRows], hidden_cache: Tensor) -> tuple[StepResult, list[Collector]]:
        """The result is valid once the collectors have run."""
        results = list(map(_empty_result, parts))
        collectors: list[Collector] = []
        for pieces in _chunks([len(part.slots) for part in parts], self.chunk_rows):
            slots = np.concatenate([parts[index].slots[rows] for index, rows in pieces])
            logits = self._logits[: len(slots)]
            self._model.project(hidden_cache.index_select(0, self._backend.upload(slots)), logits)
            first = 0
            for index, rows in pieces:
                last = first + rows.stop - rows.start
                collectors += self._run(parts[index], results[index], rows, logits[first:last])
                first = last
        return results, collectors

    def _run(self, part: HeadRows, result: HeadResult, rows: slice, logits: Tensor) -> Iterator[Collector]:
        backend, spec, draws = self._backend, part.spec, part.tokens
        if isinstance(draws, Draws):
            edited = logits
            if draws.edits:
                edited = logits.clone() if spec and not spec.processed else logits
                self._edit(edited, draws.edits[rows])
            controls = Controls(*(backend.upload(column[rows]) for column in draws.controls))
            token_ids, cutoffs = backend.sample(edited, controls)
            self.last_draws[backend.upload(draws.seats[rows])] = token_ids
            yield partial(np.copyto, result.token_ids[rows], backend.download(token_ids))
            yield partial(_check_sound, backend.download(cutoffs))
            if spec and spec.processed:
                _truncate(logits, cutoffs)
                _divide(logits, torch.where(controls.temperature == 0, 1, controls.temperature)[:, None])
        else:
            token_ids = backend.upload(draws[rows])
        if spec and result.rows is not None:
            selected_ids = None if part.selected_ids is None else part.selected_ids[rows]
            fill = partial(_fill, result.rows[rows], spec, result.token_ids[rows], selected_ids)
            yield partial(fill, *self._score(logits, token_ids, spec, selected_ids))

    def _score(
        self, logits: Tensor, token_ids: Tensor, spec: ScoreSpec, selected_ids: Ints | None
    ) -> tuple[dict[str, NDArray[Any]], NDArray[np.float32] | None]:
        backend = self._backend
        if spec.temperature != 1:
            _divide(logits, spec.temperature)
        if spec.top_p < 1:
            nucleus = Controls(*map(backend.upload, Controls.nucleus(len(logits), top_p=spec.top_p)))
            _truncate(logits, backend.sample(logits, nucleus)[1])
        summary = backend.summarize(logits, token_ids, 0 if spec.id_order else spec.k, entropy=spec.entropy)
        if spec.id_order:
            summary = summary._replace(top_logits=logits.clone())
        selected = None
        if selected_ids is not None:
            selected = backend.download(logits.gather(1, backend.upload(np.maximum(selected_ids, 0, dtype=np.int64))))
        return dict(zip(Summary._fields, map(backend.download, summary), strict=True)), selected

    def _edit(self, logits: Tensor, edits: list[RowEdits]) -> None:
        """Every edit is element by element, so a row's bits cannot depend on its neighbours."""
        biases, repetitions, penalties, bans = zip(*edits, strict=True)
        self._apply(logits, biases, torch.add)
        self._apply(logits, repetitions, lambda logit, by: torch.where(logit > 0, logit / by, logit * by))
        self._apply(logits, penalties, torch.add)
        if any(banned is not None for banned in bans):
            nothing = np.zeros(ceildiv(logits.shape[1], 8), np.uint8)
            self._backend.ban(logits, self._backend.upload(np.stack([nothing if ban is None else ban for ban in bans])))

    def _apply(
        self, logits: Tensor, edits: tuple[Edit | None, ...], change: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        upload, flat = self._backend.upload, logits.view(-1)
        sparse = [(row, edit.ids, edit.values) for row, edit in enumerate(edits) if edit and edit.ids is not None]
        if sparse:
            where = upload(np.concatenate([row * logits.shape[1] + ids for row, ids, _ in sparse]))
            before = flat[where]
            after = change(before, upload(np.concatenate([values for *_, values in sparse])))
            # An edit may not overflow, and may not hide that the model has.
            flat[where] = torch.where(before < torch.inf, after.clamp(-_LARGEST, _LARGEST), before)
        first = 0
        for _, equal in groupby(edits, id):
            edit, *others = equal
            if edit and edit.ids is None:
                rows = logits[first : first + 1 + len(others)]
                rows.copy_(change(rows, upload(edit.values)))
            first += 1 + len(others)


def _empty_result(part: HeadRows) -> HeadResult:
    token_ids = np.empty(len(part.slots), np.int32) if isinstance(part.tokens, Draws) else part.tokens
    return HeadResult(token_ids, np.empty(len(part.slots), part.spec.dtype) if part.spec else None)


def _chunks(sizes: list[int], limit: int) -> Iterator[list[tuple[int, slice]]]:
    """Cut the parts' rows into even chunks, since each chunk reads all of the head's weights."""
    total = sum(sizes)
    size = room = ceildiv(total, ceildiv(total, limit)) if total else 0
    pieces: list[tuple[int, slice]] = []
    for index, rows in enumerate(sizes):
        start = 0
        while count := min(room, rows - start):
            pieces.append((index, slice(start, start + count)))
            start, room = start + count, room - count
            if not room:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


def _truncate(logits: Tensor, cutoffs: Tensor) -> None:
    logits.masked_fill_(logits < cutoffs[:, None], -torch.inf)


def _divide(logits: Tensor, temperature: Tensor | float) -> None:
    """A Python divisor becomes a tensor too: some devices multiply by its reciprocal, which rounds differently."""
    logits.div_(temperature if isinstance(temperature, Tensor) else logits.new_full((1, 1), temperature))


def _check_sound(per_row: NDArray[np.float32]) -> None:
    if np.isnan(per_row).any():
        raise EngineError("the model's values overflowed, so its logits are not finite; --dtype float32 may help")


def _fill(
    out: ScoreRows,
    spec: ScoreSpec,
    token_ids: Ints,
    selected_ids: Ints | None,
    summary: dict[str, NDArray[Any]],
    selected: NDArray[np.float32] | None,
) -> None:
    def write(target: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        if spec.normalized:
            np.subtract(logits, summary["peak"][:, None], out=target)
            target -= summary["log_sum"][:, None]
        else:
            target[...] = logits

    _check_sound(summary["log_sum"])
    out["token_id"] = token_ids
    out["rank"] = summary["rank"]
    out["entropy"] = summary["entropy"] if spec.entropy else np.nan
    write(out["logprob"][:, None], summary["logit"][:, None])
    if spec.k:
        write(out["top_logprobs"], summary["top_logits"])
    if spec.k and not spec.id_order:
        out["top_ids"] = summary["top_ids"]
        out["token_id"] = np.where(token_ids < 0, summary["top_ids"][:, 0], token_ids)
    if selected_ids is not None and selected is not None:
        out["selected_ids"] = selected_ids
        write(out["selected_logprobs"], np.where(selected_ids < 0, np.nan, selected))
