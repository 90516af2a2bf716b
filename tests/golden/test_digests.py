"""A change either keeps every bit of every result, or raises the arithmetic version, and so the fingerprint."""

import pytest

from tests.golden.digests import PROCESSORS, computed, stored
from tests.support.processors import can_run


@pytest.mark.parametrize("processor", PROCESSORS)
def test_results_keep_their_bits(processor):
    assert processor in stored(), "record the digests of this arithmetic version: python -m tests.golden.digests"
    if not can_run(PROCESSORS[processor]):
        pytest.skip(f"this processor lacks {processor}")
    assert computed(processor) == stored()[processor]
