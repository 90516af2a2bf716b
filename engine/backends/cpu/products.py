"""Some rows times one panel, a block of depth at a time, so that the block's weights stay in the nearest caches."""

from typing import NamedTuple

import numpy as np

from logitd.engine.backends.cpu import winograd
from logitd.engine.backends.cpu.codes import code_bits
from logitd.engine.backends.cpu.integers import RUN, as_operand, dot_size, holds_integers, store_integers
from logitd.engine.backends.cpu.lowering import inlined
from logitd.engine.backends.cpu.panels import expand, step_offset
from logitd.engine.backends.cpu.tiles import PANEL, TILE_ROWS, WINOGRAD_ROWS, multiply
from logitd.engine.backends.cpu.vectors import Pointer, prefetch, retype, store, store_part


@inlined
def round_row(x: Pointer, words: Pointer, depth: int, steps: int, block_steps: int, limit: float) -> None:
    """Write `steps` words, and then two notes on each block: its unit, and its term for Winograd's form."""
    store(retype(words + (steps - RUN // 2), np.float32), 0.0)  # A low-bit panel's padding can be a whole run.
    for block, step in enumerate(range(0, steps, block_steps)):
        values, count, notes = x + 2 * step, min(2 * block_steps, depth - 2 * step), words + (steps + 2 * block)
        unit = store_integers(words + step, values, count, dot_size(values, count, limit))
        store_part(retype(notes, np.float32), unit, 1)
        if winograd.PAYS:
            notes[1] = winograd.row_term(retype(words + step, np.int32), min(block_steps, steps - step))


class Scratch(NamedTuple):
    """Where each part of a worker's memory starts, in float32s. The sums, [rows, PANEL], come first."""

    column_terms: int  # [PANEL]
    expanded: int  # [block_steps, PANEL]
    end: int


@inlined
def scratch_layout(rows: int, block_steps: int) -> Scratch:
    return Scratch(rows * PANEL, (rows + 1) * PANEL, (rows + 1 + block_steps) * PANEL)


@inlined
def multiply_panel(
    sums: Pointer, x: Pointer, rows: int, stride: int, panel: Pointer, following: Pointer, steps: int, block_steps: int
) -> None:
    """`x` is float32, or what `round_row` wrote. The sums still lack the units of the panel's columns."""
    at = scratch_layout(rows, block_steps)
    column_terms, expanded = retype(sums + at.column_terms, np.int32), as_operand(sums + at.expanded, panel)
    halved = winograd.PAYS and holds_integers(panel) and rows >= winograd.FEWEST_ROWS
    tile_rows = WINOGRAD_ROWS if halved else TILE_ROWS
    tiles = (rows + tile_rows - 1) // tile_rows
    shares_expansion = code_bits(panel) > 0 and tiles > 2
    for block, step in enumerate(range(0, steps, block_steps)):
        length, weights = min(block_steps, steps - step), panel + step_offset(panel, step)
        words, size = expanded if code_bits(panel) else retype(weights, expanded), step_offset(panel, length)
        if shares_expansion:
            expand(weights, length, expanded)
        if halved:
            winograd.store_column_terms(words, length, column_terms)
        # The next block is fetched while this one is used, so that memory and arithmetic overlap.
        upcoming = weights + size if step + length < steps else following
        period = tiles * 16 // code_bits(panel) if shares_expansion else tiles
        for tile in range(tiles):
            start, end = rows * tile // tiles, rows * (tile + 1) // tiles
            inputs, notes = x + (start * stride + step), x + (start * stride + steps + 2 * block)
            units, target, ahead = retype(notes, np.float32), sums + start * PANEL, upcoming + size * tile // tiles
            if halved:
                row_terms = retype(notes + 1, np.int32)
                multiply(
                    end - start,
                    inputs,
                    stride,
                    words,
                    length,
                    target,
                    units,
                    step,
                    ahead,
                    period,
                    row_terms,
                    column_terms,
                )
            elif shares_expansion:
                multiply(end - start, inputs, stride, words, length, target, units, step, ahead, period)
            else:
                multiply(end - start, inputs, stride, weights, length, target, units, step, ahead, period)
        for rest in range(length * PANEL * code_bits(panel) // 4, size if code_bits(panel) else 0, 64):
            prefetch(upcoming + rest)  # The multipliers make a low-bit block a little longer.
