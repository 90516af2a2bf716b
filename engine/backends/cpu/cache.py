"""Writes keys and values to the cache, and brings a block of them into the shape that a product needs.

The cache is [kv_heads, slots, 2 * depth]: a key, then a value. When it holds whole numbers, their two units follow.
A latent key is its own value, and is stored once. Slack at its end lets a last panel overhang.
"""

import numpy as np

from logitd.engine.backends.cpu.dense import ROWS_PER_TASK
from logitd.engine.backends.cpu.integers import dot_size, height, holds_integers, interleave, store_integers
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.rowwise import normalize
from logitd.engine.backends.cpu.tiles import PANEL, transpose
from logitd.engine.backends.cpu.vectors import Pointer, load_part, prefetch, retype, store_part
from logitd.engine.sizes import round_up

BLOCK = PANEL  # Keys are walked in blocks of this many positions, counted from position 0.

Upcoming = tuple[Pointer, Pointer, int]  # The block that is needed next: its head's cache, its slots and their count.


def slot_size(dim: int, vectors: int, integers: bool) -> int:
    return vectors * round_up(dim, 2 * LANES) // 2 + 2 if integers else vectors * dim


@inlined
def depth_of(cache: Pointer, dim: int) -> int:
    return (dim + 2 * LANES - 1) // (2 * LANES) * LANES if holds_integers(cache) else dim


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
    query_scales: Pointer,
    rows: int,
    heads: int,
    keys: int,
    values: int,
    dim: int,
    head_size: int,
    slot_size: int,
    first_turned: int,
    turned: int,
    normed: int,
    offset: int,
    scaled: int,
    eps: float,
) -> None:
    half, depth = turned // 2, depth_of(cache, dim)
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        first, angles = qkv + row * (heads + keys + values) * dim, rotary + positions[row] * turned
        for head in range(heads + keys):
            x = first + head * dim
            if normed:
                normalize(x, query_norm if head < heads else key_norm, x, dim, eps)
            x = x + first_turned
            for index in range(0, half, LANES):
                left = half - index
                cos, sin = load_part(angles + index, left), load_part(angles + (half + index), left)
                low, high = load_part(x + index, left), load_part(x + (half + index), left)
                store_part(x + index, low * cos - high * sin, left)
                store_part(x + (half + index), high * cos + low * sin, left)
        for index in range(0, heads * dim if scaled else 0, LANES):
            left = heads * dim - index
            store_part(first + index, load_part(first + index, left) * query_scales[positions[row]], left)
        for head in range(keys + values):
            x, is_value = first + (heads + head) * dim, head // keys
            slot = cache + (head % keys * head_size + slots[row] * slot_size)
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
                store_part(retype(slot + (slot_size - 2), np.float32) + is_value, unit, 1 if values else 2)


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
    depth: int,
    slots: Pointer,
    unseen: int,
    left: int,
    width: int,
    keys: Pointer,
    offsets: Pointer,
    values: Pointer,
    units: Pointer,
    upcoming: Upcoming,
) -> Pointer:
    """Prepare the next block of the `left` positions. The first `unseen` are behind the window, and may be gone.

    `keys` becomes [depth, BLOCK]. Row i of the values starts at `offsets[i]` from the returned pointer; floats
    stay in the cache, and words go to `values` [BLOCK / 2, width]. `units` becomes [2, BLOCK].
    """
    first_value = cache + (slot_size - depth - (2 if holds_integers(cache) else 0))
    for first in range(0, BLOCK, LANES):
        for key in range(first, first + LANES):
            offset = offsets[key] = slots[min(max(key, unseen), left - 1)] * slot_size
            # Prefetches are spread thin, over both loops where there are two: a burst would stall the core.
            if not (holds_integers(cache) and key % 2):
                _prefetch_slot(upcoming, key // 2 if holds_integers(cache) else key, slot_size)
            if holds_integers(cache):
                stored = retype(cache + (offset + slot_size - 2), np.float32)
                units[key], units[BLOCK + key] = stored[0], stored[1]
        for index in range(0, depth if first < left else 0, LANES):
            transpose(cache + index, offsets + first, keys + (index * BLOCK + first))
    if not holds_integers(cache):
        return first_value
    for word in range(BLOCK // 2):
        _prefetch_slot(upcoming, BLOCK // 2 + word, slot_size)
        key = word + word // LANES * LANES
        for index in range(0, depth if key < left else 0, LANES):
            source = first_value + index
            interleave(source + offsets[key], source + offsets[key + LANES], values + (word * width + 2 * index))
        offsets[word] = word * width
    return values


@inlined
def value_rows(cache: Pointer, keys: int) -> int:
    """How many rows of a block's values cover its first `keys` positions."""
    if holds_integers(cache):
        return min(keys, LANES) + max(0, min(keys - 2 * LANES, LANES))
    return min(keys, BLOCK)
