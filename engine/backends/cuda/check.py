"""The start-up check: on this card, does each kernel that the model uses match the reference, and keep its bits?

It notes the operations of one step, and runs each kind again on random inputs. Shapes, types and settings stay the
model's own, so the compiled kernels that are checked are those that will serve.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.cuda.card import Card
from logitd.engine.backends.cuda.matmul import matmul
from logitd.engine.backends.cuda.tiles import Product, Tile
from logitd.engine.backends.cuda.tuning import TileChooser
from logitd.engine.backends.layers import Attention, Batch, Delta, Groups, History, Linear, Norm, Router, Walk
from logitd.engine.backends.low_rank import AdapterRows, Factors, LowRank, bias_stride, panel_shape, sort_rows
from logitd.engine.backends.reference import ReferenceBackend
from logitd.engine.devices import WRONG_KERNEL_ADVICE, brief
from logitd.engine.step import Controls, Penalties
from logitd.errors import StartupError

_COMPARED_OUTPUTS = 64  # Of a matrix, with the reference. Tiles are compared with each other on all of them.
_DRAW_SLACK = 1e-6  # As a share of all weight: how far float32 sums may move the edge between two tokens.
_HOST = torch.device("cpu")
_WALKED = [0, 1, 2, 3, 3]  # The last row repeats the fourth, from the state that the third saved.


class Sizes(NamedTuple):
    matmul_rows: int
    positions: int


# More than the tallest tile, and enough keys to go round a pipeline's buffers in each of several spans.
_ON_CARD, _INTERPRETED = Sizes(200, 1100), Sizes(5, 140)


def check_kernels(backend: Backend, card: Card, tiles: TileChooser, step: Callable[[], object]) -> None:
    """A matmul tile that fails is dropped, if another can serve. Any other fault raises StartupError."""
    probes = _Probes(backend, card, tiles)
    try:
        with _noting_calls(backend, probes) as checks:
            step()
        for check in checks.values():
            check()
    except (torch.OutOfMemoryError, StartupError):
        raise
    except Exception as error:
        raise StartupError(f"The GPU kernels cannot run ({brief(error)}). {WRONG_KERNEL_ADVICE}") from error


def check_operation(
    backend: Backend, card: Card, tiles: TileChooser, name: str, *arguments: Any, **options: Any
) -> None:
    """The same for one call, which is not itself made."""
    getattr(_Probes(backend, card, tiles), name)(*arguments, **options)


@contextmanager
def _noting_calls(backend: Backend, probes: "_Probes") -> Iterator[dict[object, Callable[[], None]]]:
    """Each public method of the probes stands for the back end's operation of that name, and takes its arguments."""
    checks: dict[object, Callable[[], None]] = {}

    def noted(name: str, operation: Callable[..., object], *arguments: object, **options: object) -> object:
        kind = (name, _form(arguments), _form(tuple(options.items())))
        checks.setdefault(kind, partial(getattr(probes, name), *arguments, **options))
        return operation(*arguments, **options)

    names, before = [name for name in vars(_Probes) if not name.startswith("_")], dict(vars(backend))
    vars(backend).update({name: partial(noted, name, getattr(backend, name)) for name in names})
    try:
        yield checks
    finally:
        for name in names:
            del vars(backend)[name]
        vars(backend).update({name: before[name] for name in names if name in before})


def _form(value: Any) -> object:
    """All that there is to an argument, but its tensors' values."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, Attention):  # These two are often each layer's own, and compile nothing anew.
        value = replace(value, scale=0, keys_from=value.keys_from and 0)
    if is_dataclass(value):
        value = tuple(vars(value).values())
    return tuple(map(_form, value)) if isinstance(value, tuple) else value


def _changed(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """An argument, with each of its tensors changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Attention | Batch | Delta | Linear | Norm | Router):
        return replace(value, **{name: _changed(field, change) for name, field in vars(value).items()})
    if isinstance(value, Controls | Groups | History | Penalties | Walk):
        return type(value)(*(_changed(field, change) for field in value))
    return value


def _on_host(value: Any) -> Any:
    return _changed(value, lambda tensor: tensor.to(_HOST, copy=True))


def _near(actual: Tensor, expected: Tensor, slack: float = 1e-4) -> Tensor:
    """By row: whether all is within its type's rounding and `slack`, as shares of the row's largest value."""
    values, wanted = (tensor.cpu().double().view(len(tensor), -1) for tensor in (actual, expected))
    share = slack + 2 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    return ((values - wanted).abs() <= share * wanted.abs().amax(1, keepdim=True)).all(1)


def _require(held: Tensor | bool, fault: str) -> None:
    if not (held.all() if isinstance(held, Tensor) else held):
        raise StartupError(f"On this GPU, {fault}. {WRONG_KERNEL_ADVICE}")


def _require_near(name: str, actual: Tensor, expected: Tensor, slack: float = 1e-4) -> None:
    _require(_near(actual, expected, slack), f"the {name} kernel differs from the reference")


class _Probes:
    def __init__(self, backend: Backend, card: Card, tiles: TileChooser) -> None:
        self._backend, self._card, self._tiles = backend, card, tiles
        self._reference = ReferenceBackend(_HOST, backend.dtype)
        self._sizes = _INTERPRETED if card.interpreted else _ON_CARD
        self._generator = torch.Generator().manual_seed(0)
        self._vocabularies: set[int] = set()

    def norm(self, x: Tensor, layer: Norm, out: Tensor, **options: Any) -> None:
        arguments = (_changed(argument, self._like) for argument in (x, layer, out))
        _require_near("norm", *self._both("norm", *arguments, **options))

    def multiply(self, x: Tensor, by: Tensor | float, out: Tensor, **options: Any) -> None:
        arguments = (_changed(argument, self._like) for argument in (x, by, out))
        _require_near("multiply", *self._both("multiply", *arguments, **options))

    def mix(self, results: Tensor, shares: Tensor, out: Tensor, **options: Any) -> None:
        _require_near("experts' sum", *self._both("mix", *map(self._like, (results, shares, out)), **options))

    def route(self, logits: Tensor, router: Router, chosen: Tensor, shares: Tensor) -> None:
        rows, router = 8, _changed(router, lambda tensor: 1 + self._like(tensor) / 64)
        outputs = chosen.new_empty(rows, chosen.shape[1]), shares.new_empty(rows, chosen.shape[1])
        arguments = (self._random(rows, logits.shape[1]), router, *outputs)
        self._reference.route(*(expected := list(map(_on_host, arguments))))
        self._backend.route(*arguments)
        right = _near(outputs[0], expected[2]) & _near(outputs[1], expected[3])
        # One near tie may go either way.
        _require(right.sum() >= rows - 1, "the routing kernel differs from the reference")

    def group(self, chosen: Tensor, groups: Groups) -> None:
        products = self._sizes.positions
        picks = self._below(len(groups.starts) - 1, products)
        own = Groups(chosen.new_empty(products), groups.starts.clone())
        for actual, expected in zip(*self._both("group", picks, own), strict=True):
            _require_near("grouping", actual, expected)

    def linear(
        self, x: Tensor, layer: Linear, out: Tensor, *, accumulate: bool = False, groups: Groups | None = None
    ) -> None:
        """With the model's own weights, which have the low-bit form that is in use."""
        rows, each = self._sizes.matmul_rows, len(out) // len(x)
        if each > 1:
            rows = max(2, 2 * rows // each)
        if groups:  # The last matrix gets half of the products, and so several tiles.
            chosen = self._below(2 * layer.count, rows * each).clamp(max=layer.count - 1)
            groups = Groups(chosen.new_empty(len(chosen)), groups.starts.clone())
            self._backend.group(chosen, groups)
        if layer.bias is not None and bias_stride(layer.bias):
            layer = replace(layer, bias=self._like(layer.bias, rows))
        product = Product(self._like(x, rows), layer, self._like(out, rows * each), accumulate, groups)
        columns = torch.linspace(0, layer.out_features - 1, _COMPARED_OUTPUTS, dtype=torch.float64).long().unique()
        expected = product.out[:, columns].cpu().double()
        some = _some_outputs(layer, columns)
        self._reference.linear(product.x.cpu(), some, expected, accumulate=accumulate, groups=_on_host(groups))
        slack = 1e-4 if x.dtype == torch.float32 else 1e-3  # Tensor cores cut their sums short, and do not round them.

        faults: dict[Tile, str] = {}
        results: list[tuple[Tensor, list[Tile]]] = []  # Each with the tiles that gave it.
        for tile in (tiles := self._tiles.usable(product)):
            result = self._like(out, len(product.out), product.out)
            try:  # On a smaller card, so that a persistent program takes several tiles.
                matmul(product._replace(out=result), tile, self._card._replace(multiprocessors=3))
            except RuntimeError as error:
                faults[tile] = f"cannot run ({brief(error)})"
                continue
            if not _near(result[:, columns].flatten()[None], expected.flatten()[None], slack):
                faults[tile] = "differs from the reference"
            elif alike := next((others for earlier, others in results if torch.equal(earlier, result)), None):
                alike.append(tile)
            else:
                results.append((result, [tile]))
        name = (f"{layer.form.name} " if layer.form else "") + ("grouped matmul" if groups else "matmul")
        _require(bool(results), f"the {name} kernel {faults.get(tiles[0])}")
        agreeing = max((alike for _, alike in results), key=len)
        for tile in tiles:
            if tile not in agreeing:
                self._tiles.drop(product, tile, faults.get(tile, "gives other bits than most"))
        if not self._card.interpreted:
            self._tiles.time(product)

    def low_rank(self, x: Tensor, layer: LowRank, bias: Tensor | None, _: AdapterRows, out: Tensor) -> None:
        """With random factors, since a new adapter's are zeros. It and the base get more rows than a tile has."""
        backend, tile_rows, rank = self._backend, self._backend.adapter_tile_rows, layer.most_rank
        layer = replace(layer, table=torch.zeros_like(layer.table), factors=[])
        for part, (start, end) in enumerate(pairwise(layer.edges)):
            shapes = panel_shape(rank, x.shape[1]), panel_shape(end - start, rank), (rank,)
            factors = Factors(*(self._random(*shape) for shape in shapes))
            layer.factors.append({1: factors})
            layer.table[part, 1] = torch.tensor(factors.entry)
        of_rows = np.array([0, 1] * (tile_rows + 1), np.int32)
        packed = backend.upload(sort_rows(of_rows, layer.table.shape[1], tile_rows))
        rows = AdapterRows(packed[: len(of_rows)], packed[len(of_rows) :].view(-1, 3))
        x, actual, expected = (self._like(tensor, len(of_rows)) for tensor in (x, out, out))
        backend.low_rank(x, layer, bias, rows, actual)
        self._reference.low_rank(x, layer, bias, rows, expected)
        _require_near("adapter", actual, expected)

    def attend(self, qkv: Tensor, layer: Attention, *_: object) -> None:
        backend, length = self._backend, self._sizes.positions
        layer = self._random_attention(layer, length)
        cache = backend.new_cache(length + 1, layer)
        positions = torch.arange(length, dtype=torch.int32, device=backend.device)
        slots, tile_rows = length - positions, backend.tile_rows(layer)

        def arguments(layer: Attention, inputs: Tensor, rows: list[int], starts: list[int], size: int) -> list[Any]:
            own, zeros, first = positions[rows], positions.new_zeros(len(rows)), positions[starts]
            batch = Batch(zeros, own, slots[rows], zeros, first, (len(rows) - first).clamp(max=size), slots[None])
            out = backend.empty(len(rows), layer.heads * layer.value_dim, dtype=backend.activation_dtype)
            return [inputs[rows], layer, cache, batch, out]

        everything, starts = list(range(length)), list(range(0, length, tile_rows))
        if layer.keys_from is not None:
            owner = replace(layer, keys_from=None)
            owners_inputs = self._random(length, sum(owner.qkv_heads) * layer.head_dim)
            backend.attend(*arguments(owner, owners_inputs, everything, [0], 1))
        inputs = self._random(length, qkv.shape[1])
        # The reference is slow, so it gets three of the tiles.
        sampled = sorted({starts[0], starts[len(starts) // 2], starts[-1]})
        expected = list(map(_on_host, arguments(layer, inputs, everything, sampled, tile_rows)))
        self._reference.attend(*expected)
        backend.attend(*(prefill := arguments(layer, inputs, everything, starts, tile_rows)))
        rows = [row for start in sampled for row in everything[start : start + tile_rows]]
        _require_near("attention", prefill[-1][rows], expected[-1][rows], 1e-4 + 8 * torch.finfo(cache.dtype).eps)

        # Alone, these rows get helpers. In prefill they had tile mates instead.
        rows = [length // 2 + 1, length - 3]
        backend.attend(*(decode := arguments(layer, inputs, rows, [0, 1], 1)))
        _require(torch.equal(decode[-1], prefill[-1][rows]), "decode and prefill attention give different bits")

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, _: Walk) -> None:
        inputs, states = self._random(4, x.shape[1])[_WALKED], tails.new_zeros(2, *tails.shape[1:])
        actual, expected = self._both("convolve", inputs, self._like(weight) / 2, states, self._walk(), result=0)
        self._require_walked("convolution", actual, expected)

    def recur(self, qkv: Tensor, gates: Tensor, layer: Delta, states: Tensor, _: Walk, out: Tensor) -> None:
        inputs = (self._random(4, qkv.shape[1]) / layer.key_dim**0.5)[_WALKED], self._random(4, gates.shape[1])[_WALKED]
        rest = states.new_zeros(2, *states.shape[1:]), self._walk(), self._like(out, len(_WALKED))
        self._require_walked("delta rule", *self._both("recur", *inputs, _changed(layer, self._like), *rest))

    def sample(self, logits: Tensor, *_: object) -> None:
        """It stands for all of the head's kernels."""
        if (vocab := logits.shape[1]) in self._vocabularies:
            return
        self._vocabularies.add(vocab)
        logits, length = self._random(3, vocab) * 3, self._sizes.positions

        def column(dtype: torch.dtype, *values: float) -> Tensor:
            return logits.new_tensor(values, dtype=dtype)

        floats, doubles, ints = (partial(column, dtype) for dtype in (torch.float32, torch.float64, torch.int32))
        history = History(self._below(min(vocab, length // 2), length), self._below(length, 3 * length).view(3, length))
        penalties = Penalties(
            doubles(0.1, 0, 0.3), doubles(0, 0, 1), floats(1, 1.5, 2), ints(9, 9, 1), ints(length, 9, 70)
        )
        _require_near("penalty", *self._both("penalize", logits, ints(2, 0, 1), penalties, history, result=0))

        controls = Controls(
            floats(0, 1, 0.75), floats(0, 0, 0.001), ints(0, 0, 50), floats(1, 1, 0.9), doubles(0.2, 0.5, 0.8)
        )
        drawn = self._backend.sample(logits, controls)[0]
        first, last = (
            self._reference.sample(logits.cpu(), _on_host(controls._replace(uniform=controls.uniform + shift)))[0]
            for shift in (-_DRAW_SLACK, _DRAW_SLACK)
        )
        _require((first <= drawn.cpu()) & (drawn.cpu() <= last), "the sampling kernel differs from the reference")

        summary = self._backend.summarize(logits, drawn, k := min(5, vocab), entropy=True)
        for name, right in self._reference.summarize(logits.cpu(), drawn.cpu(), k, entropy=True)._asdict().items():
            _require_near(f"head's {name}", getattr(summary, name).flatten()[None], right.flatten()[None])

    def _both(self, name: str, *arguments: Any, result: int = -1, **options: Any) -> tuple[Any, Any]:
        """Run an operation here and in the reference, and return the argument that each has written."""
        getattr(self._reference, name)(*(copies := list(map(_on_host, arguments))), **options)
        getattr(self._backend, name)(*arguments, **options)
        return arguments[result], copies[result]

    def _random_attention(self, layer: Attention, length: int) -> Attention:
        """A model's own norms and scale could make random scores so large that rounding alone would fail the check."""
        turned = 0 if layer.rotary is None else layer.rotary.shape[1]
        angles, norm = self._random(length, turned // 2), 1 + self._random(layer.head_dim) / 8
        return replace(
            layer,
            scale=layer.head_dim**-0.5,
            rotary=None if layer.rotary is None else torch.cat([angles.cos(), angles.sin()], dim=1),
            query_norm=None if layer.query_norm is None else norm,
            key_norm=None if layer.key_norm is None else norm,
            key_offset=_changed(layer.key_offset, self._like),
            query_scales=None if layer.query_scales is None else 1 + self._random(length) / 8,
            sinks=None if layer.sinks is None else 3 + self._random(layer.heads),
        )

    def _walk(self) -> Walk:
        columns = ([0, -1, -1, -1, 1], [0, 0, 1, 0, 0], [0], [5])
        return Walk(*(torch.tensor(column, dtype=torch.int32, device=self._backend.device) for column in columns))

    def _require_walked(self, name: str, actual: Tensor, expected: Tensor) -> None:
        _require_near(name, actual, expected)
        _require(torch.equal(actual[-2], actual[-1]), f"the {name} gives other bits from a state that was saved")

    def _like(self, tensor: Tensor, rows: int | None = None, values: Tensor | None = None) -> Tensor:
        """Random values with its strides and alignment, for which Triton compiles."""
        shape = (rows or len(tensor), *tensor.shape[1:])
        offset = int(tensor.storage_offset()) % 16
        room = tensor.new_empty(offset + shape[0] * max(tensor.stride(0), tensor[0].numel()))
        return room.as_strided(shape, tensor.stride(), offset).copy_(self._random(*shape) if values is None else values)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self._backend.device)

    def _below(self, end: int, count: int) -> Tensor:
        return torch.randint(end, (count,), generator=self._generator, dtype=torch.int32).to(self._backend.device)


def _some_outputs(layer: Linear, columns: Tensor) -> Linear:
    """In host memory."""
    firsts = torch.arange(0, len(layer.weight), layer.out_features)
    rows = (firsts[:, None] + columns).flatten()
    some: Linear = _changed(replace(layer, bias=None), lambda tensor: tensor[rows].cpu())
    return replace(some, out_features=len(columns), bias=None if layer.bias is None else layer.bias[..., rows].cpu())
