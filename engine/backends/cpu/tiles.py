"""The two register-level routines: a tile of a matrix product, and a transpose."""

from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.lowering import (
    BFLOAT16,
    FEATURES,
    FLOATS,
    I32,
    I64,
    LANES,
    WORDS,
    call,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    primitive,
    spread,
)

PANEL = 64  # Columns of the right-hand matrix that lie together: it is [depth, PANEL].
TILE_ROWS = 6
HAS_BFLOAT16_DOT = "avx512bf16" in FEATURES
HAS_WHOLE_DOT = "avx512vnni" in FEATURES
# Running sums that fit in registers: 24 of 32 with AVX-512, 12 of 16 with AVX2, and 24 of 32 on Arm.
_VECTORS_IN_REGISTERS = 24 if "avx512f" in FEATURES else 6


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


@primitive(types.void)
def multiply(builder: Any, rows: Any, *operands: Any) -> None:
    """multiply(rows, a, a_stride, b, depth, c[, offsets | ahead, period]): c[rows, PANEL] = a @ b, as float32.

    Each output is one running sum in order of depth, so it cannot depend on `rows`, which is 1 to TILE_ROWS.
    With `offsets`, row i of `b` starts at `b + offsets[i]`.
    With `ahead`, memory is prefetched from there meanwhile, one byte for every `period` bytes of `b`.
    When `a` is bfloat16 the processor's dot instruction is used, and `b` is [depth / 2, PANEL, 2].
    When both are int32, each element is a pair of 16-bit whole numbers, and the sums are exact.
    """
    done = builder.append_basic_block("done")
    switch = builder.switch(rows[0], done)
    for count in range(1, TILE_ROWS + 1):
        switch.add_case(I64(count), case := builder.append_basic_block(f"rows{count}"))
        builder.position_at_end(case)
        vectors = next(width for width in (4, 2, 1) if count * width <= _VECTORS_IN_REGISTERS)
        with cgutils.for_range(builder, I64(PANEL // LANES // vectors)) as part:
            _emit_tile(builder, count, vectors, part.index, *operands)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(builder: Any, rows: int, vectors: int, part: Any, *operands: Any) -> None:
    (a, a_stride, b, depth, c, *extras), kinds = zip(*operands, strict=True)
    offsets, ahead = (extras[0], None) if len(extras) == 1 else (None, extras)
    paired, whole = kinds[0].dtype == BFLOAT16, kinds[0].dtype == types.int32
    add = _emit_bfloat_dot if paired else _emit_whole_dot if whole else emit_fma
    steps = builder.lshr(depth, I64(1)) if paired else depth

    def at(pointer: Any, index: Any, scale: int, offset: int = 0) -> Any:
        return builder.gep(pointer, [builder.add(builder.mul(index, I64(scale)), I64(offset))])

    b = at(builder.bitcast(b, I32.as_pointer()) if paired else b, part, vectors * LANES)
    a_rows = [at(a, a_stride, row) for row in range(rows)]
    outputs = [[at(c, part, vectors * LANES, row * PANEL + v * LANES) for v in range(vectors)] for row in range(rows)]
    sums = [[cgutils.alloca_once_value(builder, (WORDS if whole else FLOATS)(None)) for _ in row] for row in outputs]

    def step(index: Any, lone: bool = False) -> None:
        b_row = at(b, index, PANEL) if offsets is None else at(b, builder.load(at(offsets, index, 1)), 1)
        element = None if paired else kinds[2].dtype
        columns = [emit_load(builder, builder.gep(b_row, [I64(v * LANES)]), element) for v in range(vectors)]
        for a_row, row in zip(a_rows, sums, strict=True):
            place = at(a_row, index, 2 if paired else 1)
            if lone:
                factor = builder.zext(builder.load(place), I32)
            else:
                factor = builder.load(builder.bitcast(place, I32.as_pointer()) if paired else place, align=2)
            factors = spread(builder, factor)
            for running, column in zip(row, columns, strict=True):
                builder.store(add(builder, factors, column, builder.load(running)), running)

    if ahead:
        step_bytes = vectors * LANES * (4 if paired else kinds[2].dtype.bitwidth // 8)
        start, period = builder.bitcast(ahead[0], cgutils.voidptr_t), ahead[1]
        cursor = cgutils.alloca_once_value(
            builder, at(start, builder.udiv(builder.mul(part, steps), period), step_bytes)
        )
        countdown = cgutils.alloca_once_value(builder, I64(0))
    with cgutils.for_range(builder, steps) as loop:
        if ahead:
            with builder.if_then(cgutils.is_null(builder, builder.load(countdown))):
                for offset in range(0, step_bytes, 64):
                    emit_prefetch(builder, builder.gep(builder.load(cursor), [I64(offset)]))
                builder.store(builder.gep(builder.load(cursor), [I64(step_bytes)]), cursor)
                builder.store(period, countdown)
            builder.store(builder.sub(builder.load(countdown), I64(1)), countdown)
        step(loop.index)
    if paired:
        with builder.if_then(builder.trunc(depth, ir.IntType(1))):
            step(steps, lone=True)
    for output, running in zip(chain(*outputs), chain(*sums), strict=True):
        result = builder.load(running)
        emit_store(builder, output, types.float32, builder.sitofp(result, FLOATS) if whole else result)


def _emit_whole_dot(builder: Any, a: Any, b: Any, running: Any) -> Any:
    return call(builder, "llvm.x86.avx512.vpdpwssd.512", WORDS, running, a, b)


def _emit_bfloat_dot(builder: Any, a: Any, b: Any, running: Any) -> Any:
    a, b = builder.bitcast(a, _PAIRS), builder.bitcast(b, _PAIRS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, running, a, b)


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
    """target[i * PANEL + j] = source[offsets[j] + i], for i and j below LANES. 16-bit floats are widened."""
    starts = [builder.load(builder.gep(offsets[0], [I64(j)])) for j in range(LANES)]
    rows = [emit_load(builder, builder.gep(source[0], [start]), source[1].dtype) for start in starts]
    for distance, low, high in _TRANSPOSE_ROUNDS:
        for i in (i for i in range(LANES) if not i & distance):
            pair = rows[i], rows[i + distance]
            rows[i], rows[i + distance] = (builder.shuffle_vector(*pair, WORDS(lanes)) for lanes in (low, high))
    for i, row in enumerate(rows):
        emit_store(builder, builder.gep(target[0], [I64(i * PANEL)]), types.float32, row)
