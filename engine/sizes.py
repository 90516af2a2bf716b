"""Whole-number arithmetic on sizes."""


def ceildiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceildiv(size, multiple) * multiple
