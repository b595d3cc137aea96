"""Counts that are also formulas when sizes are symbolic."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from torch_fake.costs.sizes import concrete
from torch_fake.engine.parts.metadata import Size

Formula = Any  # a sympy expression, or None for a plain number


class Quantity(NamedTuple):
    value: int  # in the example run
    formula: Formula = None

    @classmethod
    def of(cls, size: Size) -> Quantity:
        return cls(concrete(size), formula_of(size))


def formula_of(size: Size) -> Formula:
    return None if type(size) is int else size.node.expr


class Tally:
    """A sum of quantities. Equal formulas are only counted, since adding them up is slow."""

    __slots__ = ("_symbolic", "value")

    def __init__(self) -> None:
        self.value = 0
        self._symbolic: Counter[Quantity] | None = None

    def add(self, quantity: Quantity, times: int = 1) -> None:
        self.value += quantity.value * times
        if quantity.formula is not None:
            if self._symbolic is None:
                self._symbolic = Counter()
            self._symbolic[quantity] += times

    def combined(self, other: Tally, sign: int = 1) -> Tally:
        total = Tally()
        total._symbolic = None if self._symbolic is None else self._symbolic.copy()
        for quantity, times in (other._symbolic or {}).items():
            total.add(quantity, sign * times)
        total.value = self.value + sign * other.value
        return total

    @property
    def formula(self) -> Formula:
        terms = [(quantity, times) for quantity, times in (self._symbolic or {}).items() if times]
        if not terms:
            return None
        constant = self.value - sum(quantity.value * times for quantity, times in terms)
        total: Formula = sum((quantity.formula * times for quantity, times in terms), constant)
        return total.expand()
