"""Kernels for matrices in panels: the product, and the embedding lookup. And the norm that feeds them."""

import math

from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.tiles import PANEL, TILE_ROWS, multiply
from logitd.engine.backends.cpu.vectors import (
    LOG2_E,
    Pointer,
    exp2,
    fma,
    load,
    load_part,
    minimum,
    read,
    splat,
    store_part,
    total,
)

ROWS_PER_TASK = 8  # Of the kernels that work row by row.


def linear(
    task: int,
    sums: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: int,
    depth: int,
    width: int,
    panels: int,
    panel_size: int,
    block_rows: int,
    biased: int,
    gated: int,
    accumulate: int,
) -> None:
    """A task is one block of rows times one panel. A gated panel holds its gates, then their ups."""
    panel, first = task % panels, task // panels * block_rows
    count = min(block_rows, rows - first)
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    columns = PANEL // 2 if gated else PANEL
    matrix = weight + panel * panel_size
    for tile in range(tiles):
        start, end = first + count * tile // tiles, first + count * (tile + 1) // tiles
        # The next panel is fetched while this one is used, so that memory and arithmetic overlap.
        ahead = matrix + (panel_size + panel_size * tile // tiles)
        multiply(end - start, x + start * depth, depth, matrix, depth, sums, ahead, tiles)
        for row in range(start, end):
            for column in range(0, min(columns, width - panel * columns), LANES):
                place, offset = sums + ((row - start) * PANEL + column), bias + (panel * PANEL + column)
                value = load(place) + load(offset) if biased else load(place)
                if gated:
                    up = load(place + columns) + load(offset + columns) if biased else load(place + columns)
                    value = value / (1.0 + exp2(minimum(value * -LOG2_E, 126.0))) * up
                target, left = out + (row * width + panel * columns + column), width - panel * columns - column
                store_part(target, value + load_part(target, left) if accumulate else value, left)


def embed(
    row: int, _: Pointer, weight: Pointer, token_ids: Pointer, out: Pointer, depth: int, panel_size: int, pairing: int
) -> None:
    """`pairing` is 1 where neighbouring depths lie together, else 0."""
    token = token_ids[row]
    column = weight + (token // PANEL * panel_size + (token % PANEL << pairing))
    for index in range(depth):
        out[row * depth + index] = read(column + ((index & ~pairing) * PANEL + (index & pairing)))


@inlined
def sum_of_squares(x: Pointer, width: int) -> float:
    squares = splat(0.0)
    for index in range(0, width, LANES):
        value = load_part(x + index, width - index)
        squares = fma(value, value, squares)
    return float(total(squares))


@inlined
def normalize(x: Pointer, weight: Pointer, out: Pointer, width: int, eps: float) -> None:
    squares = sum_of_squares(x, width)
    # If the squares overflow, the last term gives NaN where the scale would be a plausible 0.
    scale = splat(1.0 / math.sqrt(squares / width + eps) + 0.0 * squares)
    for index in range(0, width, LANES):
        left = width - index
        store_part(out + index, load_part(x + index, left) * scale * load_part(weight + index, left), left)


def rms_norm(
    task: int, _: Pointer, x: Pointer, weight: Pointer, out: Pointer, rows: int, width: int, eps: float
) -> None:
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        normalize(x + row * width, weight, out + row * width, width, eps)
