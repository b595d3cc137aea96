"""Python numbers that change between calls. The guards turn each into a tensor, which is an input of the graph.

An int is a tensor's size, and so a symbol like any other size. A float is the value of a tensor with no dimensions.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_fake.compiler.frames.guards import Guards
from torch_fake.compiler.frames.unseen import Unsupported

# These give the same bits for a number as for a float64 tensor with no dimensions.
TAKES_FLOAT_AS_TENSOR = {
    spelling.format(name)
    for name in ("add", "sub", "mul", "div", "truediv", "rsub")
    for spelling in ("{}", "{}_", "{}.Tensor", "__{}__", "__i{}__")
}
_TENSOR_ON_THE_RIGHT: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "sub": lambda tensor, number: torch.rsub(tensor, number),
    "truediv": lambda tensor, number: tensor.reciprocal() * number,
}


def can_be_symbol(number: int | float) -> bool:
    return type(number) is float or 2 <= number < 2**62


def tensor_of_size(size: int) -> Tensor:
    return torch.empty_strided((size,), (0,), dtype=torch.uint8, device="cpu")


def tensor_of_value(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def selected(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """A tensor and an index that pick the same, without bare symbols, which torch's indexing makes constants."""
    parts = list(index) if type(index) is tuple else [index]
    kinds = list(map(type, parts))
    if torch.SymInt not in kinds or not {*kinds} <= {torch.SymInt, int, slice, type(None), type(...)}:
        return tensor, index
    taking = [kind not in (type(None), type(...)) for kind in kinds]
    if sum(taking) > tensor.dim():
        return tensor, index
    at = kinds.index(torch.SymInt)
    dim = tensor.dim() - sum(taking[at:]) if type(...) in kinds[:at] else sum(taking[:at])
    return selected(tensor.select(dim, parts.pop(at)), tuple(parts))


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Unsupported("the frame needs the value of a float that changes")


class SymbolicFloat:
    """The guards repeat its arithmetic in Python. A `SymFloat`'s formula would be reordered, and round differently."""

    __array_ufunc__ = None
    __torch_function__ = classmethod(_refuse)
    __float__ = __int__ = __hash__ = __repr__ = __format__ = __reduce_ex__ = _refuse

    def __init__(self, guards: Guards, expression: str, label: str, value: float) -> None:
        self.guards, self.label, self.example = guards, label, value
        self.variable = guards.fetch(expression, label)
        guards.check(f"type({self.variable}) is float", f"type({label}) is float")

    def apply(self, name: str, *operands: Any) -> Any:
        if any(type(each) not in (SymbolicFloat, float, int, bool) for each in operands):
            _refuse()
        guards, function = self.guards, getattr(operator, name)
        texts = [each.variable if type(each) is SymbolicFloat else guards.constant(each) for each in operands]
        expression = f"{guards.constant(function)}({', '.join(texts)})"
        try:
            value = function(*(each.example if type(each) is SymbolicFloat else each for each in operands))
        except ArithmeticError:
            _refuse()
        if type(value) is bool:
            guards.check(f"{expression} is {value}", f"a test of {self.label} gives {value}")
            return value
        return SymbolicFloat(guards, expression, self.label, value) if type(value) is float else _refuse()

    def __bool__(self) -> bool:
        return self.apply("truth", self)

    def __neg__(self) -> Any:
        return self.apply("neg", self)

    def __abs__(self) -> Any:
        return self.apply("abs", self)


def _define(name: str, *, is_reflected: bool) -> None:
    def method(self: SymbolicFloat, other: Any) -> Any:
        if not is_reflected and isinstance(other, Tensor):
            return _TENSOR_ON_THE_RIGHT.get(name, _refuse)(other, self)
        return self.apply(name, other, self) if is_reflected else self.apply(name, self, other)

    setattr(SymbolicFloat, f"__{'r' * is_reflected}{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name, is_reflected=False)
    _define(_name, is_reflected=True)
for _name in ("lt", "le", "eq", "ne", "ge", "gt"):
    _define(_name, is_reflected=False)


class NumberHistory:
    """Which of a frame's numbers have changed, by their names."""

    def __init__(self) -> None:
        self._first: dict[str, int | float] = {}
        self._changed: set[str] = set()

    def has_changed(self, label: str, number: int | float) -> bool:
        first = self._first.setdefault(label, number)
        if type(first) is type(number) and first != number:
            self._changed.add(label)
        elif type(first) is not type(number):
            self._first[label] = number
        return label in self._changed
