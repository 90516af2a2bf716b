"""What adapters add to a matrix product. Factors are float32 or int16, and all arithmetic is float32."""

from typing import Any

from numba import types

from logitd.engine.backends.cpu.lowering import FLOATS, LANES, emit_load, floats, inlined, primitive
from logitd.engine.backends.cpu.vectors import (
    Pointer,
    Vector,
    fma,
    load,
    load_part,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    store_part,
)
from logitd.engine.backends.low_rank import DOWN, ENTRY, RANK, UNITS, UP

TILE_ROWS = 4
_AHEAD = 256 * LANES  # Elements. An adapter's factors lie in the order of their use.
_WRITE_AHEAD = 16 * LANES  # Columns. Other cores read them last, and must give them up.

Four = tuple[Any, Any, Any, Any]  # One for each row of a tile.


@primitive(lambda address, like: like)
def _pointer(builder: Any, address: Any, like: Any) -> Any:
    return builder.inttoptr(address[0], like[0].type)


@primitive(floats)
def _widened(builder: Any, pointer: Any) -> Any:
    values = emit_load(builder, pointer[0])
    return values if pointer[1].dtype == types.float32 else builder.sitofp(values, FLOATS)


@inlined
def _add_products(sums: Four, rows: Four, index: int, panel: Pointer) -> Four:
    weights = _widened(panel + index * LANES)
    return (
        fma(rows[0][index], weights, sums[0]),
        fma(rows[1][index], weights, sums[1]),
        fma(rows[2][index], weights, sums[2]),
        fma(rows[3][index], weights, sums[3]),
    )


@inlined
def _products(rows: Four, panel: Pointer, depth: int) -> Four:
    """Even and odd inputs are summed apart, so that eight sums are under way at once."""
    zero: Vector = splat(0.0)
    even = odd = (zero, zero, zero, zero)
    for index in range(0, depth - 1, 2):
        prefetch(panel + (index * LANES + _AHEAD))
        even, odd = _add_products(even, rows, index, panel), _add_products(odd, rows, index + 1, panel)
    if depth % 2:
        even = _add_products(even, rows, depth - 1, panel)
    return even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]


@inlined
def _rows_of(matrix: Pointer, stride: int, order: Pointer, count: int) -> Four:
    """A short tile repeats its last row."""
    last = count - 1
    return (
        matrix + order[0] * stride,
        matrix + order[min(1, last)] * stride,
        matrix + order[min(2, last)] * stride,
        matrix + order[min(3, last)] * stride,
    )


def low_rank(
    task: int,
    scratch: Pointer,
    x: Pointer,
    like_factors: Pointer,
    table: Pointer,
    edges: Pointer,
    bias: Pointer,
    order: Pointer,
    tiles: Pointer,
    out: Pointer,
    parts: int,
    adapters: int,
    depth: int,
    width: int,
    inner_stride: int,
    biased: int,
) -> None:
    """A task is one tile and one part. `scratch` holds the tile's rows after the first factor."""
    part, tile = task % parts, tiles + 3 * (task // parts)
    adapter, rows, count = tile[0], order + tile[1], tile[2]
    if count == 0:
        return
    entry = table + (part * adapters + adapter) * ENTRY
    prefetch(entry + 2 * ENTRY)  # In the next cache line, for a later task.
    inputs, targets = _rows_of(x, depth, rows, count), _rows_of(out + edges[part], width, rows, count)
    inner = (scratch, scratch + inner_stride, scratch + 2 * inner_stride, scratch + 3 * inner_stride)
    work = inputs, inner, targets, entry, like_factors, bias + edges[part], biased, depth, edges[part + 1] - edges[part]
    # With many adapters, most have one row in a decode step. Given a constant, the compiler drops the others' sums.
    if count == 1:
        _through_factors(1, *work)
    else:
        _through_factors(TILE_ROWS, *work)


@inlined
def _through_factors(
    count: int,
    inputs: Four,
    inner: Four,
    targets: Four,
    entry: Pointer,
    like_factors: Pointer,
    bias: Pointer,
    biased: int,
    depth: int,
    columns: int,
) -> None:
    down, up, rank = _pointer(entry[DOWN], like_factors), _pointer(entry[UP], like_factors), entry[RANK]
    units = _pointer(entry[UNITS], inner[0])
    prefetch(units)
    for first in range(0, min(columns, _WRITE_AHEAD), LANES):
        for row in range(count):
            prefetch_to_write(targets[row] + first)
    for first in range(0, rank, LANES):
        sums = _products(inputs, down + first * depth, depth)
        for row in range(count):
            store(inner[row] + first, sums[row] * load(units + first))
    for first in range(0, columns, LANES):
        left = columns - first
        offsets = load_part(bias + first, left) if biased else splat(-0.0)
        sums = _products(inner, up + first * rank, rank)
        for row in range(count):
            prefetch_to_write(targets[row] + min(first + _WRITE_AHEAD, columns - 1))
            store_part(targets[row] + first, sums[row] + offsets if rank else offsets, left)
