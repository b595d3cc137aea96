"""The conditions that a symbolic run's results rest on, and what they say of other sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_fake._torch.symbolic import hints, recorded_assertions, recorded_guards
from torch_fake.engine.diagnostics.frames import Line
from torch_fake.symbolic.environment import symbols_of
from torch_fake.symbolic.formulas import Point, as_text, holds
from torch_fake.symbolic.polynomials import is_polynomial

_REMARKS = {
    "size": "",
    "layout": ", for strides and aliasing only",
    "data": ", assumed of the data",
    "range": ", declared",
}
_SIGNS = {sympy.Ge: (1,), sympy.Gt: (1,), sympy.Le: (-1,), sympy.Lt: (-1,), sympy.Ne: (1, -1)}


@dataclass(frozen=True, repr=False)
class Guard:
    """A sympy condition, and the line that caused it."""

    expr: Any
    line: Line
    kind: Literal["size", "layout", "data", "range"] = "size"

    def __repr__(self) -> str:
        return f"{as_text(self.expr)}  ({self.line}{_REMARKS[self.kind]})"


def guards_of(env: ShapeEnv) -> list[Guard]:
    questions = symbols_of(env).questions
    guards = [Guard(expr, Line(file, number)) for expr, file, number in recorded_guards(env, questions.layout_guards)]
    guards += [Guard(expr, _line_in(where), "data") for expr, where in recorded_assertions(env)]
    guards += [Guard(expr, line, "layout") for expr, line in questions.layout_conditions.items()]
    first: dict[Any, Guard] = {}
    for guard in guards:
        for part in sympy.And.make_args(sympy.to_cnf(_plain(guard.expr))):
            first.setdefault(part, replace(guard, expr=part))
    return _without_implied(first)


def _without_implied(guards: Mapping[Any, Guard]) -> list[Guard]:
    tightest: dict[Any, tuple[int, Guard]] = {}
    for guard in guards.values():
        for formula, least in _lower_bounds(guard.expr):
            is_bound = guard.kind != "layout" and not isinstance(guard.expr, sympy.Ne)
            if is_bound and least > tightest.get(formula, (least - 1,))[0]:
                tightest[formula] = least, guard

    def is_implied(guard: Guard) -> bool:
        if isinstance(guard.expr, sympy.Or):
            return any(part in guards and guards[part].kind in ("size", guard.kind) for part in guard.expr.args)
        bounds = [(least, *tightest[formula]) for formula, least in _lower_bounds(guard.expr) if formula in tightest]
        return any(other is not guard and known >= least for least, known, other in bounds)

    return [guard for guard in guards.values() if not is_implied(guard)]


def _lower_bounds(condition: Any) -> list[tuple[Any, int]]:
    """Each `formula >= least` that would be enough for a condition on integers."""
    signs = _SIGNS.get(type(condition), ())
    if not signs or not (condition.lhs.is_integer and condition.rhs.is_integer):
        return []
    constant, formula = (condition.lhs - condition.rhs).as_coeff_Add()
    is_strict = type(condition) not in (sympy.Ge, sympy.Le)
    return [(sign * formula, int(-sign * constant) + is_strict) for sign in signs]


def _plain(condition: Any) -> Any:
    """One spelling for `4*batch > 4`, `batch*seq != seq` and `batch != 1`."""
    if isinstance(condition, sympy.Not):
        condition = sympy.to_nnf(condition, simplify=False)
    if isinstance(condition, (sympy.And, sympy.Or)):
        return type(condition)(*map(_plain, condition.args))
    if not condition.is_Relational or not all(map(is_polynomial, condition.args)):
        return condition
    factors = sympy.Mul.make_args(sympy.factor(condition.lhs - condition.rhs))
    difference = sympy.expand(
        sympy.Mul(*[sympy.sign(each) if each.is_Integer or each.is_positive else each for each in factors])
    )
    if not difference.free_symbols:
        return condition
    terms = sympy.Add.make_args(difference)
    left = sympy.Add(*[term for term in terms if not term.could_extract_minus_sign()])
    plain = type(condition)(left, left - difference, evaluate=False)
    plain = plain.reversed if plain.lhs.is_Integer else plain
    excludes_one = plain.lhs.is_positive and (type(plain), plain.rhs) in ((sympy.Gt, 1), (sympy.Ge, 2))
    plain = sympy.Ne(plain.lhs, 1) if excludes_one else plain
    if isinstance(plain, sympy.Ne) and plain.rhs == 1 and all(each.is_positive for each in plain.lhs.free_symbols):
        return sympy.Or(*[sympy.Ne(each, 1) for each in plain.lhs.args]) if plain.lhs.is_Mul else plain
    return plain


def _line_in(where: str) -> Line:
    file, _, number = where.rpartition(":")
    return Line(file, int(number)) if number.isdecimal() else Line(where, 0)


def broken_guards(env: ShapeEnv, sizes: Mapping[str, int]) -> list[Guard]:
    """Symbols that are not named keep their hints. What depends on data that is not named cannot be broken."""
    point = point_for(env, sizes)
    judged = [guard for guard in _ranges(env) + guards_of(env) if guard.expr.free_symbols <= point.keys()]
    return [guard for guard in judged if not holds(guard.expr, point)]


def point_for(env: ShapeEnv, sizes: Mapping[str, int]) -> Point:
    symbols = {symbol.name: symbol for symbol in env.var_to_range}
    for name, size in sizes.items():
        if name not in symbols:
            raise ValueError(f"there is no symbol called {name!r}; there are {', '.join(symbols) or 'none'}")
        if type(size) is not int:
            raise TypeError(f"{name} must be an integer, not {size!r}")
    return symbols_of(env).questions.example() | {symbols[name]: size for name, size in sizes.items()}


def _ranges(env: ShapeEnv) -> list[Guard]:
    symbols, guards = {symbol.name: symbol for symbol in hints(env)}, []
    for name, declared in symbols_of(env).declared.items():
        guards.append(Guard(sympy.Ge(symbols[name], declared.low, evaluate=False), declared.line, "range"))
        if declared.high is not None:
            guards.append(Guard(sympy.Le(symbols[name], declared.high, evaluate=False), declared.line, "range"))
    return guards
