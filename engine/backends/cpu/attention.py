"""Attention over the cache, with an online softmax.

Positions are cut into spans. Each span's softmax starts afresh, and the spans are folded together in order. A step
with many rows does that within one task. A step with few spreads the spans over the workers, and `fold_spans` ends
the work. The arithmetic is the same, so the bits are too.

A block or a span that a row cannot see multiplies its sums by exactly 1 and adds exactly 0, so the rows beside it do
not change its bits either.
"""

from typing import NamedTuple

import numpy as np

from logitd.engine.backends.cpu.cache import BLOCK, Upcoming, depth_of, gather, value_rows
from logitd.engine.backends.cpu.integers import as_operand, dot_size, holds_integers, store_integers
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.tiles import PANEL, TILE_ROWS, multiply, multiply_gathered
from logitd.engine.backends.cpu.vectors import (
    LOG2_E,
    Pointer,
    exp2,
    fma,
    lane_numbers,
    largest,
    load,
    load_part,
    maximum,
    minimum,
    retype,
    splat,
    store,
    store_part,
    total,
    where,
)

SPAN = 16 * BLOCK

# A query's softmax so far is two vectors and then its sums of values. The peak fills all lanes, and the weight is kept
# by lane. Scores are powers of two.
_PEAK, _WEIGHT, _SUMS = 0, LANES, 2 * LANES
# What one stage of a block hands to the next, for each row of a tile.
_DECAY, _UNIT, _NOTE_SIZE = 0, LANES, 2 * LANES


class Scratch(NamedTuple):
    """Where each part of a worker's memory starts, in float32s. The scores, [TILE_ROWS, BLOCK], come first."""

    products: int  # [TILE_ROWS, PANEL]
    notes: int  # [TILE_ROWS, _NOTE_SIZE]
    units: int  # [2, BLOCK] Of the keys, and of the values.
    offsets: int  # int64 [BLOCK]
    keys: int  # [width, BLOCK]
    values: int  # [BLOCK, width]
    queries: int  # [queries, width]
    scales: int  # [queries, LANES]
    states: int  # [queries, state_size] Of this span.
    folded: int  # The same, of the spans before it.
    end: int


@inlined
def padded(dim: int) -> int:
    return (dim + PANEL - 1) // PANEL * PANEL


@inlined
def state_size(dim: int) -> int:
    return _SUMS + padded(dim)


@inlined
def scratch_layout(count: int, dim: int) -> Scratch:
    products = TILE_ROWS * BLOCK
    notes = products + TILE_ROWS * PANEL
    units = notes + TILE_ROWS * _NOTE_SIZE
    offsets = units + 2 * BLOCK
    keys = offsets + 2 * BLOCK
    values = keys + padded(dim) * BLOCK
    queries = values + BLOCK * padded(dim)
    scales = queries + count * padded(dim)
    states = scales + count * LANES
    folded = states + count * state_size(dim)
    end = folded + count * state_size(dim)
    return Scratch(products, notes, units, offsets, keys, values, queries, scales, states, folded, end)


def attend(
    task: int,
    memory: Pointer,
    qkv: Pointer,
    cache: Pointer,
    positions: Pointer,
    seats: Pointer,
    tile_starts: Pointer,
    tile_sizes: Pointer,
    slot_table: Pointer,
    spans: Pointer,
    sinks: Pointer,
    out: Pointer,
    tiles: int,
    ways: int,
    table_width: int,
    heads: int,
    kv_heads: int,
    qkv_heads: int,
    dim: int,
    value_dim: int,
    head_size: int,
    slot_size: int,
    reach: int,
    has_sinks: int,
    scale: float,
    softcap: float,
) -> None:
    """A task is one tile, one key head with all the query heads that share it, and one in every `ways` spans.

    A row sees `reach` positions. With several ways, `spans` gets the states: [rows, heads, spans, state_size].
    """
    way, kv_head, tile = task % ways, task // ways % kv_heads, tiles - 1 - task // ways // kv_heads  # Long ones first.
    group, start = heads // kv_heads, tile_starts[tile]
    count, position = tile_sizes[tile] * group, positions[start]
    first_block, end = _first_block(position, reach), position + tile_sizes[tile]
    first_span = first_block // SPAN + way
    if count == 0 or first_span * SPAN >= end:
        return
    # This worker will most likely take the next head too.
    after = task // ways + 1
    row_after = tile_starts[max(tiles - 1 - after // kv_heads, 0)]
    block_after = _first_block(positions[row_after], reach)
    slots_after = slot_table + (seats[row_after] * table_width + block_after)
    next_task = cache + after % kv_heads * head_size, slots_after, positions[row_after] + 1 - block_after
    slots, cache = slot_table + seats[start] * table_width, cache + kv_head * head_size
    at, size = scratch_layout(count, dim), state_size(dim)

    for query in range(count):
        source = qkv + ((start + query // group) * qkv_heads + kv_head * group + query % group) * dim
        _take_query(
            cache, source, memory + (at.queries + query * padded(dim)), memory + (at.scales + query * LANES), dim, scale
        )
    for span in range(first_span, (end - 1) // SPAN + 1, ways):
        # Folding the first span into nothing would change no bit, so it takes the fold's own place.
        states = memory + (at.folded if span == first_span else at.states)
        for query in range(count):
            _clear(states + query * size, dim)
        for block in range(max(first_block, span * SPAN), min(end, (span + 1) * SPAN), BLOCK):
            left = end - block
            upcoming = (cache, slots + (block + BLOCK), left - BLOCK) if left > BLOCK else next_task
            keys = (cache, slots + block, left)
            _attend_block(
                memory, at, states, keys, upcoming, slot_size, dim, count, group, position - block, reach, softcap
            )
        for query in range(count):
            if ways > 1:
                entry = ((start + query // group) * heads + kv_head * group + query % group) * span_count(table_width)
                for index in range(0, size, LANES):
                    store(spans + ((entry + span) * size + index), load(states + (query * size + index)))
            elif span != first_span:
                _fold(memory + (at.folded + query * size), states + query * size, dim)
    for query in range(count if ways == 1 else 0):
        head = kv_head * group + query % group
        target = out + ((start + query // group) * heads + head) * value_dim
        _finish(memory + (at.folded + query * size), target, value_dim, sinks + head, has_sinks)


def fold_spans(
    row: int,
    _: Pointer,
    spans: Pointer,
    positions: Pointer,
    sinks: Pointer,
    out: Pointer,
    table_width: int,
    heads: int,
    dim: int,
    value_dim: int,
    reach: int,
    has_sinks: int,
) -> None:
    size, first = state_size(dim), _first_block(positions[row], reach) // SPAN
    for head in range(row * heads, (row + 1) * heads):
        states = spans + head * span_count(table_width) * size
        for span in range(first + 1, positions[row] // SPAN + 1):
            _fold(states + first * size, states + span * size, dim)
        _finish(states + first * size, out + head * value_dim, value_dim, sinks + head % heads, has_sinks)


@inlined
def span_count(positions: int) -> int:
    return (positions + SPAN - 1) // SPAN


@inlined
def _first_block(position: int, reach: int) -> int:
    return max(0, position - reach + 1) // BLOCK * BLOCK


@inlined
def _take_query(
    cache: Pointer, source: Pointer, target: Pointer, scale_vector: Pointer, dim: int, scale: float
) -> None:
    unit = splat(1.0)
    if holds_integers(cache):
        unit = store_integers(target, source, dim, dot_size(source, dim))
    for index in range(0, 0 if holds_integers(cache) else dim, LANES):
        store(target + index, load_part(source + index, dim - index))
    store(scale_vector, unit * (scale * LOG2_E))


@inlined
def _clear(state: Pointer, dim: int) -> None:
    store(state + _PEAK, -1e30)  # Finite, so that two empty states can be folded.
    for index in range(_WEIGHT, state_size(dim), LANES):
        store(state + index, 0.0)


@inlined
def _fold(state: Pointer, later: Pointer, dim: int) -> None:
    peak = maximum(load(state + _PEAK), load(later + _PEAK))
    old, new = exp2(load(state + _PEAK) - peak), exp2(load(later + _PEAK) - peak)
    store(state + _PEAK, peak)
    for index in range(_WEIGHT, state_size(dim), LANES):
        store(state + index, fma(load(state + index), old, load(later + index) * new))


@inlined
def _finish(state: Pointer, target: Pointer, dim: int, sink: Pointer, has_sink: int) -> None:
    weight = total(load(state + _WEIGHT))
    if has_sink:
        weight += largest(exp2(minimum(126.0, splat(sink[0]) * LOG2_E - load(state + _PEAK))))
    share = splat(1.0 / weight)
    for index in range(0, dim, LANES):
        store_part(target + index, load(state + (_SUMS + index)) * share, dim - index)


@inlined
def _attend_block(
    scores: Pointer,
    at: Scratch,
    states: Pointer,
    block: Upcoming,
    upcoming: Upcoming,
    slot_size: int,
    dim: int,
    count: int,
    group: int,
    position: int,
    reach: int,
    softcap: float,
) -> None:
    """Add one block of keys to `count` queries' states. `position` is the first query's, counted from the block."""
    cache, slots, left = block
    width, size, depth = padded(dim), state_size(dim), depth_of(cache, dim)
    products, notes, units = scores + at.products, scores + at.notes, scores + at.units
    keys, queries = as_operand(scores + at.keys, cache), as_operand(scores + at.queries, cache)
    offsets, spare_values = retype(scores + at.offsets, np.int64), retype(scores + at.values, cache)
    unseen = position - reach + 1
    values = gather(cache, slot_size, depth, slots, unseen, left, width, keys, offsets, spare_values, units, upcoming)
    for first in range(max(0, -position) * group, count, TILE_ROWS):
        rows, state = min(TILE_ROWS, count - first), states + first * size
        multiply(rows, queries + first * width, width, keys, depth, scores)
        # Short loops, one stage each, let the processor work on several rows' chains at once.
        for row in range(rows):
            last, scale = position + (first + row) // group, scores + (at.scales + (first + row) * LANES)
            note = notes + row * _NOTE_SIZE
            _score(cache, scores + row * BLOCK, state + row * size, note, scale, units, last - reach, last, softcap)
        for row in range(rows):
            _weigh(cache, scores + row * BLOCK, state + row * size, notes + row * _NOTE_SIZE, units + BLOCK)
        for row in range(rows if holds_integers(cache) else 0):
            weights, unit = scores + row * BLOCK, notes + (row * _NOTE_SIZE + _UNIT)
            store(unit, store_integers(weights, weights, BLOCK, splat(total(load(unit)))))
        seen = value_rows(cache, position + (first + rows - 1) // group + 1)
        for panel in range(0, width, PANEL):
            multiply_gathered(rows, as_operand(scores, cache), BLOCK, values + panel, seen, products, offsets)
            for row in range(rows):
                note, sums = notes + row * _NOTE_SIZE, state + (row * size + _SUMS + panel)
                decay, factor = load(note + _DECAY), load(note + _UNIT) if holds_integers(cache) else splat(1.0)
                for index in range(0, PANEL, LANES):
                    store(sums + index, fma(load(sums + index), decay, load(products + (row * PANEL + index)) * factor))


@inlined
def _score(
    cache: Pointer,
    scores: Pointer,
    state: Pointer,
    note: Pointer,
    scale_vector: Pointer,
    units: Pointer,
    before: int,
    last: int,
    softcap: float,
) -> None:
    """Turn one query's products into scores, and raise its peak. It sees the keys in (before, last]."""
    scale, masked = load(scale_vector), before >= 0 or last < BLOCK - 1
    old = peaks = load(state + _PEAK)
    for index in range(0, BLOCK, LANES):
        score = load(scores + index) * (scale * load(units + index) if holds_integers(cache) else scale)
        if softcap:
            growth = exp2(minimum(100.0, score * (2.0 / softcap)))
            score = (growth - 1.0) / (growth + 1.0) * (softcap * LOG2_E)
        if masked:
            key = lane_numbers(index)
            score = where(key > last, -np.inf, where(key > before, score, -np.inf))
        store(scores + index, score)
        peaks = maximum(score, peaks)
    store(state + _PEAK, largest(peaks))
    store(note + _DECAY, old)


@inlined
def _weigh(cache: Pointer, scores: Pointer, state: Pointer, note: Pointer, value_units: Pointer) -> None:
    peak, weights, sizes = load(state + _PEAK), splat(0.0), splat(0.0)
    for index in range(0, BLOCK, LANES):
        weight = exp2(load(scores + index) - peak)
        weights = weights + weight
        if holds_integers(cache):  # The values' units go into the weights, whose sum then sets their own unit.
            weight = weight * load(value_units + index)
            sizes = sizes + weight
        store(scores + index, weight)
    decay = exp2(load(note + _DECAY) - peak)  # Until now it held the earlier peak.
    store(note + _DECAY, decay)
    store(note + _UNIT, sizes)
    store(state + _WEIGHT, fma(load(state + _WEIGHT), decay, weights))
