"""Formulas at given sizes. sympy's own substitution takes a hundred times as long."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from torch_fake._torch import sympy_functions as functions

Point = Mapping[sympy.Symbol, Any]

_OPERATIONS: dict[type, Callable[..., Any]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Pow: operator.pow,
    sympy.And: lambda *conditions: all(conditions),
    sympy.Or: lambda *conditions: any(conditions),
    sympy.Not: operator.not_,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: max,
    functions.Min: min,
}
_INFIX = {functions.FloorDiv: "//", functions.CleanDiv: "//", functions.Mod: " % ", functions.PythonMod: " % "}
_CALLED = {functions.Max: "max", functions.Min: "min"}


def evaluate(expr: Any, point: Point) -> Any:
    """A Python number or bool. Raises KeyError if the point lacks one of the symbols."""
    if expr.is_Symbol:
        return point[expr]
    if expr.is_Integer:
        return expr.p
    operation = _OPERATIONS.get(type(expr))
    if operation is not None:
        return operation(*[evaluate(part, point) for part in expr.args])
    return to_python(expr.xreplace({symbol: sympy.sympify(point[symbol]) for symbol in expr.free_symbols}))


def to_python(constant: Any) -> Any:
    if isinstance(constant, (bool, sympy.logic.boolalg.BooleanAtom)):
        return bool(constant)
    return int(constant) if constant.is_Integer else constant if constant.is_Rational else float(constant)


def holds(condition: Any, point: Point) -> bool:
    try:
        return bool(evaluate(condition, point))
    except ZeroDivisionError:
        return False


class _Printer(StrPrinter):
    """Python's spelling."""

    def _print_Relational(self, expr: Any) -> str:
        return f"{self._print(expr.lhs)} {expr.rel_op} {self._print(expr.rhs)}"

    def _print_And(self, expr: Any) -> str:
        return " and ".join(self.parenthesize(part, PRECEDENCE["And"]) for part in expr.args)

    def _print_Or(self, expr: Any) -> str:
        return " or ".join(map(self._print, expr.args))

    def _print_Not(self, expr: Any) -> str:
        return f"not ({self._print(expr.args[0])})"

    def _print_Function(self, expr: Any) -> str:
        sign = _INFIX.get(type(expr))
        if sign is None:
            return f"{_CALLED.get(type(expr), type(expr).__name__)}({self.stringify(expr.args, ', ')})"
        return sign.join(self.parenthesize(part, PRECEDENCE["Pow"] - 1) for part in expr.args)

    def _print(self, expr: Any, **options: Any) -> str:
        is_ours = type(expr) in _INFIX or type(expr) in _CALLED  # these would otherwise print themselves
        return self._print_Function(expr) if is_ours else super()._print(expr, **options)

    def _print_Mul(self, expr: Any) -> str:
        if not any(type(factor) in _INFIX for factor in expr.args):
            return super()._print_Mul(expr)
        factors = [self.parenthesize(factor, PRECEDENCE["Mul"]) for factor in expr.args]
        return "-" + "*".join(factors[1:]) if factors[0] == "-1" else "*".join(factors)

    def parenthesize(self, item: Any, level: int, strict: bool = False) -> str:
        if item.is_Relational or (item.is_Integer and level <= PRECEDENCE["Mul"]):
            return self._print(item)
        return f"({self._print(item)})" if type(item) in _INFIX else super().parenthesize(item, level, strict)


def as_text(expr: Any) -> str:
    return _Printer().doprint(expr)
