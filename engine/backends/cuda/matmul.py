"""x @ weight.T, with bias, the activation and the residual sum fused in.

Each output is summed from the first input feature to the last, so a tile's shape decides only who computes an output,
never the order of its sum: tensor cores add 16 products at a time, whatever the depth. No tile has under 64 rows,
because Hopper would then use another instruction.

A narrow matrix's sum starts afresh at each span of its depth, and the spans are added in order. One program can do all
of that, or each span gets its own and a second launch adds them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from logitd.engine.backends.cuda.activations import activate
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.cuda.codes import expanded
from logitd.engine.backends.cuda.rowwise import write
from logitd.engine.backends.cuda.tiles import Product, Tile, depth_span
from logitd.engine.backends.low_rank import bias_stride
from logitd.engine.sizes import ceildiv


@triton.jit
def _place(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go through bands of 8 row tiles, column by column, so that both operands are reused from L2."""
    band_start, within_band = tile // (8 * column_tiles) * 8, tile % (8 * column_tiles)
    band_height = tl.minimum(row_tiles - band_start, 8)
    return band_start + within_band % band_height, within_band // band_height


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor | None,
    bias_row: tl.tensor,
    weight_row: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    real: tl.tensor,
    BIAS_STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ATOMIC: tl.constexpr,
) -> None:
    """A gated tile alternates gate and up columns, which leaves each pair in one thread's registers."""
    if BIAS_STRIDE:
        total += tl.load(bias + bias_row.to(tl.int64) * BIAS_STRIDE + weight_row[None, :])
    elif bias is not None:
        total += tl.load(bias + weight_row)[None, :]
    if SCALED:
        total *= scale
    if GATED:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total = activate(gate, up, ACTIVATION, LIMIT, SLOPE)
    elif ACTIVATION != "none":
        total = activate(total, 1.0, ACTIVATION, LIMIT, SLOPE)
    if ACCUMULATE and ATOMIC:
        # Each output has one writer, so this is an ordinary sum; but nothing has to wait for a load.
        tl.atomic_add(target, total, mask=real, sem="relaxed")
    else:
        write(target, total, real, ACCUMULATE)


@triton.jit(do_not_specialize=["rows", "repeats"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    order: tl.tensor | None,
    starts: tl.tensor | None,
    parked: tl.tensor | None,  # [spans, tiles, ROWS, COLUMNS]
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
    BIAS_STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    MATRICES: tl.constexpr,
    MATRIX_BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ATOMIC: tl.constexpr,
    RAGGED: tl.constexpr,
    SPAN: tl.constexpr,
    STAGE: tl.constexpr,  # "all", or else "span" and then "sum".
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 2 if GATED else 1
    FEATURES: tl.constexpr = COLUMNS // PARTS

    if order is None:
        row_tile, column_tile = _place(tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(out_features, FEATURES))
        row, first_feature = row_tile * ROWS + tl.arange(0, ROWS), column_tile * FEATURES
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

    column = tl.arange(0, COLUMNS)
    weight_row = tl.minimum(first_feature + column // PARTS, out_features - 1) + column % PARTS * out_features
    weight_row += first_weight_row
    if parked is not None:
        parked += (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * COLUMNS + column[None, :]
        parked_stride = tl.num_programs(0).to(tl.int64) * (ROWS * COLUMNS)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if STAGE == "sum":
        for span in range(tl.cdiv(in_features, SPAN)):
            total += tl.load(parked + span * parked_stride, mask=real_row, other=0.0)
    else:
        first, last, earlier_spans = 0, in_features, tl.zeros((ROWS, COLUMNS), tl.float32)
        if STAGE == "span":
            first = tl.program_id(1) * SPAN
            last = tl.minimum(first + SPAN, in_features)
        depth = tl.arange(0, DEPTH)
        x_block = x + x_row[:, None].to(tl.int64) * x_stride + (first + depth)[None, :]
        weight_block = weight + weight_row[None, :].to(tl.int64) * weight_stride + (first + depth)[:, None]
        for start in range(first, last, DEPTH):
            inside = depth < in_features - start
            inputs = tl.load(x_block, mask=real_row & inside[None, :] if RAGGED else real_row, other=0.0)
            if scales is not None:
                own = weight_row[:, None].to(tl.int64)
                codes, units = weight + own * weight_stride, scales + own * (weight_stride // (GROUP * BITS // 8))
                values = expanded(codes, units, start, weight_stride, FORM, BITS, GROUP, COLUMNS, DEPTH)
            elif RAGGED:
                values = tl.load(weight_block, mask=inside[:, None], other=0)
            else:
                values = tl.load(weight_block)
            total = tl.dot(inputs, values.to(inputs.dtype), total, input_precision="tf32x3")
            if STAGE == "all" and SPAN > 0:  # noqa: SIM102
                if (start + DEPTH) % SPAN == 0:
                    earlier_spans += total
                    total = tl.zeros((ROWS, COLUMNS), tl.float32)
            x_block += DEPTH
            weight_block += DEPTH
        if STAGE == "all" and SPAN > 0:
            total += earlier_spans

    if STAGE == "span":
        tl.store(parked + tl.program_id(1) * parked_stride, total, mask=real_row)
    else:
        feature = first_feature + tl.arange(0, FEATURES)[None, :]
        target, real = out + row[:, None].to(tl.int64) * out_stride + feature, real_row & (feature < out_features)
        _finish(
            total,
            bias,
            tl.minimum(row[:, None], rows - 1),
            weight_row,
            scale,
            target,
            real,
            BIAS_STRIDE,
            SCALED,
            ACTIVATION,
            LIMIT,
            SLOPE,
            GATED,
            ACCUMULATE,
            ATOMIC,
        )


@triton.jit(do_not_specialize=["rows"])
def _persistent_matmul(
    x: tl.tensor,
    weight: tl.tensor,  # A gated one is described as [out_features, 2, in_features].
    bias: tl.tensor | None,
    out: tl.tensor,
    rows: tl.int32,
    out_features: tl.int32,
    in_features: tl.int32,
    out_stride: tl.int32,
    scale: tl.float32,
    BIAS_STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ATOMIC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The two loops are compiled as one, so a tile's loads start while the last one is stored. TMA pads with zeros."""
    PARTS: tl.constexpr = 2 if GATED else 1
    FEATURES: tl.constexpr = COLUMNS // PARTS
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(out_features, FEATURES)
    stored = tl.program_id(0)  # The same as `tile`, but a shared variable would tie the two ends of the loop together.
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = _place(tile, row_tiles, column_tiles)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, in_features, DEPTH):
            if GATED:
                values = tl.reshape(weight.load([column_tile * FEATURES, 0, start]), (COLUMNS, DEPTH))
            else:
                values = weight.load([column_tile * FEATURES, start])
            total = tl.dot(x.load([row_tile * ROWS, start]), tl.trans(values), total)

        row_tile, column_tile = _place(stored, row_tiles, column_tiles)
        stored += tl.num_programs(0)
        row, column = row_tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS // 2)
        # Results pass through shared memory, where the loads leave room for half of them.
        halves = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            first = column_tile * FEATURES + half * (FEATURES // 2)
            weight_row = tl.minimum(first + column // PARTS, out_features - 1) + column % PARTS * out_features
            feature = first + tl.arange(0, FEATURES // 2)[None, :]
            target, real = out + row.to(tl.int64) * out_stride + feature, (row < rows) & (feature < out_features)
            _finish(
                halves[half],
                bias,
                tl.minimum(row, rows - 1),
                weight_row,
                scale,
                target,
                real,
                BIAS_STRIDE,
                SCALED,
                ACTIVATION,
                LIMIT,
                SLOPE,
                GATED,
                ACCUMULATE,
                ATOMIC,
            )


def matmul(product: Product, tile: Tile, card: Card) -> None:
    """With no rows in `out` this compiles and loads the kernels, and launches nothing."""
    x, layer, out, accumulate, groups = product
    rows, span = out.shape[0], depth_span(layer, x.dtype)
    used = min(rows, layer.count)  # Each may leave one tile short.
    tiles = (used + (rows - used) // tile.rows) * ceildiv(product.columns, tile.columns)
    common: dict[str, Any] = {
        "bias": layer.bias,
        "out": out,
        "rows": rows,
        "out_features": layer.out_features,
        "in_features": layer.in_features,
        "out_stride": out.stride(0),
        "scale": float(layer.scale),
        "BIAS_STRIDE": bias_stride(layer.bias),
        "SCALED": layer.scale != 1,
        "ACTIVATION": layer.activation.kind,
        "LIMIT": float(layer.activation.limit),
        "SLOPE": float(layer.activation.slope),
        "GATED": layer.gated,
        "ACCUMULATE": accumulate,
        "ATOMIC": card.capability >= 90,  # Earlier cards have no atomics on vectors.
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": False,  # Or two tile shapes could round the last steps differently.
    }
    if tile.schedule == "persistent":
        weight, block = layer.weight, [tile.columns, tile.depth]
        if layer.gated:
            weight, block = weight.unflatten(0, (2, -1)).transpose(0, 1), [tile.columns // 2, 2, tile.depth]
        operands = TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]), TensorDescriptor.from_tensor(weight, block)
        _persistent_matmul[(min(tiles, card.multiprocessors),)](*operands, **common)
        return

    parked, launches = None, {"all": 1}
    if tile.schedule == "spread":
        launches = {"span": ceildiv(layer.in_features, span), "sum": 1}
        parked = out.new_empty(launches["span"], max(tiles, 1), tile.rows, tile.columns, dtype=torch.float32)
    for stage, programs in launches.items():
        _matmul[(tiles, programs)](
            x,
            layer.weight,
            layer.scales,
            order=groups and groups.order,
            starts=groups and groups.starts,
            parked=parked,
            repeats=rows // x.shape[0],
            weight_stride=layer.weight.stride(0),
            x_stride=x.stride(0),
            FORM=layer.form and layer.form.name,
            BITS=layer.form and layer.form.bits,
            GROUP=layer.form and layer.form.group,
            MATRICES=layer.count,
            MATRIX_BLOCK=triton.next_power_of_2(layer.count),
            RAGGED=layer.in_features % tile.depth != 0,
            SPAN=span,
            STAGE=stage,
            **common,
        )
