"""The layout of a weight matrix, and the kernels that fill it and read a row back.

A panel holds PANEL output columns, or in a gated layer half as many gates and then their ups. In float32 it is
[depth, PANEL]. In whole numbers it is [depth / 2, PANEL] words, and then a unit for each column.

In a low-bit panel, a word holds the codes of two or four steps, and before each group's words stand its PANEL
multipliers. `codes.py` has their meaning.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from logitd.engine.backends.cpu.codes import code_bits, emit_expanded, emit_multipliers, form_of, group_size, zero_mask
from logitd.engine.backends.cpu.integers import (
    LOW_BIT_WEIGHT_RANGE,
    RANGE,
    RUN,
    WEIGHT_RANGE,
    dot_size,
    holds_integers,
    store_integers,
)
from logitd.engine.backends.cpu.lowering import I32, LANES, emit_store, inlined, primitive
from logitd.engine.backends.cpu.tiles import PANEL
from logitd.engine.backends.cpu.vectors import Pointer, largest, maximum, retype, splat
from logitd.engine.backends.quantization import Form
from logitd.engine.sizes import ceildiv, round_up

# Of the depth. Each block of an input row has its own unit, so that one large value costs only its block's precision.
_LONGEST_BLOCK = 576
ROWS_PER_FILL = 16


class Geometry(NamedTuple):
    """A step is one row of a panel: one float of depth, or one word."""

    steps: int
    block_steps: int
    panel_size: int  # In the panel's own elements, which are bytes if it holds codes.


@cache
def geometry(depth: int, integers: bool, form: Form | None) -> Geometry:
    if not integers:
        return Geometry(depth, depth, depth * PANEL)
    unit = form.group if form else RUN
    steps = round_up(depth, unit) // 2
    block_steps = round_up(ceildiv(depth, ceildiv(depth, _LONGEST_BLOCK)), unit) // 2
    column_size = _column_bytes(2 * steps, form.bits, form.group) + 4 if form else steps + 1
    return Geometry(steps, block_steps, column_size * PANEL)


@inlined
def _column_bytes(depth: int, bits: int, group: int) -> int:
    return depth * bits // 8 + depth // group * 2


@inlined
def step_offset(panel: Pointer, step: int) -> int:
    """Where a step starts. In a low-bit panel, that of a group starts with its multipliers."""
    return (_column_bytes(2 * step, code_bits(panel), group_size(panel)) if code_bits(panel) else step) * PANEL


@inlined
def column_units(panel: Pointer, steps: int) -> Pointer:
    return retype(panel + step_offset(panel, steps), np.float32)


@primitive(types.void)
def _expand_vector(builder: Any, codes: Any, multipliers: Any, target: Any) -> None:
    if form := form_of(codes):
        factors = emit_multipliers(builder, multipliers[0])
        for step in range(16 // form.bits):
            words = emit_expanded(builder, form, codes[0], factors, step)
            emit_store(builder, builder.gep(target[0], [I32(step * PANEL)]), words)


@inlined
def expand(codes: Pointer, steps: int, words: Pointer, first_column: int = 0, columns: int = PANEL) -> None:
    """Write whole groups of a low-bit panel as words."""
    group_steps, word_steps = group_size(codes) // 2, 16 // max(code_bits(codes), 1)
    for first in range(0, steps, group_steps):
        group = codes + step_offset(codes, first)
        for column in range(first_column, first_column + columns, LANES):
            for word in range(group_steps // word_steps):
                source = group + (2 * PANEL + 4 * (word * PANEL + column))
                target = words + ((first + word * word_steps) * PANEL + column)
                _expand_vector(source, group + 2 * column, retype(target, np.int32))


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
    spans: Pointer,
    zeros: Pointer,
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
    """`source` is float32 [rows, depth]. For a low-bit panel it is what the next three stand for."""
    for row in range(task * ROWS_PER_FILL, min(rows, (task + 1) * ROWS_PER_FILL)):
        panel, column = _place(first_row + row, width, gated)
        values, target = source + row * depth, weight + panel * panel_size
        if holds_integers(weight):
            size, limit = splat(1e-30), LOW_BIT_WEIGHT_RANGE if code_bits(weight) else WEIGHT_RANGE
            for start in range(0, depth, 2 * block_steps):
                size = maximum(size, dot_size(values + start, min(2 * block_steps, depth - start), limit))
            column_units(target, steps)[column] = largest(size * (1.0 / RANGE))
            if code_bits(weight):
                group = row * 2 * steps // group_size(weight)
                _fill_codes(target, column, steps, codes + row * 2 * steps, spans + group, zeros + group)
                continue
            store_integers(scratch, values, depth, size)
            values = scratch
        for step in range(steps):
            retype(target, np.int32)[step * PANEL + column] = retype(values, np.int32)[step]


@inlined
def _fill_codes(panel: Pointer, column: int, steps: int, codes: Pointer, spans: Pointer, zeros: Pointer) -> None:
    bits, size, mask, unit = code_bits(panel), group_size(panel), zero_mask(panel), column_units(panel, steps) + column
    word_steps = 16 // max(bits, 1)
    for group in range(2 * steps // size):
        unit[0] = max(unit[0], abs(spans[group]) / (0x7FFF - mask))  # So that every multiplier fits.
    for group in range(2 * steps // size):
        start, zero = panel + step_offset(panel, group * size // 2), np.int64(zeros[group])
        nearest = np.floor((np.float64(spans[group]) / unit[0] - zero) / (mask + 1) + 0.5)
        retype(start, np.int16)[column] = int(nearest) * (mask + 1) + zero
        for word in range(size // 2 // word_steps):
            packed = 0
            for step in range(word * word_steps, (word + 1) * word_steps):
                low = codes + (group * size + step // LANES * RUN + step % LANES)
                packed = packed << bits | np.int64(low[LANES]) << 16 | np.int64(low[0])
            retype(start + 2 * PANEL, np.int32)[word * PANEL + column] = packed


def embed(
    row: int,
    scratch: Pointer,
    weight: Pointer,
    token_ids: Pointer,
    out: Pointer,
    depth: int,
    steps: int,
    panel_size: int,
) -> None:
    """A low-bit panel is expanded into `scratch`."""
    panel, column = weight + token_ids[row] // PANEL * panel_size, token_ids[row] % PANEL
    words = retype(panel, np.float32)
    if code_bits(weight):
        expand(panel, steps, scratch, column // LANES * LANES, LANES)
        words = scratch
    for index in range(depth):
        if holds_integers(weight):
            step, half = index // RUN * LANES + index % LANES, index // LANES % 2
            number = retype(words + (step * PANEL + column), np.int16)[half]
            out[row * depth + index] = number * column_units(panel, steps)[column]
        else:
            out[row * depth + index] = words[index * PANEL + column]
