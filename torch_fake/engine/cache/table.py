"""The bounded table from keys to plans."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_fake.engine.arguments import Args, Kwargs

Plan = Callable[[Args, Kwargs], Any]
Key = tuple[Any, ...]

MAX_ENTRIES = 16_384
_KEY_ITEMS_PER_ENTRY = 16  # a foreach call over a thousand tensors counts as many entries


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    bypasses: dict[str, int]
    size: int


def _weight(key: Key) -> int:
    return 1 + len(key) // _KEY_ITEMS_PER_ENTRY


class DispatchCache:
    __slots__ = ("_lock", "_weight", "bypasses", "hits", "misses", "plans")

    def __init__(self) -> None:
        self.plans: dict[Key, Plan] = {}
        self.hits = self.misses = self._weight = 0
        self.bypasses: Counter[str] = Counter()
        self._lock = threading.RLock()

    def store(self, key: Key, plan: Plan) -> None:
        with self._lock:
            if self._weight >= MAX_ENTRIES:
                self._drop_older_half()
            self.plans[key] = plan
            self._weight += _weight(key)

    def _drop_older_half(self) -> None:
        # Tracking recency would cost every hit; an entry still in use comes back at the price of one miss.
        for key in list(itertools.islice(self.plans, (len(self.plans) + 1) // 2)):
            del self.plans[key]
        self._weight = sum(map(_weight, self.plans))

    def drop_plans(self) -> None:
        with self._lock:
            self.plans.clear()
            self._weight = 0

    def clear(self) -> None:
        self.drop_plans()
        self.hits = self.misses = 0
        self.bypasses.clear()

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, dict(self.bypasses), len(self.plans))
