"""torch's cache of pinned host memory: blocks of a power of two bytes, kept by size once they are freed."""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter, deque
from typing import Any

from torch_fake.cuda.allocator.stats import Stat
from torch_fake.engine.parts.contents import Contents

_OWNED, _ACTIVE = ("allocations", "allocated_bytes"), ("active_requests", "active_bytes")  # a count, and bytes


class PinnedMemory:
    def __init__(self) -> None:
        self._stats = {name: Stat() for name in (*_OWNED, *_ACTIVE)}
        for stat in self._stats.values():
            stat.sibling = Stat()
        self._sizes: dict[weakref.ref[Contents], int] = {}
        self._dead: deque[weakref.ref[Contents]] = deque()
        self._cached: Counter[int] = Counter()
        self._lock = threading.RLock()

    def take(self, owner: Contents, nbytes: int) -> None:
        size = 1 << (nbytes - 1).bit_length()
        with self._lock:
            self._settle()
            if self._cached[size]:
                self._cached[size] -= 1
            else:
                self._count(_OWNED, size)
            self._count(_ACTIVE, size)
            self._sizes[weakref.ref(owner, self._dead.append)] = size

    def empty_cache(self) -> None:
        with self._lock:
            self._settle()
            for size in self._cached.elements():
                self._discount(_OWNED, size)
            self._cached.clear()

    def statistics(self) -> dict[str, Any]:
        """What `torch._C._cuda_hostMemoryStats` returns. No driver call was made, so none has a duration."""
        with self._lock:
            self._settle()
            report: dict[str, Any] = {name: stat.report() for name, stat in self._stats.items()}
        for action, field in (("alloc", "allocated"), ("free", "freed")):
            calls = report[f"num_host_{action}"] = report["allocations"][field]
            report[f"host_{action}_time"] = {"count": calls, **dict.fromkeys(("total", "max", "min", "avg"), math.nan)}
        return report

    def reset_peaks(self) -> None:
        with self._lock:
            self._settle()
            for stat in self._stats.values():
                stat.peak = stat.current

    def reset_accumulated(self) -> None:
        with self._lock:
            self._settle()
            for stat in self._stats.values():
                stat.added_at_reset, stat.current_at_reset = stat.added, stat.current

    def _settle(self) -> None:
        while self._dead:
            size = self._sizes.pop(self._dead.popleft())
            self._discount(_ACTIVE, size)
            self._cached[size] += 1

    def _count(self, names: tuple[str, str], size: int) -> None:
        for name, amount in zip(names, (1, size), strict=True):
            self._stats[name].add(amount)

    def _discount(self, names: tuple[str, str], size: int) -> None:
        for name, amount in zip(names, (1, size), strict=True):
            self._stats[name].current -= amount
