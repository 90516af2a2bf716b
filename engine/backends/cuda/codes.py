"""Expands a tile of a low-bit matrix, from the layout of `Quantized.packed`."""

import triton
import triton.language as tl


@triton.jit
def expanded(
    codes: tl.tensor,
    scales: tl.tensor,
    start: tl.int32,
    row_bytes: tl.int32,
    FORM: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """float32 [DEPTH, COLUMNS], from depth `start` on. The pointers are [COLUMNS, 1], to each row's first."""
    byte = start * BITS // 8 + tl.arange(0, DEPTH * BITS // 8)[None, :]
    code = tl.load(codes + byte, mask=byte < row_bytes, other=0)
    group = start // GROUP + tl.arange(0, DEPTH // GROUP)[None, :]
    scale = tl.load(scales + group, mask=group * (GROUP * BITS // 8) < row_bytes, other=0.0)[:, :, None]
    if BITS == 4:
        code = tl.interleave(code & 15, code >> 4)
    code = tl.reshape(code, (COLUMNS, DEPTH // GROUP, GROUP))
    if FORM == "int8":
        level = code.to(tl.int8, bitcast=True).to(tl.float32)
    elif FORM == "int4":
        bits = scale.to(tl.int32, bitcast=True)
        level, scale = (code.to(tl.int32) - (bits & 15)).to(tl.float32), (bits & -16).to(tl.float32, bitcast=True)
    else:
        # Moved into a float16's fields, a small float is off only by the difference of the exponents' biases.
        wide, sign = code.to(tl.uint16), (code.to(tl.uint16) >> (BITS - 1)) << 15
        fields = (wide & 0x7F) << 7 if BITS == 8 else (wide & 7) << 9
        level = (sign | fields).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        level *= 256.0 if BITS == 8 else 16384.0
    return tl.trans(tl.reshape(level * scale, (COLUMNS, DEPTH)))
