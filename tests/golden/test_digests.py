"""A change either keeps every bit of every result, or raises the arithmetic version, and so the fingerprint."""

import pytest

from logitd.engine.backends.cpu.lowering import HAS_FMA
from tests.golden.digests import computed, stored
from tests.support.arm import can_emulate, emulated_python
from tests.support.processors import AVX2, AVX512_VNNI, AVX512_WITHOUT_VNNI, AVX_FMA, AVX_VNNI, ZEN_5, can_run

OTHERS = (AVX_VNNI, AVX512_WITHOUT_VNNI, AVX512_VNNI, ZEN_5)


@pytest.mark.parametrize(
    "processor",
    [None, AVX_FMA, AVX2, *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)],
    ids=lambda processor: processor[0] if processor else "this one",
)
def test_results_keep_their_bits(processor):
    assert stored(), "record the digests of this arithmetic version: python -m tests.golden.digests"
    if not (can_run(processor) if processor else HAS_FMA):
        pytest.skip("this processor lacks some of the instructions")
    assert computed(processor) == stored()


@pytest.mark.slow
@pytest.mark.parametrize(
    "processor", [None, AVX_FMA, AVX2], ids=lambda processor: processor[0] if processor else "this one"
)
def test_the_other_families_keep_their_bits(processor):
    if not (can_run(processor) if processor else HAS_FMA):
        pytest.skip("this processor lacks some of the instructions")
    assert computed(processor, families=True) == stored(families=True)


@pytest.mark.slow
@pytest.mark.skipif(not can_emulate(), reason="it needs qemu-user-static and mmdebstrap")
def test_arm_gives_the_same_bits():
    assert computed(python=emulated_python()) == stored()
