"""Kernels on rows of logits: their statistics, penalties, bans, and drawing from them. A task is one row."""

import math
from typing import NamedTuple

import numpy as np

from logitd.engine.backends.cpu.lowering import LANES, inlined, shared
from logitd.engine.backends.cpu.ranking import STRIDE, best, between, count_above, id_of, work_floats
from logitd.engine.backends.cpu.vectors import (
    LOG2_E,
    Pointer,
    bits_of,
    exp2,
    flags_of,
    fma,
    largest,
    load,
    load_part,
    log,
    maximum,
    retype,
    single,
    splat,
    store,
    store_part,
    total,
    where,
)

_LARGEST = float(np.finfo(np.float32).max)
_BISECTIONS = 6  # Each halves the range of logits that top_p must sort.


class Scratch(NamedTuple):
    """Where each part of a worker's memory starts, in float32s. A padded copy of the row comes first."""

    weights: int  # Also the padded width.
    work: int
    end: int


@inlined
def scratch_layout(width: int) -> Scratch:
    padded = (width + STRIDE - 1) // STRIDE * STRIDE
    return Scratch(padded, 2 * padded, 2 * padded + work_floats(padded))


def summarize(
    task: int,
    row: Pointer,
    logits: Pointer,
    targets: Pointer,
    statistics: Pointer,
    ranks: Pointer,
    top_ids: Pointer,
    top_logits: Pointer,
    rows: int,
    width: int,
    k: int,
    entropy: int,
) -> None:
    """`statistics` is [4, rows]: the peak, the log of the sum, the entropy and the target's logit."""
    at = scratch_layout(width)
    padded, weights, work = at.weights, row + at.weights, row + at.work
    peak = _stage(logits + task * width, row, width, padded)
    _weigh(row, weights, padded, peak, 1.0)
    mass = _mass(row, weights, padded, -np.inf, retype(work, np.float64))
    statistics[task], statistics[rows + task] = peak, log(mass)

    moment = 0.0
    for start in range(0, padded if entropy else 0, STRIDE // 4):
        part = splat(0.0)
        for index in range(start, start + STRIDE // 4, LANES):
            part = fma(load(weights + index), maximum(load(row + index) - peak, -100.0), part)
        moment += total(part)
    statistics[2 * rows + task] = log(mass) - moment / mass

    target = targets[task] if targets[task] >= 0 else _first(row, width, peak)
    logit = statistics[3 * rows + task] = row[target]
    # Before the target a tie outranks it, and after it a tie does not.
    split = target // (2 * LANES) * (2 * LANES)
    above = count_above(row, split, logit, True) + count_above(row + split, padded - split, logit, False)
    for index in range(split, target):
        above += row[index] == logit
    ranks[task] = above + 1

    if k:
        entries = best(row, width, padded, k, work)
        for place in range(k):
            token = top_ids[task * k + place] = id_of(entries[place])
            top_logits[task * k + place] = row[token]


def sample(
    task: int,
    row: Pointer,
    logits: Pointer,
    temperatures: Pointer,
    min_ps: Pointer,
    top_ks: Pointer,
    top_ps: Pointer,
    uniforms: Pointer,
    token_ids: Pointer,
    cutoffs: Pointer,
    width: int,
) -> None:
    at = scratch_layout(width)
    padded, weights, work = at.weights, row + at.weights, row + at.work
    peak, temperature = _stage(logits + task * width, row, width, padded), np.float64(temperatures[task])
    token_ids[task], cutoffs[task] = _first(row, width, peak), np.nan if math.isnan(peak) else -np.inf
    if temperature == 0 or math.isnan(peak):
        return
    _weigh(row, weights, padded, peak, min(1.0 / temperature, 1e38))
    cutoff = single(peak + temperature * log(float(min_ps[task])) if min_ps[task] > 0 else -np.inf)
    if 0 < top_ks[task] < width:
        cutoff = max(cutoff, row[id_of(best(row, width, padded, int(top_ks[task]), work)[top_ks[task] - 1])])
    masses = retype(work, np.float64)  # Per STRIDE ids.
    mass = _mass(row, weights, padded, cutoff, masses)
    if top_ps[task] < 1:
        # All the tokens below this floor together weigh less than what top_p leaves out.
        floor = single(peak + temperature * log((1.0 - top_ps[task]) * mass / width / 2))
        cutoff = _nucleus(row, weights, width, padded, max(cutoff, floor), peak, top_ps[task] * mass, work)
        mass = _mass(row, weights, padded, cutoff, masses)
    cutoffs[task] = cutoff

    # Where rounding lets the goal slip past the end, the last kept token is drawn.
    goal, block, within = uniforms[task] * mass, 0, 0.0
    for index in range(padded // STRIDE):
        if masses[index] > 0 and goal >= 0:
            block, within = index, goal
        goal -= masses[index]
    for index in range(block * STRIDE, min(width, (block + 1) * STRIDE)):
        if row[index] >= cutoff and weights[index] > 0:
            token_ids[task] = index
            within -= weights[index]
            if within < 0:
                break


@inlined
def _edited(before: float, after: float) -> float:
    return min(max(after, single(-_LARGEST)), single(_LARGEST)) if before < np.inf else before


def penalize(
    task: int,
    scratch: Pointer,
    logits: Pointer,
    width: int,
    seats: Pointer,
    frequency: Pointer,
    presence: Pointer,
    repetition: Pointer,
    prompt_length: Pointer,
    length: Pointer,
    tokens: Pointer,
    slot_table: Pointer,
    table_stride: int,
) -> None:
    """The scratch memory holds a count for each id, and only those of the row's tokens are touched."""
    row, slots, counts = logits + task * width, slot_table + seats[task] * table_stride, retype(scratch, np.int32)
    end, divisor = length[task], repetition[task]
    reply = prompt_length[task] if frequency[task] != 0 or presence[task] != 0 else end
    first = 0 if divisor != 1 else reply
    for position in range(first, end):
        counts[tokens[slots[position]]] = 0
    for position in range(reply, end):
        counts[tokens[slots[position]]] += 1
    for position in range(first, end):
        token = tokens[slots[position]]
        logit, count = row[token], counts[token]
        if count >= 0 and divisor != 1:
            logit = _edited(logit, logit / divisor if logit > 0 else logit * divisor)
        if count > 0:
            logit = _edited(logit, logit - single(frequency[task] * count + presence[task]))
        row[token], counts[token] = logit, -1  # Its later occurrences change nothing.


def ban(task: int, _: Pointer, logits: Pointer, bits: Pointer, width: int) -> None:
    row, row_bits = logits + task * width, bits + task * ((width + 7) // 8)
    for index in range(0, width, LANES):
        left = width - index
        banned = flags_of(row_bits[index // 8] | (row_bits[index // 8 + 1] if left > 8 else 0) << 8)
        store_part(row + index, where(banned, -np.inf, load_part(row + index, left)), left)


@inlined
def _nucleus(
    row: Pointer, weights: Pointer, width: int, padded: int, low: float, peak: float, goal: float, work: Pointer
) -> float:
    """The largest logit, from `low` up, at and above which the weights reach `goal`."""
    high, above = single(np.inf), 0.0
    for _ in range(_BISECTIONS):
        middle = single(0.5 * low + 0.5 * min(high, peak))
        mass = _mass(row, weights, padded, middle, retype(work, np.float64))
        if mass >= goal:
            low = middle
        else:
            high, above = middle, mass
    entries, count = between(row, width, padded, low, high, width, work)
    for place in range(count):
        above += weights[id_of(entries[place])]
        if above >= goal:
            low = row[id_of(entries[place])]
            break
    return low


@inlined
def _stage(logits: Pointer, row: Pointer, width: int, padded: int) -> float:
    """Copy the logits to a padded row, and return their peak; NaN if any is NaN or +inf."""
    whole = width // (2 * LANES) * (2 * LANES)
    even = odd = splat(-np.inf)
    poison = splat(0.0)
    for index in range(0, whole, 2 * LANES):
        low, high = load(logits + index), load(logits + (index + LANES))
        store(row + index, low)
        store(row + (index + LANES), high)
        even, odd = maximum(low, even), maximum(high, odd)
        poison = poison + (maximum(0.0, low) * 0.0 + maximum(0.0, high) * 0.0)
    peak: float = largest(maximum(even, odd))
    sound = total(poison) == 0
    for index in range(whole, padded):
        row[index] = logits[index] if index < width else -np.inf
        peak = row[index] if row[index] > peak else peak
        sound &= row[index] < np.inf
    return peak if sound else single(np.nan)


@inlined
def _first(row: Pointer, width: int, value: float) -> int:
    for index in range(0, width, LANES):
        for lane in range(min(LANES, width - index) if bits_of(load(row + index) == value) else 0):
            if row[index + lane] == value:
                return index + lane
    return 0


@inlined
def _weigh(row: Pointer, weights: Pointer, padded: int, peak: float, coldness: float) -> None:
    for index in range(0, padded, LANES):
        store(weights + index, exp2((load(row + index) - peak) * (coldness * LOG2_E)))


@shared
def _mass(row: Pointer, weights: Pointer, padded: int, cutoff: float, masses: Pointer) -> float:
    """Sum the weights whose logits reach the cutoff. Short float32 runs are added in float64, to keep the tail."""
    mass = 0.0
    for block in range(padded // STRIDE):
        part = 0.0
        for start in range(block * STRIDE, (block + 1) * STRIDE, STRIDE // 4):
            run = splat(0.0)
            for index in range(start, start + STRIDE // 4, LANES):
                run = run + where(load(row + index) < cutoff, 0.0, load(weights + index))
            part += total(run)
        masses[block] = part
        mass += part
    return mass
