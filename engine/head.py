"""From hidden states to drawn tokens and score rows. Logits exist only for one bounded chunk of rows at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.base import Backend, Controls, Summary
from logitd.engine.models.base import Model
from logitd.engine.plan import CONTROLS, HeadJob
from logitd.engine.scores import ScoreRows, ScoreSpec
from logitd.engine.shaping import Edit, Shape

# Copies results into their job, once the step's fence has passed.
Collector = Callable[[], None]


class Head:
    def __init__(self, backend: Backend, model: Model, lanes: int) -> None:
        self.chunk_rows = max(1, backend.head_chunk_bytes // (4 * model.vocab_size))
        self.last_draws = backend.empty(lanes, dtype=torch.int32).zero_()  # The next step reads its inputs here.
        self._backend = backend
        self._model = model
        self._logits = backend.empty(self.chunk_rows, model.vocab_size)

    def launch(self, jobs: list[HeadJob], hidden_cache: Tensor) -> list[Collector]:
        collectors: list[Collector] = []
        for pieces in _chunks(jobs, self.chunk_rows):
            slots = np.concatenate([job.slots[rows] for job, rows in pieces])
            logits = self._logits[: len(slots)]
            self._model.project(hidden_cache.index_select(0, self._backend.upload(slots)), logits)
            first = 0
            for job, rows in pieces:
                last = first + rows.stop - rows.start
                collectors += self._run(job, rows, logits[first:last])
                first = last
        return collectors

    def _run(self, job: HeadJob, rows: slice, logits: Tensor) -> Iterator[Collector]:
        backend, spec = self._backend, job.spec
        if job.draws is None:
            token_ids = backend.upload(job.token_ids[rows])
        else:
            shaped = logits
            if job.draws.shapes:
                shaped = logits.clone() if spec and not spec.processed else logits
                self._shape(shaped, job.draws.shapes[rows])
            controls = self._upload_controls(job.draws.controls[rows])
            token_ids, cutoffs = backend.sample(shaped, controls)
            self.last_draws[backend.upload(job.draws.lanes[rows])] = token_ids
            yield partial(np.copyto, job.token_ids[rows], backend.download(token_ids))
            if spec and spec.processed:
                _truncate(logits, cutoffs)
                _divide(logits, torch.where(controls.temperature == 0, 1, controls.temperature)[:, None])
        if spec and job.out is not None:
            yield self._score(job, rows, logits, token_ids, spec, job.out[rows])

    def _score(
        self, job: HeadJob, rows: slice, logits: Tensor, token_ids: Tensor, spec: ScoreSpec, out: ScoreRows
    ) -> Collector:
        backend = self._backend
        if spec.temperature != 1:
            _divide(logits, spec.temperature)
        if spec.top_p < 1:
            nucleus = np.full(len(logits), np.array((1, 0, 0, spec.top_p, 0), CONTROLS))
            _truncate(logits, backend.sample(logits, self._upload_controls(nucleus))[1])
        summary = backend.summarize(logits, token_ids, 0 if spec.id_order else spec.k, entropy=spec.entropy)
        if spec.id_order:
            summary = summary._replace(top_logits=logits.clone())
        selected = None
        if job.selected_ids is not None:
            out["selected_ids"] = job.selected_ids[rows]
            places = backend.upload(np.maximum(job.selected_ids[rows], 0, dtype=np.int64))
            selected = backend.download(logits.gather(1, places))
        host = dict(zip(Summary._fields, map(backend.download, summary), strict=True))
        return partial(_fill, out, spec, job.token_ids[rows], host, selected)

    def _upload_controls(self, controls: NDArray[np.void]) -> Controls:
        return Controls(*(self._backend.upload(controls[name].copy()) for name in Controls._fields))

    def _shape(self, logits: Tensor, shapes: list[Shape]) -> None:
        """Every edit is element by element, so a row's bits cannot depend on its neighbours."""
        upload, flat = self._backend.upload, logits.view(-1)
        bans, biases, repetitions, penalties = zip(*shapes, strict=True)

        def apply(edits: tuple[Edit, ...], change: Callable[[Tensor, Tensor], Tensor]) -> None:
            if places := [row * logits.shape[1] + edit.ids for row, edit in enumerate(edits) if len(edit.ids)]:
                where, values = upload(np.concatenate(places)), upload(np.concatenate([edit.values for edit in edits]))
                flat[where] = change(flat[where], values).nan_to_num()

        apply(biases, torch.add)
        apply(repetitions, lambda logit, penalty: torch.where(logit > 0, logit / penalty, logit * penalty))
        apply(penalties, torch.add)
        if any(banned is not None for banned in bans):
            nothing = np.zeros(-(-logits.shape[1] // 8), np.uint8)
            self._backend.ban(logits, upload(np.stack([nothing if ban is None else ban for ban in bans])))


def _chunks(jobs: list[HeadJob], limit: int) -> Iterator[list[tuple[HeadJob, slice]]]:
    """Cut the jobs' rows into even chunks, since each chunk reads all of the head's weights."""
    total = sum(len(job.slots) for job in jobs)
    size = room = -(-total // -(-total // limit)) if total else 0
    pieces: list[tuple[HeadJob, slice]] = []
    for job in jobs:
        start = 0
        while count := min(room, len(job.slots) - start):
            pieces.append((job, slice(start, start + count)))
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


def _fill(
    out: ScoreRows,
    spec: ScoreSpec,
    token_ids: NDArray[np.int32],
    summary: dict[str, NDArray[Any]],
    selected: NDArray[np.float32] | None,
) -> None:
    def write(target: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        if spec.normalized:
            np.subtract(logits, summary["peak"][:, None], out=target)
            target -= summary["log_sum"][:, None]
        else:
            target[...] = logits

    out["token_id"] = token_ids
    out["rank"] = summary["rank"]
    out["entropy"] = summary["entropy"] if spec.entropy else np.nan
    write(out["logprob"][:, None], summary["logit"][:, None])
    if spec.k:
        write(out["top_logprobs"], summary["top_logits"])
    if spec.k and not spec.id_order:
        out["top_ids"] = summary["top_ids"]
        out["token_id"] = np.where(token_ids < 0, summary["top_ids"][:, 0], token_ids)
    if selected is not None:
        write(out["selected_logprobs"], np.where(out["selected_ids"] < 0, np.nan, selected))
