"""Kernels that fill the cache, and attend over it.

The cache is [kv_heads, slots, 2, head_dim], followed by slack so that a last panel may overhang.
"""

import numpy as np

from logitd.engine.backends.cpu.dense import ROWS_PER_TASK, normalize
from logitd.engine.backends.cpu.tiles import PANEL, TILE_ROWS, multiply, transpose
from logitd.engine.backends.cpu.vectors import (
    LANES,
    Pointer,
    Vector,
    exp,
    fma,
    inlined,
    lane_numbers,
    largest,
    load,
    load_part,
    maximum,
    minimum,
    prefetch,
    retype,
    splat,
    store,
    store_part,
    total,
    where,
)

BLOCK = PANEL  # Keys are walked in blocks of this many positions, counted from position 0.


def rotate_and_store(
    task: int,
    _: Pointer,
    qkv: Pointer,
    cache: Pointer,
    positions: Pointer,
    slots: Pointer,
    rotary: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    rows: int,
    heads: int,
    kv_heads: int,
    dim: int,
    head_stride: int,
    rotated: int,
    normed: int,
    eps: float,
    limit: float,
) -> None:
    half = dim // 2
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        first, angles = qkv + row * (heads + 2 * kv_heads) * dim, rotary + positions[row] * dim
        for head in range(heads + kv_heads):
            x = first + head * dim
            if normed:
                normalize(x, query_norm if head < heads else key_norm, x, dim, eps)
            for index in range(0, half if rotated else 0, LANES):
                left = half - index
                cos, sin = load_part(angles + index, left), load_part(angles + (half + index), left)
                low, high = load_part(x + index, left), load_part(x + (half + index), left)
                store_part(x + index, low * cos - high * sin, left)
                store_part(x + (half + index), high * cos + low * sin, left)
        for head in range(2 * kv_heads):
            x = first + (heads + head) * dim
            target = cache + (head % kv_heads * head_stride + (2 * slots[row] + head // kv_heads) * dim)
            for index in range(0, dim, LANES):
                value = load_part(x + index, dim - index)
                store_part(target + index, maximum(minimum(value, limit), -limit), dim - index)


def scratch_floats(queries: int, dim: int) -> int:
    return (TILE_ROWS + 4) * BLOCK + -(-dim // PANEL) * PANEL * (BLOCK + 2 * queries) + 2 * LANES * queries


def attend(
    task: int,
    scores: Pointer,
    qkv: Pointer,
    cache: Pointer,
    positions: Pointer,
    lanes: Pointer,
    tile_starts: Pointer,
    tile_sizes: Pointer,
    slot_table: Pointer,
    out: Pointer,
    tiles: int,
    table_width: int,
    heads: int,
    kv_heads: int,
    dim: int,
    head_stride: int,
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
    slots, head_cache = slot_table + lanes[start] * table_width, cache + kv_head * head_stride
    panels = (dim + PANEL - 1) // PANEL
    offsets = retype(scores + TILE_ROWS * BLOCK, np.int64)  # [BLOCK]
    keys = scores + (TILE_ROWS + 4) * BLOCK  # [dim, BLOCK]
    sums = keys + panels * PANEL * BLOCK  # [panels, count, PANEL]
    queries = sums + panels * PANEL * count  # [count, panels * PANEL]
    states = queries + panels * PANEL * count  # [count, 2, LANES]: the peak score, and the weights' sum by lane.

    reach = window if window else end
    first_block = max(0, position - reach + 1) // BLOCK * BLOCK
    for key in range(first_block, min(end, first_block + BLOCK)):
        _prefetch_slot(head_cache, slots[key], dim)
    for query in range(count):
        source = qkv + ((start + query // group) * (heads + 2 * kv_heads) + kv_head * group + query % group) * dim
        for index in range(0, panels * PANEL, LANES):
            if index < dim:
                store(queries + (query * panels * PANEL + index), load_part(source + index, dim - index) * scale)
            store(sums + ((index // PANEL * count + query) * PANEL + index % PANEL), 0.0)
        store(states + 2 * LANES * query, -1e30)
        store(states + (2 * LANES * query + LANES), 0.0)

    for block in range(first_block, end, BLOCK):
        _gather_keys(head_cache, slots + block, end - block, dim, offsets, keys)
        for first in range(max(0, block - position) * group, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - first)
            multiply(rows, queries + first * panels * PANEL, panels * PANEL, keys, dim, scores, False)
            for query in range(first, first + rows):
                last = position + query // group - block
                row, state = scores + (query - first) * BLOCK, states + 2 * LANES * query
                decay = _weigh(row, state, last - reach, last, softcap)
                for panel in range(panels):
                    for index in range(0, PANEL, LANES):
                        place = sums + ((panel * count + query) * PANEL + index)
                        store(place, load(place) * decay)
            seen = min(BLOCK, position + (first + rows - 1) // group + 1 - block)
            for panel in range(panels):
                target = sums + (panel * count + first) * PANEL
                multiply(rows, scores, BLOCK, head_cache + (dim + panel * PANEL), seen, target, True, offsets)

    for query in range(count):
        weight = splat(1.0 / total(load(states + (2 * LANES * query + LANES))))
        target = out + ((start + query // group) * heads + kv_head * group + query % group) * dim
        for index in range(0, dim, LANES):
            value = load(sums + ((index // PANEL * count + query) * PANEL + index % PANEL))
            store_part(target + index, value * weight, dim - index)


@inlined
def _prefetch_slot(cache: Pointer, slot: int, dim: int) -> None:
    for index in range(0, 2 * dim, 2 * LANES):
        prefetch(cache + (slot * 2 * dim + index))


@inlined
def _gather_keys(cache: Pointer, slots: Pointer, left: int, dim: int, offsets: Pointer, keys: Pointer) -> None:
    """Find the next block of the `left` positions in the cache, and copy its keys, transposed."""
    for first in range(0, min(left, BLOCK), LANES):
        for key in range(first, first + LANES):
            offsets[key] = slots[min(key, left - 1)] * 2 * dim
            if key + BLOCK < left:
                _prefetch_slot(cache, slots[key + BLOCK], dim)
        for index in range(0, dim, LANES):
            transpose(cache + index, offsets + first, keys + (index * BLOCK + first))


@inlined
def _weigh(scores: Pointer, state: Pointer, before: int, last: int, softcap: float) -> Vector:
    """One step of the online softmax, over the keys in (before, last]. Returns the factor for the earlier sums."""
    if softcap:
        for index in range(0, BLOCK, LANES):
            growth = exp(minimum(load(scores + index) * (2.0 / softcap), 80.0))
            store(scores + index, (growth - 1.0) / (growth + 1.0) * softcap)
    if before >= 0 or last < BLOCK - 1:
        for index in range(0, BLOCK, LANES):
            key = lane_numbers(index)
            store(scores + index, where(key > last, -np.inf, where(key > before, load(scores + index), -np.inf)))
    old = peaks = load(state)
    for index in range(0, BLOCK, LANES):
        peaks = maximum(load(scores + index), peaks)
    peak, weights = splat(largest(peaks)), splat(0.0)
    for index in range(0, BLOCK, LANES):
        weight = exp(load(scores + index) - peak)
        store(scores + index, weight)
        weights = weights + weight
    decay = exp(old - peak)
    store(state, peak)
    store(state + LANES, fma(load(state + LANES), decay, weights))
    return decay
