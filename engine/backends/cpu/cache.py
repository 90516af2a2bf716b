"""Writes keys and values to the cache, and brings a block of them into the shape that a product needs.

The cache is [kv_heads, slots, 2 * depth]: a key, then a value. When it holds whole numbers, their two units follow.
Slack at its end lets a last panel overhang.
"""

import numpy as np

from logitd.engine.backends.cpu.dense import ROWS_PER_TASK, normalize
from logitd.engine.backends.cpu.integers import dot_size, height, holds_integers, interleave, store_integers
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.tiles import PANEL, transpose
from logitd.engine.backends.cpu.vectors import Pointer, load_part, prefetch, retype, store_part
from logitd.engine.sizes import round_up

BLOCK = PANEL  # Keys are walked in blocks of this many positions, counted from position 0.

Upcoming = tuple[Pointer, Pointer, int]  # The block that is needed next: its head's cache, its slots and their count.


def slot_size(dim: int, integers: bool) -> int:
    return round_up(dim, 2 * LANES) + 2 if integers else 2 * dim


@inlined
def depth_of(cache: Pointer, slot_size: int) -> int:
    return slot_size // 2 - 1 if holds_integers(cache) else slot_size // 2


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
    key_offset: Pointer,
    rows: int,
    heads: int,
    kv_heads: int,
    dim: int,
    head_size: int,
    slot_size: int,
    rotated: int,
    normed: int,
    offset: int,
    eps: float,
) -> None:
    half, depth = dim // 2, depth_of(cache, slot_size)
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
            x, is_value = first + (heads + head) * dim, head // kv_heads
            slot = cache + (head % kv_heads * head_size + slots[row] * slot_size)
            for index in range(0, dim, LANES):
                value = load_part(x + index, dim - index)
                if offset and not is_value:
                    value = value - load_part(key_offset + (head * dim + index), dim - index)
                if holds_integers(cache):
                    store_part(x + index, value, dim - index)
                else:
                    store_part(slot + (is_value * depth + index), value, dim - index)
            if holds_integers(cache):
                unit = store_integers(slot + is_value * depth, x, dim, height(x, dim) if is_value else dot_size(x, dim))
                store_part(retype(slot + 2 * depth, np.float32) + is_value, unit, 1)


@inlined
def _prefetch_slot(upcoming: Upcoming, index: int, slot_size: int) -> None:
    cache, slots, count = upcoming
    if index < count:
        start = cache + slots[index] * slot_size
        for offset in range(0, slot_size, LANES):
            prefetch(start + offset)


@inlined
def gather(
    cache: Pointer,
    slot_size: int,
    slots: Pointer,
    left: int,
    width: int,
    keys: Pointer,
    offsets: Pointer,
    values: Pointer,
    units: Pointer,
    upcoming: Upcoming,
) -> Pointer:
    """Prepare the next block of the `left` positions.

    `keys` becomes [depth, BLOCK]. Row i of the values starts at `offsets[i]` from the returned pointer; floats
    stay in the cache, and words go to `values` [BLOCK / 2, width]. `units` becomes [2, BLOCK].
    """
    depth = depth_of(cache, slot_size)
    for first in range(0, BLOCK, LANES):
        for key in range(first, first + LANES):
            offset = offsets[key] = slots[min(key, left - 1)] * slot_size
            # Prefetches are spread thin, over both loops where there are two: a burst would stall the core.
            if not (holds_integers(cache) and key % 2):
                _prefetch_slot(upcoming, key // 2 if holds_integers(cache) else key, slot_size)
            if holds_integers(cache):
                stored = retype(cache + (offset + 2 * depth), np.float32)
                units[key], units[BLOCK + key] = stored[0], stored[1]
        for index in range(0, depth if first < left else 0, LANES):
            transpose(cache + index, offsets + first, keys + (index * BLOCK + first))
    if not holds_integers(cache):
        return cache + depth
    for word in range(BLOCK // 2):
        _prefetch_slot(upcoming, BLOCK // 2 + word, slot_size)
        key = word + word // LANES * LANES
        for index in range(0, depth if key < left else 0, LANES):
            source = cache + (depth + index)
            interleave(source + offsets[key], source + offsets[key + LANES], values + (word * width + 2 * index))
        offsets[word] = word * width
    return values


@inlined
def value_rows(cache: Pointer, keys: int) -> int:
    """How many rows of a block's values cover its first `keys` positions."""
    if holds_integers(cache):
        return min(keys, LANES) + max(0, min(keys - 2 * LANES, LANES))
    return min(keys, BLOCK)
