"""Whether two views of one storage have a byte in common."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Steps = tuple[tuple[int, int], ...]  # (stride in bytes, highest index), widest stride first


class Region(NamedTuple):
    start: int
    end: int
    steps: Steps


def steps_of(shape: Sequence[int], stride: Sequence[int], itemsize: int) -> Steps:
    """The bytes of an element are one more dimension."""
    return _merged(
        [(step * itemsize, size - 1) for size, step in zip(shape, stride, strict=True)] + [(1, itemsize - 1)]
    )


def extent(steps: Steps) -> int:
    return sum(step * last for step, last in steps)


def _merged(steps: Sequence[tuple[int, int]]) -> Steps:
    """The same sums in fewer terms: a stride joins a narrower one whose multiples leave no gap before it."""
    by_stride: Counter[int] = Counter()
    for step, last in sorted(pair for pair in steps if pair[0] and pair[1]):
        narrower = next((s for s, most in by_stride.items() if step % s == 0 and step <= s * (most + 1)), step)
        by_stride[narrower] += step // narrower * last
    return tuple(sorted(by_stride.items(), reverse=True))


def overlap(first: Region, second: Region) -> bool:
    if first.start >= second.end or second.start >= first.end:
        return False
    # Counting the second's indices down from its last byte turns the difference of two addresses into one sum.
    return _reaches(second.end - 1 - first.start, _merged(first.steps + second.steps))


@functools.lru_cache(maxsize=4096)
def _reaches(target: int, steps: Steps) -> bool:
    """Whether some choice of indices adds up to `target`."""
    if not steps:
        return target == 0
    divisor = 0
    for count, (step, _) in enumerate(steps, 1):
        divisor = math.gcd(divisor, step)
        if target % divisor > extent(steps[count:]):  # the narrower strides must make up the remainder
            return False
    (step, last), rest = steps[0], steps[1:]
    least, most = max(0, -((extent(rest) - target) // step)), min(last, target // step)
    return any(_reaches(target - step * index, rest) for index in range(least, most + 1))
