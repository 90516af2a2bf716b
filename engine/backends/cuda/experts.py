"""Routes rows to experts, sorts them for the grouped matmul, and sums the results. The host reads none of it."""

import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.cuda.activations import times_sigmoid
from logitd.engine.backends.cuda.rowwise import COLUMNS, write
from logitd.engine.backends.layers import Groups, Router
from logitd.engine.sizes import ceildiv

_NEVER = tl.constexpr(-float("inf"))


@triton.jit
def _first_best(values: tl.tensor, indices: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The lowest index of the largest value. It is below `count` even if they are NaN."""
    return tl.min(tl.where(values == tl.max(values), tl.minimum(indices, count - 1), count - 1))


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    expert_scales: tl.tensor | None,
    chosen: tl.tensor,
    shares: tl.tensor,
    least_total: tl.float32,
    scale: tl.float32,
    COUNT: tl.constexpr,
    PICKS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    BLOCK: tl.constexpr,
    PICK_BLOCK: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = expert < COUNT
    x = tl.load(logits + row * COUNT + expert, mask=real, other=_NEVER)
    if SIGMOID:
        scores = times_sigmoid(1.0, x) + tl.where(real, 0.0 * x, 0.0)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, mask=real, other=0.0)
    merits = tl.where(real, merits, _NEVER)

    if KEPT_GROUPS < GROUPS:
        group = expert // (COUNT // GROUPS)
        worths = tl.full((BLOCK,), _NEVER, tl.float32)  # Each expert holds that of its group.
        for each in range(GROUPS):
            own = tl.where(group == each, merits, _NEVER)
            second = tl.max(tl.where(expert == _first_best(own, expert, COUNT), _NEVER, own))
            worths = tl.where(group == each, tl.max(own) + second, worths)
        for _ in range(KEPT_GROUPS):
            worths = tl.where(group == _first_best(worths, group, GROUPS), _NEVER, worths)
        merits = tl.where(worths > _NEVER, _NEVER, merits)

    pick = tl.arange(0, PICK_BLOCK)
    experts, picked = tl.zeros((PICK_BLOCK,), tl.int32), tl.zeros((PICK_BLOCK,), tl.float32)
    for each in range(PICKS):
        best = _first_best(merits, expert, COUNT)
        experts = tl.where(pick == each, best, experts)
        picked = tl.where(pick == each, tl.sum(tl.where(expert == best, scores, 0.0)), picked)
        merits = tl.where(expert == best, _NEVER, merits)
    if NORMALIZED:
        picked /= tl.maximum(tl.sum(picked), least_total)
    if expert_scales is not None:
        picked *= tl.load(expert_scales + experts)
    tl.store(chosen + row * PICKS + pick, experts, mask=pick < PICKS)
    tl.store(shares + row * PICKS + pick, picked * scale, mask=pick < PICKS)


def route(logits: Tensor, router: Router, chosen: Tensor, shares: Tensor) -> None:
    (rows, count), picks = logits.shape, chosen.shape[1]
    _route[(rows,)](
        logits,
        router.bias,
        router.expert_scales,
        chosen,
        shares,
        float(router.least_total or 0),
        float(router.scale),
        COUNT=count,
        PICKS=picks,
        GROUPS=router.groups,
        KEPT_GROUPS=router.kept_groups,
        SIGMOID=router.sigmoid,
        NORMALIZED=router.least_total is not None,
        BLOCK=triton.next_power_of_2(count),
        PICK_BLOCK=triton.next_power_of_2(picks),
        num_warps=1,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["products"])
def _group(chosen: tl.tensor, order: tl.tensor, starts: tl.tensor, products: tl.int32, BLOCK: tl.constexpr) -> None:
    """A program counts the products of earlier matrices, and lists those of its own after them."""
    matrix, within = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, products, BLOCK):
        picks = tl.load(chosen + first + within, mask=first + within < products, other=matrix)
        earlier += (picks < matrix).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + matrix, place)
    for first in range(0, products, BLOCK):
        own = tl.load(chosen + first + within, mask=first + within < products, other=-1) == matrix
        tl.store(order + place + tl.cumsum(own.to(tl.int32)) - 1, first + within, mask=own)
        place += tl.sum(own.to(tl.int32))


def group(chosen: Tensor, groups: Groups) -> None:
    _group[(len(groups.starts),)](chosen, *groups, len(groups.order), BLOCK=COLUMNS, enable_fp_fusion=False)


@triton.jit
def _mix(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    width: tl.int32,
    PICKS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, total = column < width, tl.zeros((BLOCK,), tl.float32)
    for pick in tl.static_range(PICKS):
        product = row * PICKS + pick
        total += tl.load(results + product * width + column, mask=real) * tl.load(shares + product)
    write(out + row * width + column, total, real, ACCUMULATE)


def mix(results: Tensor, shares: Tensor, out: Tensor, accumulate: bool) -> None:
    rows, width = out.shape
    _mix[(rows, ceildiv(width, COLUMNS))](
        results, shares, out, width, shares.shape[1], accumulate, COLUMNS, enable_fp_fusion=False
    )
