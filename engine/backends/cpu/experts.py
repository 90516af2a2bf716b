"""Routes rows to experts, sorts them for the grouped matmul, and sums the results."""

import numpy as np

from logitd.engine.backends.cpu.activations import times_sigmoid
from logitd.engine.backends.cpu.dense import ROWS_PER_TASK
from logitd.engine.backends.cpu.integers import holds_integers
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.products import round_row
from logitd.engine.backends.cpu.vectors import (
    LOG2_E,
    Pointer,
    exp2,
    fma,
    load_part,
    retype,
    splat,
    store_part,
)


@inlined
def route_scratch(count: int, groups: int) -> tuple[int, int, int]:
    """The scores come first. Return where the experts' merits start, where the groups' do, and the end."""
    return count, 2 * count, 2 * count + groups


@inlined
def _best(values: Pointer, count: int) -> int:
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    return best


@inlined
def _score(logits: Pointer, scores: Pointer, count: int, sigmoid: int) -> None:
    peak, whole = logits[_best(logits, count)], 0.0
    for index in range(0, count, LANES):
        x = load_part(logits + index, count - index)
        score = times_sigmoid(splat(1.0), x) if sigmoid else exp2((x - peak) * LOG2_E)
        store_part(scores + index, fma(x, 0.0, score), count - index)
    if not sigmoid:
        for index in range(count):
            whole += scores[index]
        for index in range(count):
            scores[index] /= whole


@inlined
def _drop_groups(merits: Pointer, worths: Pointer, groups: int, size: int, kept: int) -> None:
    for group in range(groups):
        first = second = -np.inf
        for index in range(group * size, (group + 1) * size):
            first, second = max(first, merits[index]), max(second, min(first, merits[index]))
        worths[group] = first + second
    for _ in range(kept):
        worths[_best(worths, groups)] = -np.inf
    for index in range(groups * size):
        if worths[index // size] > -np.inf:
            merits[index] = -np.inf


def route(
    task: int,
    scores: Pointer,
    logits: Pointer,
    bias: Pointer,
    expert_scales: Pointer,
    chosen: Pointer,
    shares: Pointer,
    rows: int,
    count: int,
    picks: int,
    groups: int,
    kept_groups: int,
    sigmoid: int,
    biased: int,
    normalized: int,
    scaled: int,
    least_total: float,
    scale: float,
) -> None:
    at = route_scratch(count, groups)
    merits = scores + at[0]
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        _score(logits + row * count, scores, count, sigmoid)
        for index in range(count):
            merits[index] = scores[index] + bias[index] if biased else scores[index]
        if kept_groups < groups:
            _drop_groups(merits, scores + at[1], groups, count // groups, kept_groups)
        whole = 0.0
        for pick in range(row * picks, (row + 1) * picks):
            expert = chosen[pick] = _best(merits, count)
            merits[expert] = -np.inf
            whole += scores[expert]
        factor = scale / (least_total if whole < least_total else whole) if normalized else scale
        for pick in range(row * picks, (row + 1) * picks):
            shares[pick] = scores[chosen[pick]] * factor * (expert_scales[chosen[pick]] if scaled else 1.0)


def group(
    _: int, scratch: Pointer, chosen: Pointer, order: Pointer, starts: Pointer, products: int, matrices: int
) -> None:
    places = retype(scratch, np.int32)
    for matrix in range(matrices + 1):
        starts[matrix] = 0
    for product in range(products):
        starts[chosen[product] + 1] += 1
    for matrix in range(matrices):
        places[matrix] = starts[matrix]
        starts[matrix + 1] += starts[matrix]
    for product in range(products):
        order[places[chosen[product]]] = product
        places[chosen[product]] += 1


def list_blocks(
    _: int, __: Pointer, starts: Pointer, blocks: Pointer, matrices: int, block_rows: int, block_count: int
) -> None:
    """Cut each matrix's rows into even blocks. `blocks` is [block_count + 1, 3]: matrix, first row and row count."""
    block = 0
    for matrix in range(matrices):
        rows = starts[matrix + 1] - starts[matrix]
        parts = (rows + block_rows - 1) // block_rows
        for part in range(parts):
            first, end = rows * part // parts, rows * (part + 1) // parts
            blocks[3 * block], blocks[3 * block + 1], blocks[3 * block + 2] = (
                matrix,
                starts[matrix] + first,
                end - first,
            )
            block += 1
    for index in range(3 * block, 3 * (block_count + 1)):
        blocks[index] = 0


def gather_inputs(
    task: int,
    _: Pointer,
    x: Pointer,
    order: Pointer,
    inputs: Pointer,
    rows: int,
    repeats: int,
    depth: int,
    steps: int,
    block_steps: int,
    stride: int,
    limit: float,
) -> None:
    """Lay each product's row out as the matmul reads it, in the order of their matrices."""
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        source, target = x + order[row] // repeats * depth, inputs + row * stride
        if holds_integers(inputs):
            round_row(source, target, depth, steps, block_steps, limit)
        else:
            for index in range(0, depth, LANES):
                store_part(target + index, load_part(source + index, depth - index), depth - index)


def mix(
    task: int,
    _: Pointer,
    results: Pointer,
    shares: Pointer,
    out: Pointer,
    rows: int,
    width: int,
    picks: int,
    accumulate: int,
) -> None:
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        for index in range(0, width, LANES):
            left, target, value = width - index, out + (row * width + index), splat(0.0)
            for pick in range(row * picks, (row + 1) * picks):
                value = fma(load_part(results + (pick * width + index), left), shares[pick], value)
            store_part(target, value + load_part(target, left) if accumulate else value, left)
