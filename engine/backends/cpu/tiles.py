"""The innermost loops: a tile of a matrix product, whose sums stay in registers, and a transpose."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.codes import emit_expanded, emit_multipliers, form_of
from logitd.engine.backends.cpu.dots import emit_add_halves, emit_dot
from logitd.engine.backends.cpu.lowering import (
    FEATURES,
    FLOATS,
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
from logitd.engine.backends.quantization import Form

PANEL = 64  # Columns of the right-hand matrix that lie together: it is [steps, PANEL].
TILE_ROWS, WINOGRAD_ROWS = 6, 5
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
    units: Any = None  # Sums of words are multiplied by these, one every `a_stride`,
    adding: Any = None  # and unless this is 0, added to `c`.
    ahead: Any = None  # Memory is prefetched from here meanwhile, one byte for every `period` bytes of `b`.
    period: Any = None
    row_terms: Any = None  # One every `a_stride`. These two ask for Winograd's form.
    column_terms: Any = None
    offsets: Any = None  # Row i of `b` starts at `b + offsets[i]`.
    form: Form | None = None  # `b` is whole groups of a low-bit panel, which are expanded to words on the way.


@primitive(types.void)
def multiply(builder: Any, rows: Any, *arguments: Any) -> None:
    """The arguments are the first of `_Product`'s fields, in order."""
    product = _Product(*(value for value, _ in arguments))._replace(form=form_of(arguments[2]))
    if not product.row_terms or product.a.type.pointee != FLOATS.element:  # Floats never take Winograd's form.
        _emit_product(builder, rows[0], product)


@primitive(types.void)
def multiply_gathered(builder: Any, rows: Any, a: Any, a_stride: Any, b: Any, steps: Any, c: Any, offsets: Any) -> None:
    _emit_product(builder, rows[0], _Product(a[0], a_stride[0], b[0], steps[0], c[0], offsets=offsets[0]))


def _emit_product(builder: Any, rows: Any, product: _Product) -> None:
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, (WINOGRAD_ROWS if product.row_terms else TILE_ROWS) + 1):
        switch.add_case(I64(count), case := builder.append_basic_block(f"rows{count}"))
        builder.position_at_end(case)
        vectors = next(width for width in (4, 2, 1) if count * width <= _VECTORS_IN_REGISTERS)
        with cgutils.for_range(builder, I64(PANEL // LANES // vectors)) as part:
            _Tile(builder, product, count, vectors, part.index).emit()
        builder.branch(done)
    builder.position_at_end(done)


class _Tile:
    """Emits the code for one `part` of the columns, `vectors` wide."""

    def __init__(self, builder: Any, product: _Product, rows: int, vectors: int, part: Any) -> None:
        self._builder, self._product, self._vectors, self._part = builder, product, vectors, part
        self._words = product.a.type.pointee != FLOATS.element
        self._a_rows = [self._at(product.a, product.a_stride, row) for row in range(rows)]
        zero = (WORDS if self._words else FLOATS)(None)
        self._sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in range(rows)]

    def emit(self) -> None:
        if self._product.form:
            self._sum_codes(self._product.form)
        elif self._product.row_terms:
            self._sum_winograd()
        else:
            self._sum_plainly()
        self._finish()

    def _sum_plainly(self) -> None:
        builder, product, prefetch = self._builder, self._product, self._prefetcher(1, 1)
        with cgutils.for_range(builder, product.steps) as loop:
            prefetch()
            start = builder.mul(loop.index, I64(PANEL))
            if product.offsets is not None:
                start = builder.load(self._at(product.offsets, loop.index, 1))
            self._add_step(loop.index, self._load_row(self._at(product.b, start, 1)))

    def _sum_codes(self, form: Form) -> None:
        builder, product, group_steps, word_steps = self._builder, self._product, form.group // 2, 16 // form.bits
        words, prefetch = group_steps // word_steps, self._prefetcher(word_steps, 1)
        with cgutils.for_range(builder, builder.udiv(product.steps, I64(group_steps))) as groups:
            group = self._at(product.b, groups.index, (2 + 4 * words) * PANEL)
            multipliers = [emit_multipliers(builder, pointer) for pointer in self._vectors_of(group, 2 * LANES)]
            with cgutils.for_range(builder, I64(words)) as loop:
                prefetch()
                codes = self._vectors_of(self._at(group, loop.index, 4 * PANEL, 2 * PANEL), 4 * LANES)
                first = builder.add(
                    builder.mul(groups.index, I64(group_steps)), builder.mul(loop.index, I64(word_steps))
                )
                for step in range(word_steps):
                    columns = [
                        emit_expanded(builder, form, *each, step) for each in zip(codes, multipliers, strict=True)
                    ]
                    self._add_step(builder.add(first, I64(step)), columns)

    def _sum_winograd(self) -> None:
        builder, product, prefetch = self._builder, self._product, self._prefetcher(2, 2)
        column_terms = self._load_row(product.column_terms)
        for index, row in enumerate(self._sums):
            row_term = self._spread(product.row_terms, product.a_stride, index)
            for running, column_term in zip(row, column_terms, strict=True):
                builder.store(builder.neg(builder.add(row_term, column_term)), running)
        with cgutils.for_range(builder, builder.lshr(product.steps, I64(1))) as loop:
            prefetch()
            b_even, b_odd = (self._load_row(self._at(product.b, loop.index, 2 * PANEL, start)) for start in (0, PANEL))
            for a_row, row in zip(self._a_rows, self._sums, strict=True):
                a_even, a_odd = (self._spread(a_row, loop.index, 2, step) for step in (0, 1))
                for running, even, odd in zip(row, b_even, b_odd, strict=True):
                    self._add(running, emit_add_halves(builder, a_even, odd), emit_add_halves(builder, a_odd, even))

    def _finish(self) -> None:
        builder, product, rows = self._builder, self._product, range(len(self._sums))

        def store(combine: Callable[[Any, int, Any], Any]) -> None:
            for row, v in itertools.product(rows, range(self._vectors)):
                target = self._at(product.c, self._part, self._vectors * LANES, row * PANEL + v * LANES)
                result = builder.load(self._sums[row][v])
                emit_store(
                    builder, target, combine(builder.sitofp(result, FLOATS) if self._words else result, row, target)
                )

        if not (self._words and product.units):
            store(lambda result, *_: result)
            return
        units = [self._spread(product.units, product.a_stride, row) for row in rows]
        with builder.if_else(cgutils.is_null(builder, product.adding)) as (first_block, later):
            with first_block:
                store(lambda result, row, _: builder.fmul(result, units[row]))
            with later:
                store(lambda result, row, target: emit_fma(builder, result, units[row], emit_load(builder, target)))

    def _add_step(self, step: Any, columns: list[Any]) -> None:
        for a_row, row in zip(self._a_rows, self._sums, strict=True):
            factors = self._spread(a_row, step, 1)
            for running, column in zip(row, columns, strict=True):
                self._add(running, factors, column)

    def _add(self, running: Any, a: Any, b: Any) -> None:
        builder = self._builder
        builder.store((emit_dot if self._words else emit_fma)(builder, a, b, builder.load(running)), running)

    def _prefetcher(self, round_steps: int, round_rows: int) -> Callable[[], None]:
        """Return what emits one round's share of the prefetching. A round reads this many rows of `b`."""
        builder, product, size = self._builder, self._product, 4 * round_rows * self._vectors * LANES
        if not product.ahead:
            return lambda: None
        rounds_before = builder.mul(self._part, builder.udiv(product.steps, I64(round_steps)))
        start = builder.bitcast(product.ahead, cgutils.voidptr_t)
        cursor = cgutils.alloca_once_value(builder, self._at(start, builder.udiv(rounds_before, product.period), size))
        countdown = cgutils.alloca_once_value(builder, I64(0))

        def emit() -> None:
            with builder.if_then(cgutils.is_null(builder, builder.load(countdown))):
                for offset in range(0, size, 64):
                    emit_prefetch(builder, builder.gep(builder.load(cursor), [I64(offset)]))
                builder.store(builder.gep(builder.load(cursor), [I64(size)]), cursor)
                builder.store(product.period, countdown)
            builder.store(builder.sub(builder.load(countdown), I64(1)), countdown)

        return emit

    def _at(self, pointer: Any, index: Any, scale: int, offset: int = 0) -> Any:
        return self._builder.gep(pointer, [self._builder.add(self._builder.mul(index, I64(scale)), I64(offset))])

    def _spread(self, pointer: Any, index: Any, scale: int, offset: int = 0) -> Any:
        return spread(self._builder, self._builder.load(self._at(pointer, index, scale, offset)))

    def _vectors_of(self, b_row: Any, size: int) -> list[Any]:
        return [self._at(b_row, self._part, self._vectors * size, v * size) for v in range(self._vectors)]

    def _load_row(self, b_row: Any) -> list[Any]:
        return [emit_load(self._builder, pointer) for pointer in self._vectors_of(b_row, LANES)]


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
