"""Causal attention over one-token slots. Decode and prefill run the same compiled kernel.

Positions are cut into spans of 128, 256, 384 and so on. Each span's softmax starts afresh, and the spans are folded
together in order. Growing spans keep their number near the square root of the context: 8 at 4,096 tokens and 45 at
131,072.

Most tiles do all that in one program per key head. A tile that holds a large share of the step's keys gets helpers
instead: the spans are dealt out among them and parked, and another kernel folds them. The arithmetic is the same, so
the bits are too. The card makes this plan itself, so a captured step follows the contexts' lengths.

Keys that a row cannot see leave its state exactly as it was, so its tile mates do not matter either.
"""

from math import e, isqrt, log2

import torch
import triton
import triton.language as tl
from torch import Tensor, float32

from logitd.engine.backends.cuda.activations import tanh
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.layers import Attention, Batch
from logitd.engine.sizes import ceildiv

_SPAN_UNIT = tl.constexpr(64)  # Span s starts at s * (s + 1) units. A unit is a whole number of key blocks.
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two empty states can be folded.
_LOG2_E = tl.constexpr(log2(e))
_WIDEST_USUAL_HEAD = 256  # The sums of 64 wider ones would not fit in registers.
_MOST_PARKED_BYTES = 128 << 20

# A plan is five lists of this length. Only so many tiles can have helpers, and decode rows come first.
_PLANNED = tl.constexpr(1024)
_SHARERS, _PLACE = tl.constexpr(0), tl.constexpr(1024)  # By tile: its programs, and where its rows are parked.
_HELPED, _TURN = tl.constexpr(2048), tl.constexpr(3072)  # By helper: its tile or -1, and which sharer it is.
_PARKED = tl.constexpr(4096)  # By place: its row, or -1.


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
def _share(peak: tl.tensor, mass: tl.tensor, sinks: tl.tensor | None, head: tl.tensor) -> tl.tensor:
    """What turns a finished softmax's sums into its result."""
    if sinks is not None:
        mass += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - peak, 126.0))
    return tl.div_rn(1.0, mass)[:, None]


@triton.jit(do_not_specialize=["positions", "tile_starts", "tile_sizes", "tiles", "window", "helpers", "places"])
def _plan(
    positions: tl.tensor,
    tile_starts: tl.tensor,
    tile_sizes: tl.tensor,
    plan: tl.tensor,
    tiles: tl.int32,
    window: tl.int32,
    helpers: tl.int32,
    places: tl.int32,
) -> None:
    """Each tile gets helpers in proportion to its keys, as long as there are places for its rows."""
    each = tl.arange(0, _PLANNED)
    size = tl.load(tile_sizes + each, mask=each < tiles, other=0)
    start = tl.load(tile_starts + each, mask=each < tiles, other=0)
    position = tl.load(positions + start, mask=size > 0, other=0)
    first_key, last_key = tl.maximum(position - window + 1, 0), position + tl.maximum(size - 1, 0)
    keys = tl.where(size > 0, last_key + 1 - first_key, 0).to(tl.int64)
    due = (keys * helpers // tl.maximum(tl.sum(keys), 1)).to(tl.int32)
    due = tl.minimum(due, _span_of(last_key) - _span_of(first_key))
    place_end = tl.cumsum(tl.where(due > 0, size, 0))
    due = tl.where(place_end <= places, due, 0)
    parked, first_helper = tl.where(due > 0, size, 0), tl.cumsum(due) - due

    tl.store(plan + _SHARERS + each, due + 1)
    tl.store(plan + _PLACE + each, place_end - parked)
    for turn in range(tl.max(due)):
        tl.store(plan + _HELPED + first_helper + turn, each, mask=turn < due)
        tl.store(plan + _TURN + first_helper + turn, turn + 1, mask=turn < due)
    tl.store(plan + _HELPED + each, -1, mask=each >= tl.sum(due))
    for token in range(tl.max(parked)):
        tl.store(plan + _PARKED + place_end - parked + token, start + token, mask=token < parked)
    tl.store(plan + _PARKED + each, -1, mask=each >= tl.sum(parked))


@triton.jit(
    do_not_specialize=[
        *("positions", "seats", "tile_starts", "tile_sizes", "slot_table"),
        *("slot_count", "table_stride", "window", "spans", "helpers"),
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
    sinks: tl.tensor | None,
    plan: tl.tensor,
    span_states: tl.tensor,  # [places, heads, spans, 2]: peak and mass
    span_sums: tl.tensor,  # [places, heads, spans, head_dim]
    out: tl.tensor,
    scale: tl.float32,
    out_stride: tl.int32,
    slot_count: tl.int32,
    table_stride: tl.int32,
    window: tl.int32,
    spans: tl.int32,
    helpers: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,  # Of a value.
    KEY_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    TAIL_DIMS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ALWAYS_MASKED: tl.constexpr,  # Even a block whose every key is seen by every row.
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    tile, turn = tl.program_id(0) - helpers, 0
    if tile < 0:
        tile, turn = tl.load(plan + _HELPED + tl.program_id(0)), tl.load(plan + _TURN + tl.program_id(0))
    size = tl.load(tile_sizes + tile, mask=tile >= 0, other=0)
    if size == 0:
        return
    start, sharers = tl.load(tile_starts + tile), tl.load(plan + _SHARERS + tile, mask=tile < _PLANNED, other=1)
    SLOT: tl.constexpr = KEY_DIM if LATENT else 2 * HEAD_DIM
    kv_head = tl.program_id(1) * GROUP // (HEADS // KV_HEADS)
    first_position = tl.load(positions + start)
    table = slot_table + tl.load(seats + start).to(tl.int64) * table_stride
    head_cache = cache + kv_head.to(tl.int64) * slot_count * SLOT
    first_key, key_end = tl.maximum(first_position - window + 1, 0), first_position + size

    # The query heads that share this key head are packed into the tile, so keys are read once for all of them.
    token = tl.arange(0, QUERIES) // GROUP
    head = tl.program_id(1) * GROUP + tl.arange(0, QUERIES) % GROUP
    row = (start + token).to(tl.int64)
    position = first_position + token
    dim = tl.arange(0, DIMS)[None, :]
    real = (token < size)[:, None] & (dim < HEAD_DIM)
    source = queries + (row * HEADS + head)[:, None] * KEY_DIM
    query = tl.load(source + dim, mask=real, other=0.0)
    if LATENT:  # A key goes on past its value.
        tail = HEAD_DIM + tl.arange(0, TAIL_DIMS)[None, :]
        query_tail = tl.load(source + tail, mask=(token < size)[:, None] & (tail < KEY_DIM), other=0.0)

    peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    values = tl.zeros((QUERIES, DIMS), tl.float32)
    for span in range(_span_of(first_key) + turn, _span_of(key_end - 1) + 1, sharers):
        span_peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
        span_mass = tl.zeros((QUERIES,), tl.float32)
        span_values = tl.zeros((QUERIES, DIMS), tl.float32)
        span_start = tl.maximum(span * (span + 1) * _SPAN_UNIT, first_key // KEYS * KEYS)
        span_end = tl.minimum((span + 1) * (span + 2) * _SPAN_UNIT, key_end)
        for block in range(span_start, span_end, KEYS):
            key = block + tl.arange(0, KEYS)
            # Slots outside the tile's view may hold NaN, so the nearest one inside stands in for them.
            slot = tl.load(table + tl.minimum(tl.maximum(key, first_key), key_end - 1))
            cached = head_cache + slot.to(tl.int64)[:, None] * SLOT
            block_keys = tl.load(cached + dim, mask=dim < HEAD_DIM, other=0.0)
            block_values = block_keys if LATENT else tl.load(cached + HEAD_DIM + dim, mask=dim < HEAD_DIM, other=0.0)

            scores = tl.dot(query, tl.trans(block_keys), input_precision="ieee")
            if LATENT:
                key_tails = tl.load(cached + tail, mask=tail < KEY_DIM, other=0.0)
                scores = tl.dot(query_tail, tl.trans(key_tails), scores, input_precision="ieee")
            if SOFTCAP > 0:
                scores = tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * _LOG2_E)
            else:
                scores *= scale * _LOG2_E
            if ALWAYS_MASKED or (block + KEYS > first_position + 1) | (block < key_end - window):
                distance = (position[:, None] - key[None, :]).to(tl.uint32)  # Later keys wrap round past any window.
                scores = tl.where(distance < window.to(tl.uint32), scores, -float("inf"))
            top = tl.maximum(span_peak, tl.max(scores, 1))
            weights, old = tl.exp2(scores - top[:, None]), tl.exp2(span_peak - top)
            span_peak = top
            span_mass = span_mass * old + tl.sum(weights, 1)
            span_values *= old[:, None]
            span_values = tl.dot(weights.to(block_values.dtype), block_values, span_values, input_precision="ieee")

        if sharers > 1:
            entry = ((tl.load(plan + _PLACE + tile) + token).to(tl.int64) * HEADS + head) * spans + span
            tl.store(span_states + entry * 2, span_peak, mask=token < size)
            tl.store(span_states + entry * 2 + 1, span_mass, mask=token < size)
            tl.store(span_sums + entry[:, None] * HEAD_DIM + dim, span_values, mask=real)
        else:
            peak, mass, values = _fold(peak, mass, values, span_peak, span_mass, span_values)
    if sharers == 1:
        target = out + (row * out_stride + head * HEAD_DIM)[:, None] + dim
        tl.store(target, values * _share(peak, mass, sinks, head), mask=real)


@triton.jit(do_not_specialize=["positions", "window", "spans"])
def _fold_spans(
    positions: tl.tensor,
    sinks: tl.tensor | None,
    plan: tl.tensor,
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
    row = tl.load(plan + _PARKED + tl.program_id(0)).to(tl.int64)
    if row < 0:
        return
    head = tl.program_id(1) + tl.arange(0, 1)
    dim = tl.arange(0, DIMS)[None, :]
    position = tl.load(positions + row)
    peak = tl.full((1,), _NO_PEAK, tl.float32)
    mass = tl.zeros((1,), tl.float32)
    values = tl.zeros((1, DIMS), tl.float32)
    for span in range(_span_of(tl.maximum(position - window + 1, 0)), _span_of(position) + 1):
        entry = (tl.program_id(0).to(tl.int64) * HEADS + head) * spans + span
        span_peak, span_mass = tl.load(span_states + entry * 2), tl.load(span_states + entry * 2 + 1)
        span_values = tl.load(span_sums + entry[:, None] * HEAD_DIM + dim, mask=dim < HEAD_DIM)
        peak, mass, values = _fold(peak, mass, values, span_peak, span_mass, span_values)
    target = out + (row * out_stride + head * HEAD_DIM)[:, None] + dim
    tl.store(target, values * _share(peak, mass, sinks, head), mask=dim < HEAD_DIM)


def tile_shape(layer: Attention, dtype: torch.dtype, card: Card) -> tuple[int, int]:
    """The queries in one program, and how many heads they come from. All these heads share one key head."""
    group = layer.heads // layer.kv_heads
    if layer.value_dim <= _WIDEST_USUAL_HEAD:
        # With fewer queries than dimensions, older cards share a row among warps, which then wait for each other.
        tall = 64 < layer.value_dim <= 128 and dtype != float32 and not card.hopper_like
        return max(128 if tall else 64, triton.next_power_of_2(group)), group
    queries = 16 if dtype == float32 and not card.roomy else 32  # More would not fit in shared memory.
    return queries, max(heads for heads in range(1, queries + 1) if group % heads == 0)


def _schedule(queries: int, dims: int, dtype: torch.dtype, card: Card) -> tuple[int, int, int]:
    """The keys in one block, and a program's warps and pipeline stages."""
    keys = min(64, max(16, (16 << 10) // (dims * dtype.itemsize)))
    if dims > _WIDEST_USUAL_HEAD:
        return keys, 8, 3 if card.roomy and dtype != float32 else 1
    if dtype == float32:
        return keys, 8, 3 if card.roomy else 1
    warps = min(8, queries // 16)
    if card.roomy:
        # Half of the stages fetch slots, so five keep two blocks of keys on their way. Two programs fit on Hopper.
        return keys, warps, 5
    if queries > 64 and dims == 128:
        return 32, warps, 5  # Larger blocks would spill registers.
    return keys, warps, 3


class Plans:
    """A pass's layers share their plans. A new pass is known by its new tensor of positions."""

    def __init__(self) -> None:
        self._positions: Tensor | None = None
        self._plans: dict[tuple[int, ...], Tensor] = {}

    def of(self, batch: Batch, window: int, helpers: int, places: int) -> Tensor:
        if batch.positions is not self._positions:
            self._positions, self._plans = batch.positions, {}
        if (limits := (len(batch.tile_starts), window, helpers, places)) not in self._plans:
            plan = self._plans[limits] = batch.positions.new_empty(5, _PLANNED.value)
            _plan[(1,)](batch.positions, batch.tile_starts, batch.tile_sizes, plan, *limits, enable_fp_fusion=False)
        return self._plans[limits]


def attend(
    queries: Tensor, layer: Attention, cache: Tensor, batch: Batch, out: Tensor, card: Card, plans: Plans
) -> None:
    rows, tiles, longest = queries.shape[0], batch.tile_starts.shape[0], batch.slot_table.shape[1]
    (tile_queries, group), window = tile_shape(layer, cache.dtype, card), min(layer.window or longest, longest)
    dims = max(16, triton.next_power_of_2(layer.value_dim))
    keys, warps, stages = _schedule(tile_queries, dims, cache.dtype, card)

    spans = (isqrt((longest - 1) // _SPAN_UNIT.value * 4 + 1) + 1) // 2
    helpers = min(_PLANNED.value, ceildiv(4 * card.multiprocessors, layer.heads // group))
    places = min(rows, card.multiprocessors, ceildiv(_MOST_PARKED_BYTES, 4 * layer.heads * spans * layer.value_dim))
    span_states = out.new_empty(places, layer.heads, spans, 2, dtype=float32)
    span_sums = out.new_empty(places, layer.heads, spans, layer.value_dim, dtype=float32)
    plan = plans.of(batch, window, helpers, places)

    # The two kernels must round a fold alike, so neither lets the compiler fuse products into sums.
    common = {"HEADS": layer.heads, "HEAD_DIM": layer.value_dim, "DIMS": dims, "enable_fp_fusion": False}
    _attend[(helpers + tiles, layer.heads // group)](
        queries,
        cache,
        batch.positions,
        batch.seats,
        batch.tile_starts,
        batch.tile_sizes,
        batch.slot_table,
        layer.sinks,
        plan,
        span_states,
        span_sums,
        out,
        layer.scale,
        out.stride(0),
        cache.shape[1],
        batch.slot_table.stride(0),
        window,
        spans,
        helpers,
        KV_HEADS=layer.kv_heads,
        GROUP=group,
        KEY_DIM=layer.head_dim,
        LATENT=layer.latent > 0,
        TAIL_DIMS=max(16, triton.next_power_of_2(layer.head_dim - layer.value_dim)),
        SOFTCAP=float(layer.softcap),
        # A branch hides from the compiler that one product feeds the other, and it then shares rows among more warps.
        ALWAYS_MASKED=not (card.hopper_like and warps == 4),
        QUERIES=tile_queries,
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
        **common,
    )
    parked = (plan, span_states, span_sums)
    _fold_spans[(places, layer.heads)](
        batch.positions, layer.sinks, *parked, out, out.stride(0), window, spans, num_warps=1, **common
    )
