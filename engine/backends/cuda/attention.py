"""Causal attention over one-token slots. Decode and prefill run the same compiled kernel.

Positions are cut into spans of 128, 256, 384 and so on. Each span's softmax starts afresh, and the spans are folded
together in order. A large step does all that in one program per tile and head; a small step spreads the spans over
the card and folds them in a second kernel. The arithmetic is the same, so the bits are too. Growing spans keep
their number near the square root of the context: 8 at 4,096 tokens and 45 at 131,072.

Keys that a row cannot see leave its state exactly as it was, so its tile mates do not matter either.
"""

from math import e, isqrt, log2

import triton
import triton.language as tl
from torch import Tensor, float32

from logitd.engine.backends.base import Attention, Batch
from logitd.engine.backends.cuda.card import Card
from logitd.engine.sizes import ceildiv

_SPAN_UNIT = tl.constexpr(64)  # Span s starts at s * (s + 1) units. A unit is a whole number of key blocks.
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two empty states can be folded.
_LOG2_E = tl.constexpr(log2(e))
_MOST_SPREAD_ROWS = 128  # Bounds the memory for spans that wait to be folded.


@triton.jit
def _span_of(position: tl.tensor) -> tl.tensor:
    return (tl.sqrt_rn((position // _SPAN_UNIT * 4 + 1).to(tl.float32)).to(tl.int32) - 1) // 2


@triton.jit
def _fold(
    peak: tl.tensor,
    mass: tl.tensor,
    values: tl.tensor,
    span_peak: tl.tensor,
    span_mass: tl.tensor,
    span_values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(peak, span_peak)
    old, new = tl.exp2(peak - top), tl.exp2(span_peak - top)
    return top, mass * old + span_mass * new, values * old[:, None] + span_values * new[:, None]


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The exponential form cancels near zero, where most capped scores lie; the series is exact there."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit(
    do_not_specialize=[
        *("positions", "seats", "tile_starts", "tile_sizes", "slot_table"),
        *("slot_count", "table_stride", "window", "spans"),
    ]
)
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    tile_starts: tl.tensor,
    tile_sizes: tl.tensor,
    slot_table: tl.tensor,
    span_states: tl.tensor,  # [rows, heads, spans, 2]: peak and mass
    span_sums: tl.tensor,  # [rows, heads, spans, head_dim]
    out: tl.tensor,
    scale: tl.float32,
    out_stride: tl.int32,
    slot_count: tl.int32,
    table_stride: tl.int32,
    window: tl.int32,
    spans: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    size = tl.load(tile_sizes + tl.program_id(0))
    start = tl.load(tile_starts + tl.program_id(0))
    if size == 0:
        return
    kv_head = tl.program_id(1)
    spread = tl.num_programs(2) > 1
    first_position = tl.load(positions + start)
    table = slot_table + tl.load(seats + start).to(tl.int64) * table_stride
    head_cache = cache + kv_head.to(tl.int64) * slot_count * (2 * HEAD_DIM)
    first_key, key_end = tl.maximum(first_position - window + 1, 0), first_position + size

    # The query heads that share this key head are packed into the tile, so keys are read once for all of them.
    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    row = (start + token).to(tl.int64)
    position = first_position + token
    dim = tl.arange(0, DIMS)[None, :]
    real = (token < size)[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + (row * HEADS + head)[:, None] * HEAD_DIM + dim, mask=real, other=0.0)

    peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    values = tl.zeros((QUERIES, DIMS), tl.float32)
    for span in range(_span_of(first_key) + tl.program_id(2), _span_of(key_end - 1) + 1, tl.num_programs(2)):
        span_peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
        span_mass = tl.zeros((QUERIES,), tl.float32)
        span_values = tl.zeros((QUERIES, DIMS), tl.float32)
        span_start = tl.maximum(span * (span + 1) * _SPAN_UNIT, first_key // KEYS * KEYS)
        span_end = tl.minimum((span + 1) * (span + 2) * _SPAN_UNIT, key_end)
        for block in range(span_start, span_end, KEYS):
            key = block + tl.arange(0, KEYS)
            # Slots outside the tile's view may hold NaN, so the nearest one inside stands in for them.
            slot = tl.load(table + tl.minimum(tl.maximum(key, first_key), key_end - 1))
            cached = head_cache + slot.to(tl.int64)[:, None] * (2 * HEAD_DIM) + dim
            block_keys = tl.load(cached, mask=dim < HEAD_DIM, other=0.0)
            block_values = tl.load(cached + HEAD_DIM, mask=dim < HEAD_DIM, other=0.0)

            scores = tl.dot(query, tl.trans(block_keys), input_precision="ieee")
            if SOFTCAP > 0:
                scores = _tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * _LOG2_E)
            else:
                scores *= scale * _LOG2_E
            distance = (position[:, None] - key[None, :]).to(tl.uint32)  # Later keys wrap round to beyond any window.
            scores = tl.where(distance < window.to(tl.uint32), scores, -float("inf"))
            top = tl.maximum(span_peak, tl.max(scores, 1))
            weights, old = tl.exp2(scores - top[:, None]), tl.exp2(span_peak - top)
            span_peak = top
            span_mass = span_mass * old + tl.sum(weights, 1)
            span_values *= old[:, None]
            span_values = tl.dot(weights.to(block_values.dtype), block_values, span_values, input_precision="ieee")

        if spread:
            entry = (row * HEADS + head) * spans + span
            tl.store(span_states + entry * 2, span_peak, mask=token < size)
            tl.store(span_states + entry * 2 + 1, span_mass, mask=token < size)
            tl.store(span_sums + entry[:, None] * HEAD_DIM + dim, span_values, mask=real)
        else:
            peak, mass, values = _fold(peak, mass, values, span_peak, span_mass, span_values)
    if not spread:
        target = out + (row * out_stride + head * HEAD_DIM)[:, None] + dim
        tl.store(target, values * tl.div_rn(1.0, mass)[:, None], mask=real)


@triton.jit(do_not_specialize=["positions", "window", "spans"])
def _fold_spans(
    positions: tl.tensor,
    span_states: tl.tensor,
    span_sums: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int32,
    window: tl.int32,
    spans: tl.int32,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) + tl.arange(0, 1)
    dim = tl.arange(0, DIMS)[None, :]
    position = tl.load(positions + row)
    peak = tl.full((1,), _NO_PEAK, tl.float32)
    mass = tl.zeros((1,), tl.float32)
    values = tl.zeros((1, DIMS), tl.float32)
    for span in range(_span_of(tl.maximum(position - window + 1, 0)), _span_of(position) + 1):
        entry = (row * HEADS + head) * spans + span
        span_peak, span_mass = tl.load(span_states + entry * 2), tl.load(span_states + entry * 2 + 1)
        span_values = tl.load(span_sums + entry[:, None] * HEAD_DIM + dim, mask=dim < HEAD_DIM)
        peak, mass, values = _fold(peak, mass, values, span_peak, span_mass, span_values)
    target = out + (row * out_stride + head * HEAD_DIM)[:, None] + dim
    tl.store(target, values * tl.div_rn(1.0, mass)[:, None], mask=dim < HEAD_DIM)


def tile_queries(heads_per_kv_head: int) -> int:
    return max(64, 1 << (heads_per_kv_head - 1).bit_length())


def attend(queries: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor, card: Card) -> None:
    rows, tiles, longest = queries.shape[0], batch.tile_starts.shape[0], batch.slot_table.shape[1]
    group, window = layer.heads // layer.kv_heads, min(layer.window or longest, longest)
    dims = max(16, triton.next_power_of_2(layer.head_dim))
    head_bytes = dims * cache.element_size()
    # Half of the stages fetch slots, so five keep two blocks of keys on their way. Two programs still fit on Hopper.
    roomy = card.shared_bytes > 160 << 10
    warps, stages = (8, 3 if roomy else 1) if cache.dtype == float32 else (4, 5 if roomy else 3)

    spans = (isqrt((longest - 1) // _SPAN_UNIT.value * 4 + 1) + 1) // 2
    spread = 1
    if rows <= _MOST_SPREAD_ROWS:
        spread = min(spans, ceildiv(4 * card.multiprocessors, tiles * layer.kv_heads))
    entries = rows * layer.heads * spans if spread > 1 else 1
    span_states = out.new_empty(entries, 2, dtype=float32)
    span_sums = out.new_empty(entries, layer.head_dim, dtype=float32)

    # The two kernels must round a fold alike, so neither lets the compiler fuse products into sums.
    common = {"HEADS": layer.heads, "HEAD_DIM": layer.head_dim, "DIMS": dims, "enable_fp_fusion": False}
    _attend[(tiles, layer.kv_heads, spread)](
        queries,
        cache,
        batch.positions,
        batch.seats,
        batch.tile_starts,
        batch.tile_sizes,
        batch.slot_table,
        span_states,
        span_sums,
        out,
        layer.scale,
        out.stride(0),
        cache.shape[1],
        batch.slot_table.stride(0),
        window,
        spans,
        GROUP=group,
        SOFTCAP=float(layer.softcap),
        QUERIES=tile_queries(group),
        KEYS=min(64, (16 << 10) // head_bytes),
        num_warps=warps,
        num_stages=stages,
        **common,
    )
    # An empty grid launches nothing, but has the kernel compiled whichever kind of step comes first.
    _fold_spans[(rows if spread > 1 else 0, layer.heads)](
        batch.positions, span_states, span_sums, out, out.stride(0), window, spans, num_warps=1, **common
    )
