"""From hidden states to drawn tokens and score rows. Logits exist only for one bounded chunk of rows at a time."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import History
from logitd.engine.backends.low_rank import AdapterRows
from logitd.engine.models.decoder import Decoder
from logitd.engine.packed_calls import Columns, PackedCalls
from logitd.engine.scores import ScoreRows, ScoreSpec
from logitd.engine.sizes import ceildiv
from logitd.engine.step import Controls, Draws, Edit, HeadResult, HeadRows, Ints, Penalties, RowEdits, StepResult
from logitd.errors import EngineError

# Copies values into the result, once the step's fence has passed.
Collector = Callable[[], None]
Tensors = dict[str, Tensor]  # `Columns`, on the device.

_LARGEST = torch.finfo(torch.float32).max
_MOST_CAPTURED_K = 64


class Head:
    def __init__(self, backend: Backend, model: Decoder, seats: int) -> None:
        self.chunk_rows = max(1, backend.head_chunk_bytes // (4 * model.vocab_size))
        self.last_draws = backend.empty(seats, dtype=torch.int32).zero_()  # The next step reads its inputs here.
        self._backend = backend
        self._model = model
        self._logits = backend.empty(self.chunk_rows, model.vocab_size)
        self._edited = backend.empty(self.chunk_rows, model.vocab_size)  # For when the raw ones are to be reported.

    @property
    def scratch(self) -> list[Tensor]:
        return [self._logits, self._edited]

    def attach(self, hidden_cache: Tensor, history: History) -> None:
        """Read these from now on."""
        self._hidden_cache, self._history = hidden_cache, history
        self.forget_captures()

    def forget_captures(self) -> None:
        self._captured = PackedCalls(self._backend)

    def launch(
        self, parts: list[HeadRows], adapters_of: Callable[[Ints], AdapterRows | None] | None = None
    ) -> tuple[StepResult, list[Collector]]:
        """The result is valid once the collectors have run. `adapters_of` slots is for when the head has adapters."""
        backend, results = self._backend, list(map(_empty_result, parts))
        collectors: list[Collector] = []
        for pieces in _chunks([len(part.slots) for part in parts], self.chunk_rows):
            index, rows = pieces[0]
            slots = np.concatenate([parts[index].slots[rows] for index, rows in pieces])
            adapted = adapters_of(slots) if adapters_of else None
            if len(pieces) == 1 and not adapted and (read := self._replay(parts[index], rows)):
                collectors.append(partial(_collect, parts[index], results[index], rows, read))
                continue
            logits = self._project(backend.upload(slots), adapted)
            for index, rows in pieces:
                part, count = parts[index], rows.stop - rows.start
                inputs = {name: backend.upload(column) for name, column in _columns(part, rows).items()}
                edits = part.tokens.edits[rows] if isinstance(part.tokens, Draws) else []
                outputs = self._run(logits[:count], inputs, part.spec, edits)
                arrays = {name: backend.download(tensor) for name, tensor in outputs.items()}
                collectors.append(partial(_collect, part, results[index], rows, arrays.copy))
                logits = logits[count:]
        return results, collectors

    def _replay(self, part: HeadRows, rows: slice) -> Callable[[], Columns] | None:
        """The usual decode step is captured whole. None means that these rows are not such a step."""
        spec, draws = part.spec, part.tokens
        if not (self._backend.captures_head and isinstance(draws, Draws)) or draws.edits:
            return None
        if spec and (spec.k > _MOST_CAPTURED_K or spec.selected or spec.top_p < 1):
            return None
        if (bucket := self._backend.bucket(rows.stop - rows.start)) is None:
            return None
        head = weakref.proxy(self)  # A cycle would hold the device's memory after the engine closes.
        return self._captured.call(
            (spec, draws.penalties is None),
            lambda inputs: head._run(head._project(inputs["slots"]), inputs, spec, []),
            {"slots": part.slots[rows], **_columns(part, rows)},
            min(bucket, self.chunk_rows),
        )

    def _project(self, slots: Tensor, adapted: AdapterRows | None = None) -> Tensor:
        hidden = self._backend.take(self._hidden_cache, slots)
        self._model.project(hidden, logits := self._logits[: len(slots)], adapted)
        return logits

    def _run(self, logits: Tensor, inputs: Tensors, spec: ScoreSpec | None, edits: list[RowEdits]) -> Tensors:
        outputs = {} if "targets" in inputs else self._draw(logits, inputs, spec, edits)
        if spec:
            outputs |= self._score(
                logits, outputs["drawn"] if outputs else inputs["targets"], spec, inputs.get("selected")
            )
        return outputs

    def _draw(self, logits: Tensor, inputs: Tensors, spec: ScoreSpec | None, edits: list[RowEdits]) -> Tensors:
        """Every edit is element by element, so a row's bits cannot depend on its neighbours."""
        backend, edited, penalized = self._backend, logits, "repetition" in inputs
        if (edits or penalized) and spec and not spec.processed:
            edited = self._edited[: len(logits)].copy_(logits)
        self._add_biases(edited, [bias for bias, _ in edits])
        if penalized:
            penalties = Penalties(*(inputs[name] for name in Penalties._fields))
            backend.penalize(edited, inputs["seats"], penalties, self._history)
        if any(banned is not None for _, banned in edits):
            nothing = np.zeros(ceildiv(logits.shape[1], 8), np.uint8)
            backend.ban(edited, backend.upload(np.stack([nothing if ban is None else ban for _, ban in edits])))
        controls = Controls(*(inputs[name] for name in Controls._fields))
        token_ids, cutoffs = backend.sample(edited, controls)
        backend.put(self.last_draws, inputs["seats"], token_ids)
        if spec and spec.processed:
            _truncate(logits, cutoffs)
            _divide(logits, torch.where(controls.temperature == 0, 1, controls.temperature)[:, None])
        return {"drawn": token_ids, "cutoffs": cutoffs}

    def _score(self, logits: Tensor, token_ids: Tensor, spec: ScoreSpec, selected_ids: Tensor | None) -> Tensors:
        backend = self._backend
        if spec.temperature != 1:
            _divide(logits, spec.temperature)
        if spec.top_p < 1:
            nucleus = Controls(*map(backend.upload, Controls.nucleus(len(logits), top_p=spec.top_p)))
            _truncate(logits, backend.sample(logits, nucleus)[1])
        outputs = backend.summarize(logits, token_ids, 0 if spec.id_order else spec.k, entropy=spec.entropy)._asdict()
        if spec.id_order:
            outputs["top_logits"] = logits.clone()
        if selected_ids is not None:
            outputs["selected"] = logits.gather(1, selected_ids)
        return outputs

    def _add_biases(self, logits: Tensor, biases: list[Edit | None]) -> None:
        upload = self._backend.upload
        sparse = [(row, bias.ids, bias.values) for row, bias in enumerate(biases) if bias and bias.ids is not None]
        if sparse:
            flat = logits.view(-1)
            where = upload(np.concatenate([row * logits.shape[1] + ids for row, ids, _ in sparse]))
            before = flat[where]
            after = before + upload(np.concatenate([values for *_, values in sparse]))
            # An edit may not overflow, and may not hide that the model has.
            flat[where] = torch.where(before < torch.inf, after.clamp(-_LARGEST, _LARGEST), before)
        first = 0
        for _, equal in groupby(biases, id):
            bias, *others = equal
            if bias and bias.ids is None:
                logits[first : first + 1 + len(others)].add_(upload(bias.values))
            first += 1 + len(others)


def _columns(part: HeadRows, rows: slice) -> Columns:
    """What the device needs to know about these rows, besides their slots and edits."""
    if isinstance(draws := part.tokens, Draws):
        penalties = draws.penalties._asdict() if draws.penalties else {}
        whole = {"seats": draws.seats, **draws.controls._asdict(), **penalties}
    else:
        whole = {"targets": draws}
    columns = {name: column[rows] for name, column in whole.items()}
    if part.selected_ids is not None:
        columns["selected"] = np.maximum(part.selected_ids[rows], 0, dtype=np.int64)
    return columns


def _collect(part: HeadRows, result: HeadResult, rows: slice, read: Callable[[], Columns]) -> None:
    outputs = read()
    if "drawn" in outputs:
        _check_sound(outputs["cutoffs"])
        result.token_ids[rows] = outputs["drawn"]
    if part.spec and result.rows is not None:
        selected_ids = None if part.selected_ids is None else part.selected_ids[rows]
        _fill(result.rows[rows], part.spec, result.token_ids[rows], selected_ids, outputs)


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


def _fill(out: ScoreRows, spec: ScoreSpec, token_ids: Ints, selected_ids: Ints | None, summary: Columns) -> None:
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
    if selected_ids is not None:
        out["selected_ids"] = selected_ids
        write(out["selected_logprobs"], np.where(selected_ids < 0, np.nan, summary["selected"]))
