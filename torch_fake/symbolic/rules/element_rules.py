"""How the formula for an op's elements follows from those of its inputs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean, BooleanAtom

from torch_fake._torch.sympy_functions import FloorDiv, Max, Min
from torch_fake.engine.arguments import Args, Kwargs, map_instances, map_tensors, tensors_in
from torch_fake.engine.observers import Hook, Observer
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.metadata import Metadata
from torch_fake.engine.parts.values import ValueLost
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.symbolic.rules.elements import DTYPES, INDICES, MAX_DIMENSIONS, Elements, Formula, as_expr

_MAX_DEPTH = 48
# These read no element of their first argument.
_FILLS = {"full", "full_like", "new_full", "scalar_tensor"}
_REARRANGES = {"index", "index_select", "gather", "repeat", "flip", "roll"}
_COMPARISONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda one, other, alpha=1: one + alpha * other,
    "sub": lambda one, other, alpha=1: one - alpha * other,
    "rsub": lambda one, other, alpha=1: other - alpha * one,
    "mul": operator.mul,
    "neg": operator.neg,
    **_COMPARISONS,
}
_LOGIC = {"and": sympy.And, "or": sympy.Or, "not": sympy.Not}


def _as_integer(element: Any) -> Any:
    if isinstance(element, BooleanAtom):
        return sympy.Integer(bool(element))
    if isinstance(element, sympy.Expr) and not element.is_Float:
        return element
    raise ValueLost


def _as_bool(element: Any) -> Any:
    return element if isinstance(element, Boolean) and not element.is_Symbol else sympy.Ne(element, 0)


def _spread(operand: Any, out: Metadata) -> Any:
    """An operand's element, at the indices of the result that it is broadcast to."""
    if not isinstance(operand, Elements):
        return as_expr(operand)
    added = len(out.shape) - len(operand.shape)
    places = [sympy.S.Zero if size == 1 else INDICES[added + dim] for dim, size in enumerate(operand.shape)]
    return operand.element().xreplace(dict(zip(INDICES, places, strict=False)))


def _arithmetic(op: Operator, out: Metadata, given: Kwargs) -> Any:
    return _ARITHMETIC[op.name](*[_as_integer(_spread(operand, out)) for operand in given.values()])


def _logic(op: Operator, out: Metadata, given: Kwargs) -> Any:
    if out.dtype is not torch.bool:
        raise ValueLost
    return _LOGIC[op.name.split("_")[1]](*[_as_bool(_spread(operand, out)) for operand in given.values()])


def _copy(op: Operator, out: Metadata, given: Kwargs) -> Any:
    return given["self"].element()


def _fill(op: Operator, out: Metadata, given: Kwargs) -> Any:
    return as_expr(given["s" if op.name == "scalar_tensor" else "fill_value"])


def _arange(op: Operator, out: Metadata, given: Kwargs) -> Any:
    start, step = (_as_integer(as_expr(given.get(name, default))) for name, default in (("start", 0), ("step", 1)))
    return start + step * INDICES[0]


def _rearranged(op: Operator, out: Metadata, given: Kwargs) -> Any:
    return _independent(given["self"].element(), INDICES)


def _independent(element: Any, indices: Sequence[Any]) -> Any:
    if not element.free_symbols.isdisjoint(indices):
        raise ValueLost
    return element


def _cat(op: Operator, out: Metadata, given: Kwargs) -> Any:
    """Known where one piece's formula goes on through the others."""
    dim = given.get("dim", 0) % len(out.shape)
    if any(len(piece.shape) != len(out.shape) for piece in given["tensors"]):
        raise ValueLost
    index, start, pieces = INDICES[dim], sympy.S.Zero, []
    for piece in given["tensors"]:
        pieces.append((piece.element().xreplace({index: index - start}), start if piece.shape[dim] == 1 else None))
        start += piece.shape[dim]
    whole = next((element for element, only_place in pieces if only_place is None), pieces[0][0])
    for element, only_place in pieces:
        place = {} if only_place is None else {index: only_place}
        if sympy.expand(element.xreplace(place)) != sympy.expand(whole.xreplace(place)):
            raise ValueLost
    return whole


def _cumsum(op: Operator, out: Metadata, given: Kwargs) -> Any:
    index = INDICES[given["dim"] % max(len(out.shape), 1)]
    return (index + 1) * _independent(_as_integer(given["self"].element()), [index])


def _reduction(op: Operator, out: Metadata, given: Kwargs) -> Any:
    tensor, dims = given["self"], given.get("dim")
    rank = len(tensor.shape)
    if dims == [] or "other" in given:
        raise ValueLost
    dims = {dim % rank for dim in (range(rank) if dims is None or not rank else [dims] if type(dims) is int else dims)}
    sizes = {INDICES[dim]: tensor.shape[dim] for dim in dims}
    element = _REDUCTIONS[op.name](tensor.element(), sizes)
    if op.name != "sum":
        tensor.require(sympy.And(*[size > 0 for size in sizes.values()]))
    kept = [index for index in INDICES[:rank] if index not in sizes]
    return element if given.get("keepdim") else element.xreplace(dict(zip(kept, INDICES, strict=False)))


def _corners(element: Any, sizes: dict[Any, Any]) -> list[Any]:
    """A linear formula has its extremes there."""
    sizes = {index: size for index, size in sizes.items() if index in element.free_symbols}
    number = element.lhs - element.rhs if element.is_Relational else element
    for index in sizes:
        if not isinstance(number, sympy.Expr) or not number.is_polynomial(index) or sympy.degree(number, index) > 1:
            raise ValueLost
    ends = itertools.product(*[(sympy.S.Zero, size - 1) for size in sizes.values()])
    return [element.xreplace(dict(zip(sizes, corner, strict=True))) for corner in ends]


def _all(element: Any, sizes: dict[Any, Any]) -> Any:
    element = _as_bool(element)
    if isinstance(element, sympy.And):
        return sympy.And(*[_all(part, sizes) for part in element.args])
    if isinstance(element, sympy.Ne):  # it can fail in the middle alone
        _independent(element, list(sizes))
    return sympy.And(*_corners(element, sizes))


def _sum(element: Any, sizes: dict[Any, Any]) -> Any:
    corners = _corners(_as_integer(element), sizes)
    return FloorDiv(sympy.Mul(*sizes.values()) * sum(corners), sympy.Integer(len(corners)))


def _extreme(choose: Any, element: Any, sizes: dict[Any, Any]) -> Any:
    return choose(*_corners(_as_integer(element), sizes))


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "all": _all,
    "any": lambda element, sizes: sympy.Not(_all(sympy.Not(_as_bool(element)), sizes)),
    "sum": _sum,
    **dict.fromkeys(("max", "amax"), functools.partial(_extreme, Max)),
    **dict.fromkeys(("min", "amin"), functools.partial(_extreme, Min)),
}
_RULES: dict[str, Callable[[Operator, Metadata, Kwargs], Any]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **{f"{kind}_{name}": _logic for kind in ("logical", "bitwise") for name in _LOGIC},
    **dict.fromkeys(_FILLS, _fill),
    **dict.fromkeys(_REARRANGES, _rearranged),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    "arange": _arange,
    "cat": _cat,
    "cumsum": _cumsum,
}


class ElementTracker(Observer):
    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        if op.func is torch.ops.aten.rand.default and not result.dim():
            return _note_draw
        is_sign_test = op.func is torch.ops.aten.lt.Scalar and type(args[1]) is float and args[1] == 0
        if is_sign_test and not result.dim():
            return _record_sign_test
        if not op.is_aten or op.name not in _RULES or op.written_names or not isinstance(result, FakeTensor):
            return None
        fractions: list[Any] = []
        map_instances((float, complex, torch.SymFloat), fractions.append, (args, kwargs))
        if fractions or result.dtype not in DTYPES or result.dim() > MAX_DIMENSIONS or result.device.type == "meta":
            return None
        return functools.partial(_record, op)


def _note_draw(args: Args, kwargs: Kwargs, result: FakeTensor) -> None:
    result._contents.memo = {_note_draw: result._meta}


def _record_sign_test(args: Args, kwargs: Kwargs, result: FakeTensor) -> None:
    """Layer drop asks `torch.rand([]) < rate` even at a rate of 0, where no draw could make it true."""
    if (args[0]._contents.memo or {}).get(_note_draw) is args[0]._meta:
        Formula(result._meta, lambda: sympy.false, 1).attach(result)


def _record(op: Operator, args: Args, kwargs: Kwargs, result: FakeTensor) -> None:
    if result._contents.value is not None:
        return
    given = op.named(args, kwargs)
    if op.name in _FILLS:
        given.pop("self", None)
    elif op.name in _REARRANGES:
        given = {"self": given["self"]}
    operands = {id(tensor): Elements.of(tensor) for tensor in tensors_in(given.values())}
    known = [operand for operand in operands.values() if operand is not None]
    depth = 1 + max([getattr(operand.source, "depth", 0) for operand in known], default=0)
    if len(known) == len(operands) and depth <= _MAX_DEPTH:
        given = map_tensors(lambda tensor: operands[id(tensor)], given)
        Formula(result._meta, functools.partial(_derive, op, result._meta, given), depth).attach(result)


def _derive(op: Operator, out: Metadata, given: Kwargs) -> Any:
    element = _RULES[op.name](op, out, given)
    return _as_bool(element) if out.dtype is torch.bool else _as_integer(element)
