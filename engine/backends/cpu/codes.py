"""Turns low-bit codes into the 16-bit whole numbers that a product reads.

Each half of a word holds the codes of several steps, the first at the top. A code's level is brought to the top of a
16-bit number, and the high half of its product with the group's multiplier is the weight. An INT4 multiplier's last
four bits are also the group's zero point.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from logitd.engine.backends.cpu.dots import SHORTS, emit_scaled
from logitd.engine.backends.cpu.lowering import I16, I32, I64, WORDS, call, emit_load, primitive
from logitd.engine.backends.cpu.operations import ELEMENTS
from logitd.engine.backends.quantization import FLOAT4, FLOAT8, INT4, INT8, Form, Quantized

# A panel's type tells a kernel its form. All four are bytes.
DTYPES = {INT8: torch.int8, FLOAT8: torch.float8_e4m3fn, INT4: torch.uint8, FLOAT4: torch.float4_e2m1fn_x2}
_FORMS = {ELEMENTS[dtype]: form for form, dtype in DTYPES.items()}
_LEVEL_AT_TOP = {INT8: 128, FLOAT8: 512, INT4: 16, FLOAT4: 8}  # The one that would become 2 ** 15.


def form_of(pointer: tuple[Any, Any]) -> Form | None:
    return _FORMS.get(pointer[1].dtype)


@primitive(types.int64)
def code_bits(builder: Any, panel: Any) -> Any:
    """0 unless the panel holds codes. Like the next two, it is known at compile time."""
    return I64(form.bits if (form := form_of(panel)) else 0)


@primitive(types.int64)
def group_size(builder: Any, panel: Any) -> Any:
    return I64((form_of(panel) or INT8).group)


@primitive(types.int64)
def zero_mask(builder: Any, panel: Any) -> Any:
    return I64(15 if form_of(panel) is INT4 else 0)


def codes_and_spans(matrix: Quantized) -> tuple[Tensor, Tensor]:
    """A group's span is the value that 2 ** 15 stands for, once a level is at the top."""
    codes, spans = matrix.codes, matrix.scales * _LEVEL_AT_TOP[matrix.form]
    if matrix.form is FLOAT8:  # Raise each group's exponents until one is the highest, or small levels would be lost.
        levels = codes.view(torch.float8_e4m3fn).float()
        raised = (1 << (0x7E - (codes & 0x7F).amax(2).int() >> 3)).float()
        codes, spans = (levels * raised[:, :, None]).to(torch.float8_e4m3fn).view(torch.uint8), spans / raised
    # An empty group's scale can be anything, and a large one would cost the rest of its row their precision.
    return codes, spans * (codes != matrix.zeros[:, :, None]).any(2)


def emit_multipliers(builder: Any, pointer: Any) -> Any:
    """Load LANES columns' 16-bit multipliers, each for both halves of a word."""
    each = emit_load(builder, builder.bitcast(pointer, I16.as_pointer()))
    return builder.shuffle_vector(each, each, ir.VectorType(I32, SHORTS.count)([n // 2 for n in range(SHORTS.count)]))


def emit_expanded(builder: Any, form: Form, pointer: Any, multipliers: Any, step: int) -> Any:
    """The words of one of the steps whose codes the vector at `pointer` holds."""
    codes = builder.bitcast(emit_load(builder, builder.bitcast(pointer, I32.as_pointer())), SHORTS)
    levels = _emit_levels(builder, form, builder.shl(codes, _all(step * form.bits)), multipliers)
    return builder.bitcast(emit_scaled(builder, levels, multipliers), WORDS)


def _all(number: int) -> Any:
    return SHORTS([number] * SHORTS.count)


def _emit_levels(builder: Any, form: Form, code: Any, multipliers: Any) -> Any:
    """`code` is at the top, with others below it."""

    def field(value: Any, down: int, mask: int) -> Any:
        moved = builder.lshr(value, _all(down)) if down >= 0 else builder.shl(value, _all(-down))
        return builder.and_(moved, _all(mask))

    if form is INT8:
        return field(code, 0, -0x100)
    if form is INT4:
        return builder.sub(field(code, 1, 0x7800), field(multipliers, -11, 0x7800))
    if form is FLOAT8:  # The leading 1 and three bits, shifted down by the exponent. Subnormals vanish.
        size = builder.lshr(builder.or_(field(code, -3, 0x3800), _all(0x4000)), field(builder.not_(code), 11, 15))
    else:  # In halves, the levels are 0, 1, 2, 3, 4, 6, 8 and 12.
        size = field(code, 1, 0x3800)
        past_4, past_6 = (call(builder, "llvm.usub.sat.v32i16", SHORTS, size, _all(n << 11)) for n in (4, 6))
        size = builder.add(builder.add(size, past_4), builder.add(past_6, past_6))
    return builder.select(builder.icmp_signed("<", code, _all(0)), builder.neg(size), size)
