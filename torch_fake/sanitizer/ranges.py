"""The latest value at each address."""

import bisect
import operator
from typing import Generic, TypeVar

Value = TypeVar("Value")


class RangeMap(Generic[Value]):
    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, Value]] = []  # sorted, and disjoint

    def within(self, start: int, end: int) -> list[Value]:
        return [value for _, _, value in self._ranges[self._touching(start, end)]]

    def cover(self, start: int, end: int, value: Value) -> list[Value]:
        """Gives the values that were there."""
        where = self._touching(start, end)
        covered, pieces = self._ranges[where], [(start, end, value)]
        if covered and covered[0][0] < start:
            pieces.insert(0, (covered[0][0], start, covered[0][2]))
        if covered and covered[-1][1] > end:
            pieces.append((end, covered[-1][1], covered[-1][2]))
        self._ranges[where] = pieces
        return [old for _, _, old in covered]

    def _touching(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._ranges, start, key=operator.itemgetter(1))
        return slice(first, bisect.bisect_left(self._ranges, end, key=operator.itemgetter(0)))
