"""x @ weight.T, with bias, the activation and the residual sum fused in.

One program sums each output from the first input feature to the last, so a tile's shape decides only who computes
an output, never the order of its sum: tensor cores add 16 products at a time, whatever the depth. No tile has under
64 rows, because Hopper would then use another instruction.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.cuda.activations import activate
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.cuda.codes import expanded
from logitd.engine.backends.layers import Groups, Linear
from logitd.engine.sizes import ceildiv


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Narrow tiles spread a decode step's weights over all multiprocessors; wide ones feed the tensor cores.
_HALF_TILES = (
    Tile(64, 32, 128, warps=4, stages=6),
    Tile(64, 64, 128, warps=4, stages=6),
    Tile(64, 128, 64, warps=4, stages=4),
    Tile(128, 128, 64, warps=8, stages=4),
    Tile(128, 256, 64, warps=8, stages=4),
)
_FLOAT_TILES = (Tile(64, 64, 32, warps=8, stages=3),)


@triton.jit(do_not_specialize=["rows", "repeats"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    order: tl.tensor | None,
    starts: tl.tensor | None,
    rows: tl.int32,
    repeats: tl.int32,
    out_features: tl.int32,
    in_features: tl.int32,
    weight_stride: tl.int32,
    x_stride: tl.int32,
    out_stride: tl.int32,
    scale: tl.float32,
    FORM: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    MATRICES: tl.constexpr,
    MATRIX_BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 2 if GATED else 1
    FEATURES: tl.constexpr = COLUMNS // PARTS

    if order is None:
        # Programs go through bands of 8 row tiles, column by column, so that both operands are reused from L2.
        per_band = 8 * tl.cdiv(out_features, FEATURES)
        band_start = tl.program_id(0) // per_band * 8
        band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, 8)
        within_band = tl.program_id(0) % per_band
        row = (band_start + within_band % band_height) * ROWS + tl.arange(0, ROWS)
        first_feature = within_band // band_height * FEATURES
        real_row, x_row, first_weight_row = row[:, None] < rows, row, 0
    else:
        # Each matrix's products are cut into row tiles of their own. There are programs for the worst case.
        row_tile = tl.program_id(0) // tl.cdiv(out_features, FEATURES)
        first_feature = tl.program_id(0) % tl.cdiv(out_features, FEATURES) * FEATURES
        each = tl.arange(0, MATRIX_BLOCK)
        sizes = tl.load(starts + tl.minimum(each + 1, MATRICES)) - tl.load(starts + tl.minimum(each, MATRICES))
        row_tiles = (sizes + ROWS - 1) // ROWS
        earlier = tl.cumsum(row_tiles) <= row_tile
        matrix = tl.sum(earlier.to(tl.int32))
        if matrix >= MATRICES:
            return
        place = tl.load(starts + matrix) + (row_tile - tl.sum(tl.where(earlier, row_tiles, 0))) * ROWS
        place += tl.arange(0, ROWS)
        end = tl.load(starts + matrix + 1)
        row = tl.load(order + tl.minimum(place, end - 1))
        real_row, x_row, first_weight_row = place[:, None] < end, row // repeats, matrix * PARTS * out_features

    # A gated tile alternates gate and up columns, which leaves each pair in one thread's registers.
    column = tl.arange(0, COLUMNS)
    weight_row = tl.minimum(first_feature + column // PARTS, out_features - 1) + column % PARTS * out_features
    weight_row += first_weight_row
    depth = tl.arange(0, DEPTH)
    x_block = x + x_row[:, None].to(tl.int64) * x_stride + depth[None, :]
    weight_block = weight + weight_row[None, :].to(tl.int64) * weight_stride + depth[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, in_features, DEPTH):
        inside = depth < in_features - start
        inputs = tl.load(x_block, mask=real_row & inside[None, :] if RAGGED else real_row, other=0.0)
        if scales is not None:
            own = weight_row[:, None].to(tl.int64)
            codes, units = weight + own * weight_stride, scales + own * (weight_stride // (GROUP * BITS // 8))
            values = expanded(codes, units, start, weight_stride, FORM, BITS, GROUP, COLUMNS, DEPTH).to(inputs.dtype)
        elif RAGGED:
            values = tl.load(weight_block, mask=inside[:, None], other=0)
        else:
            values = tl.load(weight_block)
        total = tl.dot(inputs, values, total, input_precision="ieee")
        x_block += DEPTH
        weight_block += DEPTH

    if bias is not None:
        total += tl.load(bias + weight_row)[None, :]
    if SCALED:
        total *= scale
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, FEATURES, 2)))
        total = activate(gate, up, ACTIVATION, LIMIT, SLOPE)
    elif ACTIVATION != "none":
        total = activate(total, 1.0, ACTIVATION, LIMIT, SLOPE)
    feature = first_feature + tl.arange(0, FEATURES)
    target = out + row[:, None].to(tl.int64) * out_stride + feature[None, :]
    real = real_row & (feature[None, :] < out_features)
    if ACCUMULATE:
        # Each output has one writer, so this is an ordinary sum; but nothing has to wait for a load.
        tl.atomic_add(target, total, mask=real, sem="relaxed")
    else:
        tl.store(target, total, mask=real)


def tiles(dtype: torch.dtype) -> tuple[Tile, ...]:
    return _FLOAT_TILES if dtype == torch.float32 else _HALF_TILES


@cache
def choose_tile(rows: int, columns: int, matrices: int, dtype: torch.dtype, card: Card) -> Tile:
    """The rows are taken to be spread evenly over the matrices."""
    each, used = ceildiv(rows, matrices), min(rows, matrices)

    def clocks(tile: Tile) -> float:
        """Per input feature: a multiprocessor does about 2,048 products and loads about 20 values a clock."""
        waves = ceildiv(used * ceildiv(each, tile.rows) * ceildiv(columns, tile.columns), card.multiprocessors)
        return waves * max(tile.rows * tile.columns / 2048, (tile.rows + tile.columns) / 20)

    return min((tile for tile in tiles(dtype) if tile.rows < each + 64), key=clocks)


def matmul(
    x: Tensor, layer: Linear, out: Tensor, accumulate: bool, tile: Tile, card: Card, groups: Groups | None = None
) -> None:
    """With no rows in `out` this compiles and loads the kernel, and launches nothing."""
    stage_bytes = (tile.rows + tile.columns) * tile.depth * x.element_size()
    rows = out.shape[0]
    used = min(rows, layer.count)  # Each may leave one tile short.
    row_tiles = used + (rows - used) // tile.rows
    _matmul[(row_tiles * ceildiv(layer.weight.shape[0] // layer.count, tile.columns),)](
        x,
        layer.weight,
        layer.scales,
        layer.bias,
        out,
        *(groups or (None, None)),
        rows,
        rows // x.shape[0],
        layer.out_features,
        layer.in_features,
        layer.weight.stride(0),
        x.stride(0),
        out.stride(0),
        layer.scale,
        *((layer.form.name, layer.form.bits, layer.form.group) if layer.form else (None, None, None)),
        SCALED=layer.scale != 1,
        ACTIVATION=layer.activation.kind,
        LIMIT=float(layer.activation.limit),
        SLOPE=float(layer.activation.slope),
        MATRICES=layer.count,
        MATRIX_BLOCK=triton.next_power_of_2(layer.count),
        GATED=layer.gated,
        ACCUMULATE=accumulate,
        RAGGED=layer.in_features % tile.depth != 0,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=min(tile.stages, card.shared_bytes // stage_bytes),
        enable_fp_fusion=False,  # Or two tile shapes could round the last steps differently.
    )
