"""Repetition, frequency and presence penalties. A program counts one row's tokens afresh, so nothing is kept."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.layers import History
from logitd.engine.step import Penalties

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_BLOCK = tl.constexpr(1024)


@triton.jit
def _tokens_at(tokens: tl.tensor, table: tl.tensor, position: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(tokens + tl.load(table + position, mask=position < end, other=0), mask=position < end, other=0)


@triton.jit
def _edited(before: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.where(before <= _LARGEST, tl.minimum(tl.maximum(after, -_LARGEST), _LARGEST), before)


@triton.jit(do_not_specialize=["logits", "seats", *Penalties._fields, *History._fields, "table_stride"])
def _penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    seats: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    repetition: tl.tensor,
    prompt_length: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    slot_table: tl.tensor,
    table_stride: tl.int32,
    VOCAB: tl.constexpr,
) -> None:
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, _BLOCK)
    logits += row * VOCAB
    counts += row * VOCAB
    table = slot_table + tl.load(seats + row).to(tl.int64) * table_stride
    per_count, once, divisor = tl.load(frequency + row), tl.load(presence + row), tl.load(repetition + row)
    reply, end = tl.load(prompt_length + row), tl.load(length + row)
    counted = (per_count != 0) | (once != 0)
    first = tl.where(divisor != 1, 0, tl.where(counted, reply, end))

    for start in range(first, end, _BLOCK):
        tl.store(counts + _tokens_at(tokens, table, start + within, end), 0, mask=start + within < end)
    tl.debug_barrier()
    for start in range(tl.where(counted, reply, end), end, _BLOCK):
        token = _tokens_at(tokens, table, start + within, end)
        tl.atomic_add(counts + token, 1, mask=start + within < end, sem="relaxed")
    tl.debug_barrier()
    for start in range(first, end, _BLOCK):
        token = _tokens_at(tokens, table, start + within, end)
        # Of a token's occurrences, the one that takes its count makes the edit.
        count = tl.atomic_xchg(counts + token, -1, mask=start + within < end, sem="relaxed")
        own = (start + within < end) & (count >= 0)
        logit = tl.load(logits + token, mask=own, other=0.0)
        if divisor != 1:
            logit = _edited(logit, tl.where(logit > 0, tl.div_rn(logit, divisor), logit * divisor))
        cost = (per_count * count.to(tl.float64) + once).to(tl.float32)
        tl.store(logits + token, tl.where(count > 0, _edited(logit, logit - cost), logit), mask=own)


def penalize(logits: Tensor, seats: Tensor, penalties: Penalties[Tensor], history: History, scratch: Tensor) -> None:
    """`scratch` is at least as large as the logits."""
    (rows, vocab), counts, stride = logits.shape, scratch.view(torch.int32), history.slot_table.stride(0)
    _penalize[(rows,)](logits, counts, seats, *penalties, *history, stride, vocab, num_warps=8, enable_fp_fusion=False)
