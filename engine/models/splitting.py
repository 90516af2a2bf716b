"""Makes one process's share of a spec.

A matrix is split by its outputs, never by its inputs. So one process does all of each sum, in the order that the whole
matrix would give it, and the bits cannot depend on the number of processes. The decoder gathers the results.
Routers, norms and what all heads share are small, and stay whole.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from math import gcd
from typing import assert_never

from logitd.engine.models.spec import (
    AcrossHeads,
    Block,
    Experts,
    GatedDelta,
    Heads,
    LatentAttention,
    LayerEmbedding,
    Matrix,
    Mlp,
    Normed,
    NormSpec,
    Order,
    SelfAttention,
    Spec,
    Sum,
    Vector,
)
from logitd.engine.sizes import ceildiv

Runs = tuple[range, ...]


def possible_sizes(spec: Spec) -> list[int]:
    """The numbers of processes among which every layer's heads can be shared equally."""
    counts = [heads.count for heads in spec.all(Heads)] + [block.shape[1] for block in spec.all(GatedDelta)]
    common = gcd(*counts)
    return [size for size in range(1, common + 1) if common % size == 0]


def split(spec: Spec, rank: int, size: int) -> Spec:
    return spec if size == 1 else _Share(rank, size).of(spec)


class _Share:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._picked = cache(_picked)  # All experts and layers get the same few long tuples.

    def of(self, spec: Spec) -> Spec:
        embedding, head, extra = self._evenly(spec.embedding), self._evenly(spec.head), spec.layer_embeddings
        if extra:
            extra = replace(extra, table=self._evenly(extra.table), projection=self._evenly(extra.projection))
        return replace(
            spec,
            embedding=embedding,
            layers=tuple(replace(layer, blocks=tuple(map(self._block, layer.blocks))) for layer in spec.layers),
            head=replace(head, tied_to=head.tied_to and embedding),
            layer_embeddings=extra,
        )

    def _block(self, block: Block) -> Block:
        match block:
            case Normed():
                return replace(block, block=self._block(block.block))
            case Sum():
                return Sum(tuple(map(self._block, block.blocks)))
            case SelfAttention():
                return self._self_attention(block)
            case GatedDelta():
                return self._gated_delta(block)
            case LatentAttention():
                return self._latent_attention(block)
            case Mlp() | Experts():
                return replace(block, up=self._evenly(block.up), down=self._evenly(block.down))
            case LayerEmbedding():
                return replace(block, down=self._evenly(block.down))
            case _:
                assert_never(block)

    def _self_attention(self, block: SelfAttention) -> SelfAttention:
        heads, dim = block.heads, block.heads.dim
        own, keys = self._heads(heads.count, heads.kv_count)
        columns = _runs(own, dim)
        if heads.keys_from is None:
            columns += _runs(keys, dim, heads.count * dim) + _runs(keys, dim, (heads.count + heads.kv_count) * dim)
        share = replace(
            block,
            heads=replace(
                heads,
                count=len(own),
                kv_count=len(keys),
                sinks=heads.sinks and self._values(heads.sinks, _runs(own, 1)),
            ),
            output=self._evenly(block.output),
            gate=block.gate and self._rows(block.gate, _runs(own, dim)),
        )
        if heads.query_norm and heads.key_norm and heads.query_norm.width > dim:
            across, plain = AcrossHeads((heads.query_norm, heads.key_norm), columns), share.heads
            plain = replace(plain, query_norm=None, key_norm=None)
            return replace(share, qkv=self._evenly(block.qkv), heads=plain, across=across)
        query_norm, key_norm = self._head_norm(heads.query_norm, own), self._head_norm(heads.key_norm, keys)
        normed = replace(share.heads, query_norm=query_norm, key_norm=key_norm)
        return replace(share, qkv=self._rows(block.qkv, columns), heads=normed)

    def _gated_delta(self, block: GatedDelta) -> GatedDelta:
        key_heads, heads, key_dim, value_dim = block.shape
        own, keys = self._heads(heads, key_heads)
        size, channels = key_heads * key_dim, block.qkv.outputs
        columns = _runs(keys, key_dim) + _runs(keys, key_dim, size) + _runs(own, value_dim, 2 * size)
        taps = range(0, len(block.convolution.order or ()), channels)
        return replace(
            block,
            qkv=self._rows(block.qkv, columns),
            convolution=self._values(block.convolution, _repeated(columns, taps)),
            gates=self._rows(block.gates, _repeated(_runs(own, 1), (0, heads))),
            rate_logs=self._values(block.rate_logs, _runs(own, 1)),
            rate_biases=self._values(block.rate_biases, _runs(own, 1)),
            shape=(len(keys), len(own), key_dim, value_dim),
            gate=self._rows(block.gate, _runs(own, value_dim)),
            output=self._evenly(block.output),
        )

    def _latent_attention(self, block: LatentAttention) -> LatentAttention:
        count = block.heads.count
        own, _ = self._heads(count, 1)

        def of_own_heads(matrix: Matrix) -> Matrix:
            rows = _runs(own, sum(part.rows for part in matrix.parts) // count)
            return replace(self._rows(matrix, rows), count=ceildiv(matrix.count, self._size), split_count=matrix.count)

        return replace(
            block,
            queries=of_own_heads(block.queries),
            into_latent=of_own_heads(block.into_latent),
            heads=replace(block.heads, count=len(own)),
            from_latent=of_own_heads(block.from_latent),
            output=self._evenly(block.output),
        )

    def _heads(self, count: int, key_count: int) -> tuple[range, list[int]]:
        """This process's heads, and a key head for each equal run of them. A key head may so be held several times."""
        each, group = count // self._size, count // key_count
        own = range(self._rank * each, (self._rank + 1) * each)
        return own, [head // group for head in own[:: gcd(each, group)]]

    def _head_norm(self, norm: NormSpec | None, heads: Iterable[int]) -> NormSpec | None:
        if norm is None or norm.weight.shape == (norm.width,):  # All heads have the same weights.
            return norm
        runs = _runs(heads, norm.width)
        return replace(norm, weight=self._values(norm.weight, runs), bias=norm.bias and self._values(norm.bias, runs))

    def _evenly(self, matrix: Matrix) -> Matrix:
        """An equal run of each member's outputs. Where they run out, the last one stands in as padding."""
        outputs, each = matrix.outputs, ceildiv(matrix.outputs, self._size)
        own = range(outputs)[self._rank * each :][:each]
        runs = (own, *[range(outputs - 1, outputs)] * (each - len(own)))
        runs = _repeated(runs, (0, outputs)) if matrix.gated else runs
        return self._rows(matrix, runs, matrix.count)

    def _rows(self, matrix: Matrix, runs: Runs, members: int = 1) -> Matrix:
        """The same rows of each of so many members. They keep to the order of the parts."""
        parts, first, height = [], 0, sum(part.rows for part in matrix.parts) // members
        for part in matrix.parts:
            parts.append(replace(part, order=self._picked(part.order, runs, first, first + part.rows)))
            first = (first + part.rows) % height
        return replace(matrix, parts=tuple(parts), split_from=matrix.outputs)

    def _values(self, vector: Vector, runs: Runs) -> Vector:
        return replace(vector, order=self._picked(vector.order, runs, 0, max(run.stop for run in runs)))


def _runs(heads: Iterable[int], size: int, first: int = 0) -> Runs:
    """Where these heads lie, if each takes `size` places from `first` on. Neighbours are joined."""
    runs: list[range] = []
    for start in (first + head * size for head in heads):
        runs.append(range(runs.pop().start if runs and runs[-1].stop == start else start, start + size))
    return tuple(runs)


def _repeated(runs: Runs, offsets: Iterable[int]) -> Runs:
    return tuple(range(offset + run.start, offset + run.stop) for offset in offsets for run in runs)


def _picked(order: Order, runs: Runs, start: int, end: int) -> Order:
    """What the runs take from a tensor that lies, in `order`, from `start` to `end`."""
    places = (place - start for run in runs for place in range(max(run.start, start), min(run.stop, end)))
    return tuple(places if order is None else (order[place] for place in places))
