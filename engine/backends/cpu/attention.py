"""Attention over the cache, with an online softmax."""

import numpy as np

from logitd.engine.backends.cpu.cache import BLOCK, depth_of, gather, value_rows
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.pairs import as_operand, holds_pairs, length, store_pairs
from logitd.engine.backends.cpu.tiles import PANEL, TILE_ROWS, multiply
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
from logitd.engine.sizes import round_up

# A query's state is these vectors. Sums are kept by lane, and the others fill all lanes. Scores are powers of two.
_PEAK, _WEIGHT, _SCALE, _DECAY, _UNIT, _STATE_SIZE = range(0, 6 * LANES, LANES)


def scratch_floats(queries: int, dim: int) -> int:
    width = round_up(dim, PANEL)
    return (2 * TILE_ROWS + 4 + 2 * width) * BLOCK + queries * (2 * width + _STATE_SIZE)


def attend(
    task: int,
    scores: Pointer,
    qkv: Pointer,
    cache: Pointer,
    positions: Pointer,
    seats: Pointer,
    tile_starts: Pointer,
    tile_sizes: Pointer,
    slot_table: Pointer,
    out: Pointer,
    tiles: int,
    table_width: int,
    heads: int,
    kv_heads: int,
    dim: int,
    head_size: int,
    slot_size: int,
    window: int,
    scale: float,
    softcap: float,
) -> None:
    """A task is one tile and one key head, with all the query heads that share it.

    One row and many take the same path. A block that a row cannot see multiplies its sums by exactly 1 and adds
    exactly 0, so the rows beside it do not change its bits.
    """
    tile, kv_head = tiles - 1 - task // kv_heads, task % kv_heads  # Later tiles are longer, so they go first.
    group = heads // kv_heads
    count = tile_sizes[tile] * group
    if count == 0:
        return
    start = tile_starts[tile]
    position, end = positions[start], positions[start] + tile_sizes[tile]
    reach = window if window else table_width
    # This worker will most likely take the next task too.
    after, head_after = tiles - 1 - (task + 1) // kv_heads, cache + (task + 1) % kv_heads * head_size
    row_after = tile_starts[max(after, 0)]
    block_after = _first_block(positions[row_after], reach)
    slots_after = slot_table + (seats[row_after] * table_width + block_after)
    next_task = head_after, slots_after, positions[row_after] + 1 - block_after
    slots, cache = slot_table + seats[start] * table_width, cache + kv_head * head_size
    depth, width = depth_of(cache, slot_size), (dim + PANEL - 1) // PANEL * PANEL

    products = scores + TILE_ROWS * BLOCK  # [TILE_ROWS, PANEL], as are the scores.
    units = products + TILE_ROWS * PANEL
    offsets = retype(units + 2 * BLOCK, np.int64)
    keys = as_operand(units + 4 * BLOCK, cache)
    spare_values = retype(keys + width * BLOCK, cache)
    sums = units + (4 + 2 * width) * BLOCK  # [count, width]
    queries = as_operand(sums + count * width, cache)  # [count, width]
    states = sums + 2 * count * width

    for query in range(count):
        source = qkv + ((start + query // group) * (heads + 2 * kv_heads) + kv_head * group + query % group) * dim
        state, unit = states + query * _STATE_SIZE, splat(1.0)
        if holds_pairs(cache):
            unit = store_pairs(queries + query * width, source, dim, length(source, dim))
        for index in range(0, width, LANES):
            if not holds_pairs(cache):
                store(retype(queries, np.float32) + (query * width + index), load_part(source + index, dim - index))
            store(sums + (query * width + index), 0.0)
        store(state + _PEAK, -1e30)
        store(state + _WEIGHT, 0.0)
        store(state + _SCALE, unit * (scale * LOG2_E))

    for block in range(_first_block(position, reach), end, BLOCK):
        left = end - block
        upcoming = (cache, slots + (block + BLOCK), left - BLOCK) if left > BLOCK else next_task
        values = gather(cache, slot_size, slots + block, left, width, keys, offsets, spare_values, units, upcoming)
        for first in range(max(0, block - position) * group, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - first)
            multiply(rows, queries + first * width, width, keys, depth, scores)
            # Short loops, one stage each, let the processor work on several rows' chains at once.
            for row in range(rows):
                last, state = position + (first + row) // group - block, states + (first + row) * _STATE_SIZE
                _score(cache, scores + row * BLOCK, state, units, last - reach, last, softcap)
            for row in range(rows):
                _weigh(cache, scores + row * BLOCK, states + (first + row) * _STATE_SIZE, units + BLOCK)
            for row in range(rows if holds_pairs(cache) else 0):
                weights, state = scores + row * BLOCK, states + (first + row) * _STATE_SIZE
                store(state + _UNIT, store_pairs(weights, weights, BLOCK, splat(total(load(state + _UNIT)))))
            seen = value_rows(cache, position + (first + rows - 1) // group + 1 - block)
            for panel in range(0, width, PANEL):
                multiply(rows, as_operand(scores, cache), BLOCK, values + panel, seen, products, offsets)
                for row in range(rows):
                    state, target = states + (first + row) * _STATE_SIZE, sums + ((first + row) * width + panel)
                    decay, unit = load(state + _DECAY), load(state + _UNIT) if holds_pairs(cache) else splat(1.0)
                    for index in range(0, PANEL, LANES):
                        store(
                            target + index,
                            fma(load(target + index), decay, load(products + (row * PANEL + index)) * unit),
                        )

    for query in range(count):
        share = splat(1.0 / total(load(states + (query * _STATE_SIZE + _WEIGHT))))
        target = out + ((start + query // group) * heads + kv_head * group + query % group) * dim
        for index in range(0, dim, LANES):
            store_part(target + index, load(sums + (query * width + index)) * share, dim - index)


@inlined
def _first_block(position: int, reach: int) -> int:
    return max(0, position - reach + 1) // BLOCK * BLOCK


@inlined
def _score(
    cache: Pointer, scores: Pointer, state: Pointer, units: Pointer, before: int, last: int, softcap: float
) -> None:
    """Turn one query's products into scores, and raise its peak. It sees the keys in (before, last]."""
    scale, masked = load(state + _SCALE), before >= 0 or last < BLOCK - 1
    old = peaks = load(state + _PEAK)
    for index in range(0, BLOCK, LANES):
        score = load(scores + index) * (scale * load(units + index) if holds_pairs(cache) else scale)
        if softcap:
            growth = exp2(minimum(score * (2.0 / softcap), 100.0))
            score = (growth - 1.0) / (growth + 1.0) * (softcap * LOG2_E)
        if masked:
            key = lane_numbers(index)
            score = where(key > last, -np.inf, where(key > before, score, -np.inf))
        store(scores + index, score)
        peaks = maximum(score, peaks)
    store(state + _PEAK, largest(peaks))
    store(state + _DECAY, old)


@inlined
def _weigh(cache: Pointer, scores: Pointer, state: Pointer, value_units: Pointer) -> None:
    peak, weights, sizes = load(state + _PEAK), splat(0.0), splat(0.0)
    for index in range(0, BLOCK, LANES):
        weight = exp2(load(scores + index) - peak)
        weights = weights + weight
        if holds_pairs(cache):  # The values' units go into the weights, whose sum then sets their own unit.
            weight = weight * load(value_units + index)
            sizes = sizes + weight
        store(scores + index, weight)
    decay = exp2(load(state + _DECAY) - peak)  # Until now it held the earlier peak.
    store(state + _DECAY, decay)
    store(state + _UNIT, sizes)
    store(state + _WEIGHT, fma(load(state + _WEIGHT), decay, weights))
