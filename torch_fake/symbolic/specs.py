"""Short descriptions of tensors, such as `float32[batch, 4096] on cuda:0`."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_fake.engine.diagnostics.errors import describe_type
from torch_fake.engine.parts.metadata import Size

if TYPE_CHECKING:
    from torch_fake.symbolic.guards import Guard

_WRITTEN = re.compile(r"(?P<dtype>\w+)\[(?P<shape>.*)\](?: on (?P<device>\S+))?")
_WITH_HINT = re.compile(r"(?P<name>\w+) *= *(?P<hint>\d+)")
_OPERATORS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod, ast.USub: operator.neg, "max": torch.sym_max, "min": torch.sym_min,
}  # fmt: skip
# A name with no example gets the next multiple of this: distinct sizes that windows fit in and that halve evenly.
_HINT_STEP = 32


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """A tensor's shape, dtype and device: `Spec("batch", 4096, dtype=torch.bfloat16, device="cuda")`.

    A dimension is a number, a name, a name with its example size ("batch=4"), or a formula ("2*batch").
    """

    shape: tuple[int | str, ...]
    dtype: torch.dtype
    device: torch.device
    fill: float | None  # what every element of an argument is, for a function that branches on it
    guards: tuple[Guard, ...] = field(compare=False)  # what a result of `eval_shape` rests on

    def __init__(
        self,
        *shape: Any,
        dtype: torch.dtype | None = None,
        device: Any = "cpu",
        fill: float | None = None,
        guards: Sequence[Guard] = (),
    ) -> None:
        dims = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        vars(self).update(shape=tuple(map(_dimension, dims)), dtype=dtype or torch.get_default_dtype())
        vars(self).update(device=torch.device(device), fill=fill, guards=tuple(guards))

    @staticmethod
    def of(tensor: Tensor, guards: Sequence[Guard] = ()) -> Spec:
        return Spec([*map(formula_of, tensor.shape)], dtype=tensor.dtype, device=tensor.device, guards=guards)

    def at(self, **sizes: int) -> Spec:
        """The same with numbers for all its names. Refuses sizes for which the formulas need not hold."""
        from torch_fake.symbolic.formulas import holds

        for guard in self.guards:
            point = {symbol: sizes.get(symbol.name) for symbol in guard.expr.free_symbols}
            if guard.kind != "layout" and None not in point.values() and not holds(guard.expr, point):
                raise ValueError(f"{self} holds only where {guard}")
        return Spec([_size(dim, sizes) for dim in self.shape], dtype=self.dtype, device=self.device, fill=self.fill)

    def __repr__(self) -> str:
        return f"{describe_type(self.dtype, self.shape)} on {self.device}"


def _dimension(dim: Any) -> int | str:
    if isinstance(dim, str):
        return int(dim) if dim.strip().isdecimal() else dim.strip()
    if type(dim) is not int or dim < 0:
        raise ValueError(f'a dimension is a size, a name such as "batch", or a formula, not {dim!r}')
    return dim


def formula_of(number: Any) -> Any:
    """A plain number, or a formula in Python's spelling."""
    if type(number) is int:
        return number
    from torch_fake.symbolic.formulas import as_text, to_python

    expr = number.node.expr
    return as_text(expr) if expr.free_symbols else to_python(expr)


def as_spec(value: Any) -> Any:
    """A string that is written as a spec prints becomes that spec. Anything else stays as it is."""
    written = _WRITTEN.fullmatch(value.strip()) if isinstance(value, str) else None
    if written is None or not isinstance(dtype := vars(torch).get(written["dtype"]), torch.dtype):
        return value
    dims = re.split(r",(?![^()]*\))", written["shape"]) if written["shape"].strip() else []
    return Spec(dims, dtype=dtype, device=written["device"] or "cpu")


class SpecSizes:
    """One symbol for each name in some specs."""

    def __init__(self, specs: list[Spec], symint: Callable[..., Size]) -> None:
        dims = [dim for spec in specs for dim in spec.shape if isinstance(dim, str)]
        given = [(match["name"], int(match["hint"])) for match in map(_WITH_HINT.fullmatch, dims) if match]
        self.symbols = {name: symint(name, hint, min=min(hint, 1)) for name, hint in given}
        for node in (node for dim in dims for node in ast.walk(_parse(dim))):
            if isinstance(node, ast.Name) and node.id not in self.symbols and node.id not in _OPERATORS:
                self.symbols[node.id] = symint(node.id, _HINT_STEP * (len(self.symbols) + 2))

    def of(self, spec: Spec) -> list[Size]:
        return [_size(dim, self.symbols) for dim in spec.shape]


def _parse(dim: str) -> ast.expr:
    try:
        return ast.parse(match["name"] if (match := _WITH_HINT.fullmatch(dim)) else dim, mode="eval").body
    except SyntaxError:
        raise _not_a_size(dim) from None


def _not_a_size(dim: str) -> ValueError:
    return ValueError(f'{dim!r} is not a dimension. Write one like 8, "batch", "batch=4" or "2*batch + 1".')


def _size(dim: int | str, sizes: Mapping[str, Size]) -> Size:
    def value(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name not in sizes:
                raise ValueError(f"give a size for {name}")
            case ast.Name(name):
                return sizes[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(operand))
            case ast.Call(ast.Name(name), [first, second]) if name in _OPERATORS:
                return _OPERATORS[name](value(first), value(second))
        raise _not_a_size(str(dim))

    return dim if isinstance(dim, int) else value(_parse(dim))
