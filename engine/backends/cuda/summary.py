"""Log-sum-exp, entropy, the target's rank and the best k, in one pass over the logits.

A program reads one row. Id i belongs to lane i % LANES, and each lane keeps running statistics of its own, so the
pass needs no exchange between threads. The best token overall is some lane's best: once it is taken, only that
lane's few logits are read again, to find its next best.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.base import Summary
from logitd.engine.sizes import ceildiv

LANES = tl.constexpr(4096)
OPTIONS = {"num_warps": 16, "enable_fp_fusion": False}
_MOST_PICKED = 256  # Tokens are picked one at a time, so beyond this a sort is faster.
_SORTED_AT_ONCE = 1 << 22  # Logits. A sort takes about ten times their memory.
_LAST_ID = tl.constexpr(2**31 - 1)
_NO_KEY = tl.constexpr(1 - 2**63)


@triton.jit
def _key(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An integer that orders by logit, then by lower id. The two zeros tie, and NaN counts as -inf."""
    bits = tl.where(logit == logit, logit, -float("inf")).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & _LAST_ID), bits)
    return (ordered.to(tl.int64) << 32) | (token ^ _LAST_ID).to(tl.int64)


@triton.jit
def _gap(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """|a - b|, kept finite beside -inf: exp(-200) is already 0. NaN stays NaN."""
    gap = tl.where(a == b, 0.0, tl.abs(a - b))
    return tl.where(gap > 200, 200.0, gap)


@triton.jit(do_not_specialize=["targets", "k"])
def _summarize(
    logits: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,  # [4, rows]: peak, log_sum, entropy, logit
    ranks: tl.tensor,
    top_ids: tl.tensor,
    top_logits: tl.tensor,
    k: tl.int32,
    VOCAB: tl.constexpr,
    LANE_DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    target = tl.load(targets + row)
    target_logit = tl.load(logits + tl.maximum(target, 0))

    lane = tl.arange(0, LANES)
    best, best_id = tl.full((LANES,), -float("inf"), tl.float32), lane
    mass = tl.zeros((LANES,), tl.float32)  # sum(exp(logit - best))
    moment = tl.zeros((LANES,), tl.float32)  # sum(exp(logit - best) * (best - logit))
    ahead = tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, VOCAB, LANES, num_stages=3):
        token = start + lane
        logit = tl.load(logits + token, mask=token < VOCAB, other=-float("inf"))
        gap, rises = _gap(logit, best), logit > best
        decay = tl.exp(-gap)
        moment = tl.where(rises, (moment + gap * mass) * decay, moment + gap * decay)
        mass = tl.where(rises, mass * decay + 1, mass + decay)
        best, best_id = tl.where(rises, logit, best), tl.where(rises, token, best_id)
        ahead += ((logit > target_logit) | ((logit == target_logit) & (token < target))).to(tl.int32)

    peak = tl.max(best)
    gap = _gap(peak, best)
    decay = tl.exp(-gap)
    total = tl.sum(mass * decay)
    log_sum = tl.log(total) + 0.0 * peak  # NaN beside +inf.
    rows = tl.num_programs(0)
    tl.store(statistics + row, peak)
    tl.store(statistics + rows + row, log_sum)
    tl.store(statistics + 2 * rows + row, log_sum + tl.sum((moment + gap * mass) * decay) / total)
    tl.store(statistics + 3 * rows + row, tl.where(target < 0, peak, target_logit))
    tl.store(ranks + row, tl.where(target < 0, 0, tl.sum(ahead)) + 1)

    keys = _key(best, best_id)
    for place in range(k):
        taken = tl.max(keys)
        taken_id = taken.to(tl.int32) ^ _LAST_ID
        mates = taken_id % LANES + tl.arange(0, LANE_DEPTH) * LANES
        mate_logits = tl.load(logits + mates, mask=mates < VOCAB)
        taken_logit = tl.load(logits + taken_id)
        mate_keys = _key(mate_logits, mates)
        successor = tl.max(tl.where((mates < VOCAB) & (mate_keys < taken), mate_keys, _NO_KEY))
        keys = tl.where(keys == taken, successor, keys)
        tl.store(top_ids + row * k + place, taken_id)
        tl.store(top_logits + row * k + place, taken_logit)


def aligned(logits: Tensor) -> Tensor:
    """Triton compiles anew for a misaligned pointer, and may then sum in another order."""
    if logits.is_contiguous() and logits.data_ptr() % 16 == 0:
        return logits
    return logits.clone(memory_format=torch.contiguous_format)


def summarize(logits: Tensor, targets: Tensor, k: int) -> Summary:
    rows, vocab = logits.shape
    statistics, ranks = logits.new_empty(4, rows), logits.new_empty(rows, dtype=torch.int32)
    top_ids, top_logits = ranks.new_empty(rows, k), logits.new_empty(rows, k)
    picked = k if k <= _MOST_PICKED else 0
    lane_depth = triton.next_power_of_2(ceildiv(vocab, LANES.value))
    results = (statistics, ranks, top_ids, top_logits)
    _summarize[(rows,)](aligned(logits), targets, *results, picked, vocab, lane_depth, **OPTIONS)
    if picked < k:
        step = max(1, _SORTED_AT_ONCE // vocab)
        for start in range(0, rows, step):
            some = slice(start, start + step)
            ordered, order = (logits[some] + 0.0).sort(descending=True, stable=True)  # -0.0 + 0.0 is 0.0.
            top_ids[some], top_logits[some] = order[:, :k], ordered[:, :k]
    peak, log_sum, entropy, logit = statistics.unbind()
    return Summary(peak, log_sum, entropy, logit, ranks, top_ids, top_logits)
