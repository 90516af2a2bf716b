"""The two register-level routines: a tile of a matrix product, and a transpose."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.dots import emit_dot, emit_expanded, emit_multipliers
from logitd.engine.backends.cpu.lowering import (
    FEATURES,
    FLOATS,
    I16,
    I64,
    LANES,
    WORDS,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    primitive,
    spread,
)
from logitd.engine.backends.quantization import GROUP

PANEL = 64  # Columns of the right-hand matrix that lie together: it is [steps, PANEL].
TILE_ROWS = 6
GROUP_STEPS = GROUP // 2
# Running sums that fit in registers: 24 of 32 with AVX-512, 12 of 16 with AVX2, and 24 of 32 on Arm.
_VECTORS_IN_REGISTERS = 24 if "avx512f" in FEATURES else 6


class _Product(NamedTuple):
    """c[rows, PANEL] = a @ b, as float32. `a` and `b` both hold floats, or both hold words, whose sums are exact.

    Each output is one running sum in order of steps, so it cannot depend on the rows: 1 to TILE_ROWS.
    """

    a: Any
    a_stride: Any
    b: Any
    steps: Any
    c: Any
    offsets: Any = None  # Row i of `b` starts at `b + offsets[i]`.
    units: Any = None  # Sums of words are multiplied by these, one every `a_stride`,
    adding: Any = None  # and unless this is 0, added to `c`.
    ahead: Any = None  # Memory is prefetched from here meanwhile, one byte for every `period` bytes of `b`.
    period: Any = None

    @property
    def holds_codes(self) -> bool:
        """Whether `b` is whole groups of an int8 panel, which are expanded to words on the way."""
        return bool(self.b.type.pointee == I16)


@primitive(types.void)
def multiply(builder: Any, rows: Any, a: Any, a_stride: Any, b: Any, steps: Any, c: Any) -> None:
    _emit_product(builder, rows[0], _Product(a[0], a_stride[0], b[0], steps[0], c[0]))


@primitive(types.void)
def multiply_gathered(builder: Any, rows: Any, a: Any, a_stride: Any, b: Any, steps: Any, c: Any, offsets: Any) -> None:
    _emit_product(builder, rows[0], _Product(a[0], a_stride[0], b[0], steps[0], c[0], offsets[0]))


@primitive(types.void)
def multiply_weights(
    builder: Any,
    rows: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    steps: Any,
    c: Any,
    units: Any,
    adding: Any,
    ahead: Any,
    period: Any,
) -> None:
    product = _Product(a[0], a_stride[0], b[0], steps[0], c[0], None, units[0], adding[0], ahead[0], period[0])
    _emit_product(builder, rows[0], product)


def _emit_product(builder: Any, rows: Any, product: _Product) -> None:
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, TILE_ROWS + 1):
        switch.add_case(I64(count), case := builder.append_basic_block(f"rows{count}"))
        builder.position_at_end(case)
        vectors = next(width for width in (4, 2, 1) if count * width <= _VECTORS_IN_REGISTERS)
        with cgutils.for_range(builder, I64(PANEL // LANES // vectors)) as part:
            _emit_tile(builder, count, vectors, part.index, product)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(builder: Any, rows: int, vectors: int, part: Any, product: _Product) -> None:
    """One `part` of the columns, `vectors` wide."""
    words = product.a.type.pointee != FLOATS.element

    def at(pointer: Any, index: Any, scale: int, offset: int = 0) -> Any:
        return builder.gep(pointer, [builder.add(builder.mul(index, I64(scale)), I64(offset))])

    a_rows = [at(product.a, product.a_stride, row) for row in range(rows)]
    sums = [
        [cgutils.alloca_once_value(builder, (WORDS if words else FLOATS)(None)) for _ in range(vectors)] for _ in a_rows
    ]
    prefetch = _emit_prefetcher(builder, vectors, part, product) if product.ahead else lambda: None

    def vectors_of(b_row: Any, size: int = LANES) -> list[Any]:
        return [at(b_row, part, vectors * size, v * size) for v in range(vectors)]

    def add(step: Any, columns: Iterable[Any]) -> None:
        for a_row, row in zip(a_rows, sums, strict=True):
            factors = spread(builder, builder.load(at(a_row, step, 1)))
            for running, column in zip(row, columns, strict=True):
                builder.store(
                    (emit_dot if words else emit_fma)(builder, factors, column, builder.load(running)), running
                )

    if product.holds_codes:
        with cgutils.for_range(builder, builder.udiv(product.steps, I64(GROUP_STEPS))) as groups:
            group = at(product.b, groups.index, (1 + GROUP_STEPS) * PANEL)
            multipliers = [emit_multipliers(builder, pointer) for pointer in vectors_of(group)]
            with cgutils.for_range(builder, I64(GROUP_STEPS // 2)) as loop:
                prefetch()
                codes = vectors_of(at(group, loop.index, 2 * PANEL, PANEL), 2 * LANES)
                step = builder.add(builder.mul(groups.index, I64(GROUP_STEPS)), builder.mul(loop.index, I64(2)))
                first, second = zip(*map(partial(emit_expanded, builder), codes, multipliers), strict=True)
                add(step, first)
                add(builder.add(step, I64(1)), second)
    else:
        with cgutils.for_range(builder, product.steps) as loop:
            prefetch()
            start = builder.mul(loop.index, I64(PANEL))
            b_row = at(
                product.b, start if product.offsets is None else builder.load(at(product.offsets, loop.index, 1)), 1
            )
            add(loop.index, [emit_load(builder, pointer) for pointer in vectors_of(b_row)])

    def finish(combine: Callable[[Any, int, Any], Any]) -> None:
        for row, v in itertools.product(range(rows), range(vectors)):
            target, result = at(product.c, part, vectors * LANES, row * PANEL + v * LANES), builder.load(sums[row][v])
            emit_store(builder, target, combine(builder.sitofp(result, FLOATS) if words else result, row, target))

    if not (words and product.units):
        finish(lambda result, *_: result)
        return
    units = [spread(builder, builder.load(at(product.units, product.a_stride, row))) for row in range(rows)]
    with builder.if_else(cgutils.is_null(builder, product.adding)) as (first_block, later):
        with first_block:
            finish(lambda result, row, _: builder.fmul(result, units[row]))
        with later:
            finish(lambda result, row, target: emit_fma(builder, result, units[row], emit_load(builder, target)))


def _emit_prefetcher(builder: Any, vectors: int, part: Any, product: _Product) -> Callable[[], None]:
    """Return what emits one round's share of the prefetching."""
    step_bytes = 4 * vectors * LANES
    rounds = builder.lshr(product.steps, I64(int(product.holds_codes)))
    skipped = builder.mul(builder.udiv(builder.mul(part, rounds), product.period), I64(step_bytes))
    cursor = cgutils.alloca_once_value(
        builder, builder.gep(builder.bitcast(product.ahead, cgutils.voidptr_t), [skipped])
    )
    countdown = cgutils.alloca_once_value(builder, I64(0))

    def emit() -> None:
        with builder.if_then(cgutils.is_null(builder, builder.load(countdown))):
            for offset in range(0, step_bytes, 64):
                emit_prefetch(builder, builder.gep(builder.load(cursor), [I64(offset)]))
            builder.store(builder.gep(builder.load(cursor), [I64(step_bytes)]), cursor)
            builder.store(product.period, countdown)
        builder.store(builder.sub(builder.load(countdown), I64(1)), countdown)

    return emit


def _zip_quarters(first: int) -> list[int]:
    return [quarter + first + lane // 2 + lane % 2 * LANES for quarter in range(0, LANES, 4) for lane in range(4)]


def _every_other_quarter(first: int) -> list[int]:
    return [quarter + lane for quarter in range(first, 2 * LANES, 8) for lane in range(4)]


# Each of these shuffles is one cheap instruction. Two rounds transpose within quarters, and two move the quarters.
_TRANSPOSE_ROUNDS = [
    *((distance, _zip_quarters(0), _zip_quarters(2)) for distance in (2, 1)),
    *((distance, _every_other_quarter(0), _every_other_quarter(4)) for distance in (4, 8)),
]


@primitive(types.void)
def transpose(builder: Any, source: Any, offsets: Any, target: Any) -> None:
    """target[i * PANEL + j] = source[offsets[j] + i], for i and j below LANES."""
    starts = [builder.load(builder.gep(offsets[0], [I64(j)])) for j in range(LANES)]
    rows = [emit_load(builder, builder.gep(source[0], [start])) for start in starts]
    for distance, low, high in _TRANSPOSE_ROUNDS:
        for i in (i for i in range(LANES) if not i & distance):
            pair = rows[i], rows[i + distance]
            rows[i], rows[i + distance] = (builder.shuffle_vector(*pair, WORDS(lanes)) for lanes in (low, high))
    for i, row in enumerate(rows):
        emit_store(builder, builder.gep(target[0], [I64(i * PANEL)]), row)
