"""The ways in which a matmul can be shared among programs. For one matrix, all of them give the same bits."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.layers import Groups, Linear
from logitd.engine.sizes import ceildiv, round_up

_NARROW = 2048  # Columns. So few leave half of a large card idle in a decode step.
_LEAST_SPAN, _MOST_SPANS = 512, 4
_DEEPEST = 128  # Every tile's depth divides this.
MOST_SPREAD_ROWS = 128  # Bounds the memory for spans that wait to be added.


class Product(NamedTuple):
    """The arguments of one matmul."""

    x: Tensor
    layer: Linear
    out: Tensor
    accumulate: bool = False
    groups: Groups | None = None

    @property
    def kind(self) -> tuple[object, ...]:
        """Products of one kind differ only in rows, values and biases. So adapters use the base model's tiles."""
        layer = self.layer
        shape = (*layer.weight.shape, layer.in_features, layer.count, layer.whole_outputs, layer.form)
        ending = (layer.gated, layer.activation, layer.scale, self.accumulate, self.out.dtype)
        return *shape, *ending, self.x.stride(0), self.out.stride(0)

    @property
    def columns(self) -> int:
        return self.layer.weight.shape[0] // self.layer.count


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # "plain" is a program for each tile, and "spread" one for each span of its depth. "persistent" is one for each
    # multiprocessor, which takes tile after tile and has the card's copy engine (TMA) fetch them.
    schedule: Literal["plain", "spread", "persistent"] = "plain"

    def __str__(self) -> str:
        return f"{self.schedule} {self.rows}x{self.columns}x{self.depth}"


# Narrow tiles spread a decode step's weights over all multiprocessors; wide ones feed the tensor cores.
_HALF_TILES = (
    Tile(64, 32, 128, warps=4, stages=6),
    Tile(64, 64, 128, warps=4, stages=6),
    Tile(64, 128, 64, warps=4, stages=4),
    Tile(128, 128, 64, warps=8, stages=4),
)
_WIDEST = Tile(128, 256, 64, warps=8, stages=4)  # Its registers have no room for the sum of earlier spans.
_SPREAD = _HALF_TILES[0]._replace(schedule="spread")
_PERSISTENT = _WIDEST._replace(stages=3, schedule="persistent")
_FLOAT_TILE = Tile(64, 64, 32, warps=4, stages=3)  # Three TF32 products are summed per `depth`, so there is only one.


def depth_span(layer: Linear, dtype: torch.dtype) -> int:
    """A narrow matrix's depth is summed in spans of this length, which are then added in order. 0 is one span.

    It decides bits, so it depends on nothing but the whole matrix's shape.
    """
    columns = layer.whole_outputs * (2 if layer.gated else 1)
    if dtype == torch.float32 or not 0 < columns <= _NARROW:
        return 0
    spans = min(_MOST_SPANS, 2 * _NARROW // columns, layer.in_features // _LEAST_SPAN)
    return round_up(ceildiv(layer.in_features, spans), _DEEPEST) if spans > 1 else 0


def candidates(product: Product, card: Card) -> list[Tile]:
    x, layer = product.x, product.layer
    if x.dtype == torch.float32:
        return [_FLOAT_TILE]
    tiles = [*_HALF_TILES, _SPREAD if depth_span(layer, x.dtype) else _WIDEST]
    aligned = x.stride(0) % 8 == layer.in_features % 8 == 0
    if card.hopper_like and aligned and _WIDEST in tiles and not (layer.form or product.groups):
        tiles.append(_PERSISTENT)
    fitted = [_fitted(tile, card, layer.form.group if layer.form else 32) for tile in tiles]
    return [tile for tile in fitted if tile.stages > 2]  # With two stages, nothing loads while a product runs.


def _fitted(tile: Tile, card: Card, least_depth: int) -> Tile:
    """Where shared memory is short, more and shallower stages keep the loads ahead."""
    stages = card.shared_bytes // ((tile.rows + tile.columns) * tile.depth * 2)
    if stages < 4 and tile.depth > least_depth:
        return _fitted(tile._replace(depth=tile.depth // 2), card, least_depth)
    return tile._replace(stages=min(tile.stages, stages))


def estimated_best(tiles: list[Tile], rows: int, columns: int, matrices: int, card: Card) -> Tile:
    """For want of timings. The rows are taken to be spread evenly over the matrices."""
    each, used = ceildiv(rows, matrices), min(rows, matrices)

    def cost(tile: Tile) -> tuple[bool, bool, float]:
        """Per input feature: a multiprocessor does about 2,048 products and loads about 20 values a clock."""
        waves = ceildiv(used * ceildiv(each, tile.rows) * ceildiv(columns, tile.columns), card.multiprocessors)
        clocks = waves * max(tile.rows * tile.columns / 2048, (tile.rows + tile.columns) / 20)
        return tile.schedule != "plain", tile.rows >= each + 64, clocks

    return min(tiles, key=cost)
