import sys

import torch

from torch_fake.engine.cache import table
from torch_fake.engine.parts import values


def test_a_hundred_thousand_shapes_level_off(mode):
    """Counts Python's live allocations at their peaks, so that any table that grows shows, wherever it is."""
    peaks = []
    for part in range(4):
        peak = 0
        for size in range(25_000 * part + 1, 25_000 * (part + 1) + 1):
            torch.empty(size, device="cuda" if size % 50 == 0 else "cpu")
            if size % 250 == 0:
                assert (torch.arange(size) + torch.ones(size))[-1].item() == size
                peak = max(peak, sys.getallocatedblocks())
        peaks.append(peak)
    assert peaks[-1] < peaks[0] * 1.03
    assert mode.cache_info().size <= table.MAX_ENTRIES
    assert len(mode.interned) <= 3 * table.MAX_ENTRIES
    assert values._held.nbytes < 8 << 20
