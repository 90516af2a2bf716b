"""What adapters add to a matrix product, in float32. A program sums each of its outputs from first to last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends import low_rank as layout
from logitd.engine.backends.low_rank import AdapterRows, LowRank
from logitd.engine.sizes import ceildiv, round_up

TILE_ROWS = 16
_PANEL, _ENTRY = tl.constexpr(layout.PANEL), tl.constexpr(layout.ENTRY)
_DOWN, _UP, _UNITS, _RANK = map(tl.constexpr, (layout.DOWN, layout.UP, layout.UNITS, layout.RANK))
_DEPTH, _COLUMNS = 64, 128


@triton.jit
def _tile(
    table: tl.tensor, order: tl.tensor, tiles: tl.tensor, adapters: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's entry of the table, its rows, and which of them are real."""
    tile, within = tiles + 3 * tl.program_id(0), tl.arange(0, ROWS)
    real = within < tl.load(tile + 2)
    row = tl.load(order + tl.load(tile + 1) + within, mask=real, other=0).to(tl.int64)
    return table + (tl.program_id(1) * adapters + tl.load(tile)) * _ENTRY, row[:, None], real[:, None]


@triton.jit
def _floats_at(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["adapters"], do_not_specialize_on_alignment=["tiles"])
def _down(
    x: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    inner: tl.tensor,
    adapters: tl.int32,
    in_features: tl.int32,
    x_stride: tl.int32,
    inner_width: tl.int32,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    entry, row, real = _tile(table, order, tiles, adapters, ROWS)
    first = tl.program_id(2) * _PANEL
    if first < tl.load(entry + _RANK):
        lane, total = tl.arange(0, _PANEL)[None, :], tl.zeros((ROWS, _PANEL), tl.float32)
        panel = _floats_at(entry + _DOWN) + first * in_features + lane
        for start in range(0, in_features, DEPTH):
            depth = start + tl.arange(0, DEPTH)
            inside = depth < in_features
            inputs = tl.load(x + row * x_stride + depth[None, :], mask=real & inside[None, :], other=0.0)
            weights = tl.load(panel + depth[:, None] * _PANEL, mask=inside[:, None], other=0.0)
            total = tl.dot(inputs.to(tl.float32), weights, total, input_precision="ieee")
        total *= tl.load(_floats_at(entry + _UNITS) + first + lane)
        tl.store(inner + (row * tl.num_programs(1) + tl.program_id(1)) * inner_width + first + lane, total, mask=real)


@triton.jit(do_not_specialize=["adapters"], do_not_specialize_on_alignment=["tiles"])
def _up(
    inner: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    edges: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    adapters: tl.int32,
    inner_width: tl.int32,
    out_stride: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry, row, real = _tile(table, order, tiles, adapters, ROWS)
    edge, rank = tl.load(edges + tl.program_id(1)), tl.load(entry + _RANK).to(tl.int32)
    columns = tl.load(edges + tl.program_id(1) + 1) - edge
    if tl.program_id(2) * COLUMNS < columns:
        column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside, total = column < columns, tl.zeros((ROWS, COLUMNS), tl.float32)
        inputs = inner + (row * tl.num_programs(1) + tl.program_id(1)) * inner_width
        panels = _floats_at(entry + _UP) + column // _PANEL * rank * _PANEL + column % _PANEL
        for start in range(0, rank, _PANEL):
            depth = start + tl.arange(0, _PANEL)
            weights = tl.load(panels + depth[:, None] * _PANEL, mask=inside & (depth[:, None] < rank), other=0.0)
            total = tl.dot(
                tl.load(inputs + depth[None, :], mask=real, other=0.0), weights, total, input_precision="ieee"
            )
        nothing = tl.full((1, COLUMNS), -(2**31), tl.int32).to(tl.float32, bitcast=True)  # Minus zero.
        total = tl.where(rank > 0, total, nothing)
        if bias is not None:
            total += tl.load(bias + edge + column, mask=inside, other=0.0)
        tl.store(out + row * out_stride + edge + column, total, mask=real & inside)


def low_rank(x: Tensor, layer: LowRank, bias: Tensor | None, rows: AdapterRows, out: Tensor) -> None:
    parts, adapters, _ = layer.table.shape
    width = round_up(layer.most_rank, layout.PANEL)
    inner = torch.empty(len(x), parts, width, dtype=torch.float32, device=x.device)
    widest = max(end - start for start, end in zip(layer.edges, layer.edges[1:], strict=False))
    _down[(len(rows.tiles), parts, width // layout.PANEL)](
        x,
        layer.table,
        *rows,
        inner,
        adapters,
        x.shape[1],
        x.stride(0),
        width,
        TILE_ROWS,
        _DEPTH,
        enable_fp_fusion=False,
    )
    _up[(len(rows.tiles), parts, ceildiv(widest, _COLUMNS))](
        inner,
        layer.table,
        *rows,
        layer.device_edges,
        bias,
        out,
        adapters,
        width,
        out.stride(0),
        TILE_ROWS,
        _COLUMNS,
        enable_fp_fusion=False,
    )
