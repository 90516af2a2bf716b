"""Picks a tile for each matmul: of those that work on this card, the one that was fastest."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
import triton

from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.cuda.matmul import matmul
from logitd.engine.backends.cuda.tiles import MOST_SPREAD_ROWS, Product, Tile, candidates, estimated_best
from logitd.engine.backends.low_rank import bias_stride
from logitd.engine.devices import brief

logger = logging.getLogger(__name__)

_TIMED_ROWS = (16, 64, 128, 256, 512, 1024, 2048, 4096)
_MOST_TIMED_OUTPUTS = 1 << 26


@dataclass
class _Choice:
    tiles: list[Tile]
    fastest: dict[int, Tile] = field(default_factory=dict)  # For up to so many rows, in rising order.
    chosen: dict[int, Tile] = field(default_factory=dict)  # By rows.


class TileChooser:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._choices: dict[tuple[object, ...], _Choice] = {}
        self._compiled: set[tuple[object, ...]] = set()

    def usable(self, product: Product) -> list[Tile]:
        return list(self._choice(product).tiles)

    def choose(self, product: Product) -> Tile:
        choice, rows = self._choice(product), product.out.shape[0]
        if rows not in choice.chosen:
            if choice.fastest:
                tile = choice.fastest[next((most for most in choice.fastest if rows <= most), max(choice.fastest))]
            else:
                tile = estimated_best(choice.tiles, rows, product.columns, product.layer.count, self._card)
            choice.chosen[rows] = tile
        return choice.chosen[rows]

    def drop(self, product: Product, tile: Tile, fault: str) -> None:
        self._choices[product.kind] = _Choice([other for other in self._choices[product.kind].tiles if other != tile])
        shape = f"{product.columns}x{product.layer.in_features}"
        logger.warning(
            "On this GPU, the %s tile of a %s matmul %s. Other tiles serve in its place.", tile, shape, fault
        )

    def time(self, product: Product) -> None:
        """The timings are kept beside Triton's compiled kernels. A stack's would depend on the routing."""
        tiles = self.usable(product)
        if product.groups or len(tiles) == 1:
            return
        key = repr((self._card, triton.__version__, product.x.dtype, product.kind, tiles, _TIMED_ROWS)).encode()
        file = Path(triton.knobs.cache.dir, f"logitd-tiles-{blake2b(key, digest_size=16).hexdigest()}.json")
        try:
            fastest = {int(rows): tiles[index] for rows, index in json.loads(file.read_bytes()).items()}
        except (OSError, ValueError):
            counts = [rows for rows in _TIMED_ROWS if rows * product.out.shape[1] <= _MOST_TIMED_OUTPUTS]
            fastest = {rows: self._fastest(product, tiles, rows) for rows in counts}
            with suppress(OSError):
                file.write_text(json.dumps({rows: tiles.index(tile) for rows, tile in fastest.items()}))
        self._choices[product.kind] = _Choice(tiles, fastest)

    def _fastest(self, product: Product, tiles: list[Tile], rows: int) -> Tile:
        """Zeros would flatter the tiles that draw the most power."""
        x, out = (tensor.new_empty(rows, tensor.stride(0)) for tensor in (product.x, product.out))
        x.normal_(generator=torch.Generator(x.device))
        trial = product._replace(x=x[:, : product.x.shape[1]], out=out.zero_()[:, : product.out.shape[1]])
        if width := bias_stride(product.layer.bias):  # The kernel reads a bias for each of the trial's rows.
            trial = trial._replace(layer=replace(product.layer, bias=out.new_zeros(rows, width, dtype=torch.float32)))
        eligible = [tile for tile in tiles if tile.schedule != "spread" or rows <= MOST_SPREAD_ROWS] or tiles
        return min(eligible, key=lambda tile: milliseconds(partial(matmul, trial, tile, self._card)))

    def _choice(self, product: Product) -> _Choice:
        """All tiles are compiled at once, so that no later row count has to wait for the compiler."""
        kind, bias = product.kind, product.layer.bias
        if (variant := (kind, None if bias is None else bias.ndim)) in self._compiled:
            return self._choices[kind]
        tiles, errors = self._choices.setdefault(kind, _Choice(candidates(product, self._card))).tiles, {}
        for tile in tiles:
            try:
                matmul(product._replace(out=product.out[:0]), tile, self._card)
            except Exception as error:
                errors[tile] = error
        if len(errors) == len(tiles):
            raise errors[tiles[0]]
        self._compiled.add(variant)
        for tile, failure in errors.items():
            self.drop(product, tile, f"cannot be compiled ({brief(failure)})")
        return self._choices[kind]


def milliseconds(call: Callable[[], object]) -> Any:
    """It empties the L2 cache before each run, as a whole model's weights do."""
    from triton.testing import do_bench

    return do_bench(call, warmup=2, rep=8, return_mode="median")
