"""Bounds on unknown data, such as a mask's sum or the result of `argmax`. They give a length its largest value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.engine.arguments import Args, Kwargs, tensors_in
from torch_fake.engine.observers import Hook, Observer
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.values import is_small, known_value

_POSITIONS = {"argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "mode", "multinomial"}
_SELECTIONS = {
    "clone", "_to_copy", "max", "min", "amax", "amin", "index", "index_select", "gather", "cat", "stack", "repeat",
    "flip", "sort", "topk", "median", "mean", "_unique2", "unique_consecutive", "round", "floor", "ceil", "trunc",
}  # fmt: skip
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "rsub": lambda first, second: second - first, "mul": operator.mul,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "maximum": max, "minimum": min,
}  # fmt: skip
_MONOTONIC = {*_ARITHMETIC.values(), operator.truediv} - {operator.mod}
_DIVISIONS = (operator.floordiv, operator.truediv, operator.mod)
_OTHERS = {"sum", "cumsum", "count_nonzero", "bincount", "nonzero", "clamp", "clamp_min", "clamp_max"}


class Range(NamedTuple):
    low: float
    high: float
    is_position: bool = False  # it says which, and not how many

    @property
    def is_finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf


_ANY, _TRUTH = Range(-math.inf, math.inf), Range(0, 1)


def combined(function: Callable[[Any, Any], Any], first: Range | None, second: Range | None) -> Range | None:
    if second is None or not second.is_finite or (function in _DIVISIONS and second.low <= 0):
        return None
    if function is operator.mod:
        return Range(0, second.high - (type(second.high) is int), is_position=True)
    if first is None or not first.is_finite or function not in _MONOTONIC:
        return None
    corners = [function(one, other) for one in first[:2] for other in second[:2]]
    return Range(min(corners), max(corners), first.is_position or second.is_position)


def whole(bounds: Range | None) -> Range | None:
    """After rounding in any direction."""
    if bounds is None:
        return None
    low, high = bounds.low, bounds.high
    return bounds._replace(
        low=low if low == -math.inf else math.floor(low), high=high if high == math.inf else math.ceil(high)
    )


def range_of(fake: Any) -> Range | None:
    """Of an unknown tensor's elements."""
    if fake._meta.dtype is torch.bool:
        return _TRUTH
    return (fake._contents.memo or {}).get((Range, fake._meta.dtype))


def _range_of_operand(value: Any) -> Range | None:
    if type(value) in (bool, int, float):
        return Range(value, value) if value == value else None
    if not hasattr(value, "_contents"):
        return None
    if not value._meta.numel or not is_small(value._meta.numel) or (real := known_value(value)) is None:
        return range_of(value)
    with real_kernels(), DisableTorchFunction():
        return Range(real.min().item(), real.max().item())


class RangeTracker(Observer):
    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        family, outputs = op.family, tensors_in((result,))
        if family not in _POSITIONS | _SELECTIONS | _OTHERS | _ARITHMETIC.keys() or op.out_names or not outputs:
            return None
        if any(not hasattr(each, "_contents") or each._meta.symbolic for each in (*outputs, *tensors_in(args))):
            return None
        if outputs[0].is_complex() or (
            op.written_names and outputs[0]._meta.dense_nbytes != outputs[0]._contents.nbytes
        ):
            return None
        if family in _ARITHMETIC and (outputs[0].is_floating_point() or len(args) != 2 or kwargs):
            return None
        finds_positions = family in _POSITIONS and (len(outputs) == 2 or family not in _SELECTIONS)

        def hook(args: Args, kwargs: Kwargs, result: Any) -> None:
            first, last = (result, result) if hasattr(result, "_contents") else (result[0], result[-1])
            if first._contents.value is not None:
                return
            if finds_positions:
                _remember(last, Range(0, choices_in(op, args, kwargs) - 1, is_position=True))
            if not finds_positions or first is not last:
                _remember(first, _range_of_result(op, args, kwargs, first))

        return hook


def choices_in(op: Operator, args: Args, kwargs: Kwargs) -> int:
    dim = op.bound(args, kwargs).get("dim", -1)
    return args[0]._meta.numel if dim is None else (args[0]._meta.shape or (1,))[dim]


def _remember(fake: Any, bounds: Range | None) -> None:
    if bounds is None:
        return
    dtype, contents = fake._meta.dtype, fake._contents
    if not dtype.is_floating_point and dtype is not torch.bool:
        limits = torch.iinfo(dtype)
        if bounds.is_finite and not limits.min <= bounds.low <= bounds.high <= limits.max:  # it may wrap around
            return
    contents.memo = {**(contents.memo or {}), (Range, dtype): bounds}


def _range_of_result(op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Range | None:
    family, source = op.family, args[0]
    if family in _SELECTIONS:
        return _range_of_selection(family, tensors_in(args[:1]))
    if family in _ARITHMETIC:
        is_bounded = family == "remainder" or all(_may_have_range(each) for each in args)
        return combined(_ARITHMETIC[family], *map(_range_of_operand, args)) if is_bounded else None
    if family.startswith("clamp"):
        named = op.named(args, kwargs)
        if any(hasattr(named.get(name), "_contents") for name in ("min", "max")):
            return None
        low, high, is_position = range_of(source) or _ANY
        for name, choose in ("min", max), ("max", min):
            if (limit := named.get(name)) is not None and limit == limit:
                low, high = choose(low, limit), choose(high, limit)
        return Range(low, high, is_position)
    if family == "nonzero":
        return Range(0, max(source._meta.shape, default=1) - 1, is_position=True)
    if family == "bincount":
        return None if result.is_floating_point() else Range(0, source._meta.numel)
    each = _TRUTH if family == "count_nonzero" else range_of(source)
    if family == "cumsum":
        return combined(operator.mul, each, Range(1, (source._meta.shape or (1,))[args[1]]))
    terms = source._meta.numel // max(result._meta.numel, 1)
    return combined(operator.mul, each, Range(terms, terms))


def _may_have_range(operand: Any) -> bool:
    return not hasattr(operand, "_contents") or operand._contents.value is not None or range_of(operand) is not None


def _range_of_selection(family: str, sources: list[Any]) -> Range | None:
    has_known_floats = any(each._contents.value is not None and each.is_floating_point() for each in sources)
    if has_known_floats or not all(map(_may_have_range, sources)):  # those are data, and costly to compute
        return None
    known = [bounds for each in sources if (bounds := _range_of_operand(each)) is not None]
    if len(known) < len(sources):
        return None
    lows, highs, positions = zip(*known, strict=True)
    union = Range(min(lows), max(highs), any(positions))
    return whole(union) if family in ("round", "floor", "ceil", "trunc", "_to_copy") else union
