"""The layout of a weight matrix, and the kernels that fill it and read a row back.

A panel holds PANEL output columns, or in a gated layer half as many gates and then their ups. In float32 it is
[depth, PANEL]. In whole numbers it is [depth / 2, PANEL] words, and then a unit for each column.

An int8 panel holds two codes in place of each word. Before each group's codes stand its PANEL multipliers, with
which `expand` turns them into the 16-bit numbers that the product reads.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.dots import SHORTS, emit_scaled
from logitd.engine.backends.cpu.integers import RANGE, RUN, dot_size, holds_integers, store_integers
from logitd.engine.backends.cpu.lowering import I16, I32, LANES, WORDS, emit_store, inlined, primitive
from logitd.engine.backends.cpu.tiles import PANEL
from logitd.engine.backends.cpu.vectors import Pointer, largest, maximum, prefetch, retype, splat
from logitd.engine.backends.quantization import GROUP
from logitd.engine.sizes import ceildiv, round_up

# Of the depth. Each block of an input row has its own unit, so that one large value costs only its block's precision.
_LONGEST_BLOCK = 384
_GROUP_STEPS = GROUP // 2
ROWS_PER_FILL = 16


class Geometry(NamedTuple):
    """A step is one row of a panel: one float of depth, or one word."""

    steps: int
    block_steps: int
    panel_size: int  # In the panel's own elements.


def geometry(depth: int, *, integers: bool, codes: bool) -> Geometry:
    if not integers:
        return Geometry(depth, depth, depth * PANEL)
    unit = GROUP if codes else RUN
    steps = round_up(depth, unit) // 2
    block_steps = round_up(ceildiv(depth, ceildiv(depth, _LONGEST_BLOCK)), unit) // 2
    return Geometry(steps, block_steps, (steps + steps // _GROUP_STEPS + 2 if codes else steps + 1) * PANEL)


@primitive(types.boolean)
def holds_codes(builder: Any, pointer: Any) -> Any:
    return cgutils.true_bit if pointer[1].dtype == types.int16 else cgutils.false_bit


@inlined
def step_of(panel: Pointer, step: int) -> Pointer:
    """Where a step starts. In an int8 panel, that of a group starts with its multipliers."""
    return panel + (step + step // _GROUP_STEPS if holds_codes(panel) else step) * PANEL


@inlined
def column_units(panel: Pointer, steps: int) -> Pointer:
    return retype(step_of(panel, steps), np.float32)


@primitive(types.void)
def _expand_vector(builder: Any, codes: Any, multipliers: Any, target: Any) -> None:
    def read(pointer: Any, kind: Any) -> Any:
        return builder.load(builder.bitcast(pointer[0], kind.as_pointer()), align=2)

    high = builder.shl(builder.zext(read(codes, ir.VectorType(ir.IntType(8), RUN)), SHORTS), SHORTS([8] * RUN))
    each = read(multipliers, ir.VectorType(I16, LANES))
    twice = builder.shuffle_vector(each, each, ir.VectorType(I32, RUN)([lane // 2 for lane in range(RUN)]))
    emit_store(
        builder, builder.bitcast(target[0], I32.as_pointer()), builder.bitcast(emit_scaled(builder, high, twice), WORDS)
    )


@inlined
def expand(codes: Pointer, steps: int, words: Pointer, ahead: Pointer) -> None:
    """Write whole groups of an int8 panel as words. Half as many bytes as it reads are prefetched from `ahead`."""
    for first in range(0, steps, _GROUP_STEPS):
        multipliers = step_of(codes, first)
        for column in range(0, PANEL, 2 * LANES):
            for step in range(_GROUP_STEPS):
                if step % 2:
                    prefetch(retype(ahead, np.int16) + ((first + step - 1) * PANEL // 2 + column))
                source, target = multipliers + (1 + step) * PANEL, words + (first + step) * PANEL
                _expand_vector(source + column, multipliers + column, target + column)
                _expand_vector(source + (column + LANES), multipliers + (column + LANES), target + (column + LANES))


@inlined
def _place(row: int, width: int, gated: int) -> tuple[int, int]:
    """The panel and the column of one of the checkpoint's rows."""
    columns = PANEL // 2 if gated else PANEL
    return row % width // columns, row // width * columns + row % width % columns


def fill(
    task: int,
    scratch: Pointer,
    source: Pointer,
    codes: Pointer,
    scales: Pointer,
    weight: Pointer,
    first_row: int,
    rows: int,
    depth: int,
    width: int,
    gated: int,
    steps: int,
    block_steps: int,
    panel_size: int,
) -> None:
    """`source` is float32 [rows, depth]. For an int8 panel it is what `codes` and `scales` stand for."""
    for row in range(task * ROWS_PER_FILL, min(rows, (task + 1) * ROWS_PER_FILL)):
        panel, column = _place(first_row + row, width, gated)
        values, target = source + row * depth, weight + panel * panel_size
        if holds_integers(weight):
            size = splat(1e-30)
            for start in range(0, depth, 2 * block_steps):
                size = maximum(size, dot_size(values + start, min(2 * block_steps, depth - start)))
            column_units(target, steps)[column] = unit = largest(size * (1.0 / RANGE))
            if holds_codes(weight):
                _fill_codes(target + column, codes + row * 2 * steps, scales + row * steps // _GROUP_STEPS, steps, unit)
                continue
            store_integers(scratch, values, depth, size)
            values = scratch
        for step in range(steps):
            retype(target, np.int32)[step * PANEL + column] = retype(values, np.int32)[step]


@inlined
def _fill_codes(column: Pointer, codes: Pointer, scales: Pointer, steps: int, unit: float) -> None:
    for group in range(steps // _GROUP_STEPS):
        target = retype(step_of(column, group * _GROUP_STEPS), np.int16)
        target[0] = int(128.0 * scales[group] / unit + 0.5)
        for step in range(_GROUP_STEPS):
            low = codes + (group * GROUP + step // LANES * RUN + step % LANES)
            target[(1 + step) * PANEL] = low[0] & 0xFF | low[LANES] << 8


def embed(
    row: int, _: Pointer, weight: Pointer, token_ids: Pointer, out: Pointer, depth: int, steps: int, panel_size: int
) -> None:
    panel, column = weight + token_ids[row] // PANEL * panel_size, token_ids[row] % PANEL
    for index in range(depth):
        step, half = index // RUN * LANES + index % LANES, index // LANES % 2
        if holds_codes(weight):
            group = retype(step_of(panel, step - step % _GROUP_STEPS) + column, np.int16)
            code = retype(group + (1 + step % _GROUP_STEPS) * PANEL, np.int8)[half]
            out[row * depth + index] = (code * group[0] + 64 >> 7) * column_units(panel, steps)[column]
        elif holds_integers(weight):
            number = retype(panel + (step * PANEL + column), np.int16)[half]
            out[row * depth + index] = number * column_units(panel, steps)[column]
        else:
            out[row * depth + index] = retype(panel, np.float32)[index * PANEL + column]
