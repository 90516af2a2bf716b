"""Truncation and the draw, one program per row and with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.cuda.summary import LANES, OPTIONS, aligned
from logitd.engine.sizes import ceildiv
from logitd.engine.step import Controls

_INF = tl.constexpr(float("inf"))


@triton.jit
def _weigh(logit: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    return tl.where((logit >= cutoff) & (logit > -_INF), tl.exp((logit - peak) * sharpness), 0.0)


@triton.jit
def _truncate(
    logits: tl.tensor,
    scratch: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    cutoff: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Return the highest cutoff that keeps a weight of `count`, plus `share` of what `cutoff` keeps.

    It bisects between two logits, `low` and `high`. Each pass packs the logits still between them to the front of
    their lanes in `scratch`, so only the first few passes are long.
    """
    lane = tl.arange(0, LANES)
    kept, lowest = tl.zeros((LANES,), tl.float32), tl.full((LANES,), _INF, tl.float32)
    for start in tl.range(0, VOCAB, LANES, num_stages=3):
        logit = tl.load(logits + start + lane, mask=start + lane < VOCAB, other=-_INF)
        kept += _weigh(logit, peak, sharpness, cutoff)
        lowest = tl.where((logit >= cutoff) & (logit > -_INF), tl.minimum(lowest, logit), lowest)
    total = tl.sum(kept).to(tl.float64)
    goal = count + share * total

    if goal <= total:
        low, high = tl.min(lowest), peak
        above = tl.zeros((), tl.float64)  # The weight beyond `high`.
        source, depths = logits, (VOCAB - lane + LANES - 1) // LANES
        while low < high:
            middle = 0.5 * low + 0.5 * high
            middle = tl.where((middle > low) & (middle < high), middle, high)
            upper_weight, packed = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
            upper_low, lower_high = tl.full((LANES,), _INF, tl.float32), tl.full((LANES,), -_INF, tl.float32)
            for depth in range(tl.max(depths)):
                candidate = tl.load(source + depth * LANES + lane, mask=depth < depths, other=-_INF)
                between = (candidate >= low) & (candidate <= high)
                upper = between & (candidate >= middle)
                tl.store(scratch + packed * LANES + lane, candidate, mask=between)
                packed += between.to(tl.int32)
                upper_weight += tl.where(upper, tl.exp((candidate - peak) * sharpness), 0.0)
                upper_low = tl.where(upper, tl.minimum(upper_low, candidate), upper_low)
                lower_high = tl.where(between & ~upper, tl.maximum(lower_high, candidate), lower_high)
            tl.debug_barrier()  # The next pass may read a value in another thread than wrote it.
            source, depths = scratch, packed
            reached = above + tl.sum(upper_weight).to(tl.float64)
            if reached >= goal:
                low = tl.min(upper_low)
            else:
                above, high = reached, tl.max(lower_high)
        cutoff = low
    return cutoff


@triton.jit
def _first_past(weights: tl.tensor, places: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """Where the running sum exceeds `goal`. Rounding can never choose a place that has no weight."""
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((tl.cumsum(weights, 0) > goal) & (weights > 0), places, last))


@triton.jit
def _draw(
    logits: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    cutoff: tl.tensor,
    uniform: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Choose a block of ids by the blocks' sums, then an id within it."""
    lane, blocks = tl.arange(0, LANES), tl.arange(0, BLOCKS)
    sums = tl.zeros((BLOCKS,), tl.float64)
    for start in tl.range(0, VOCAB, LANES, num_stages=3):
        logit = tl.load(logits + start + lane, mask=start + lane < VOCAB, other=-_INF)
        sums = tl.where(blocks == start // LANES, tl.sum(_weigh(logit, peak, sharpness, cutoff)).to(tl.float64), sums)
    goal = uniform * tl.sum(sums)
    block = _first_past(sums, blocks, goal)
    goal -= tl.sum(tl.where(blocks < block, sums, 0.0))
    token = block * LANES + lane
    weights = _weigh(tl.load(logits + token, mask=token < VOCAB, other=-_INF), peak, sharpness, cutoff)
    return block * LANES + _first_past(weights.to(tl.float64), lane, goal)


@triton.jit(do_not_specialize=["temperatures", "min_ps", "top_ks", "top_ps", "uniforms"])
def _sample(
    logits: tl.tensor,
    scratch: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    uniforms: tl.tensor,
    ids: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    scratch += row * VOCAB
    temperature, min_p = tl.load(temperatures + row), tl.load(min_ps + row)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)

    lane = tl.arange(0, LANES)
    best, best_id = tl.full((LANES,), -_INF, tl.float32), lane
    for start in tl.range(0, VOCAB, LANES, num_stages=3):
        logit = tl.load(logits + start + lane, mask=start + lane < VOCAB, other=-_INF)
        logit = tl.where(logit == logit, logit, _INF)
        best, best_id = tl.where(logit > best, logit, best), tl.where(logit > best, start + lane, best_id)
    peak = tl.max(best)
    drawn = tl.min(tl.where(best == peak, best_id, VOCAB - 1))
    cutoff = tl.where(peak < _INF, -_INF, peak - peak)  # NaN for a row that holds NaN or +inf.

    if (temperature > 0) & (peak < _INF):
        sharpness = tl.minimum(tl.div_rn(1.0, temperature), 1e38)
        if min_p > 0:
            cutoff = peak + temperature * tl.log(min_p)
        if top_k > 0:  # With no sharpness every token weighs 1.
            cutoff = _truncate(logits, scratch, peak, 0.0, cutoff, top_k, 0.0, VOCAB)
        if top_p < 1:
            cutoff = _truncate(logits, scratch, peak, sharpness, cutoff, 0, top_p, VOCAB)
        drawn = _draw(logits, peak, sharpness, cutoff, tl.load(uniforms + row), VOCAB, BLOCKS)
    tl.store(ids + row, drawn)
    tl.store(cutoffs + row, cutoff)


def sample(logits: Tensor, controls: Controls[Tensor], scratch: Tensor) -> tuple[Tensor, Tensor]:
    """`scratch` is at least as large as the logits."""
    rows, vocab = logits.shape
    ids, cutoffs = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows)
    blocks = triton.next_power_of_2(ceildiv(vocab, LANES.value))
    _sample[(rows,)](aligned(logits), scratch, *controls, ids, cutoffs, vocab, blocks, **OPTIONS)
    return ids, cutoffs
