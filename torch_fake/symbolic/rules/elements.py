"""What is known of the elements of integer and bool tensors whose sizes are symbols.

Models build positions and masks from `arange(seq)` and `ones(batch, seq)`, and then branch on them. Such a tensor is
known as a formula for the element at `INDICES`, which is worked out only if the program reads it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake._torch.symbolic import provable
from torch_fake.engine.parts.metadata import Metadata, Size, size_key
from torch_fake.engine.parts.values import Value, ValueLost
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.symbolic.formulas import evaluate

MAX_DIMENSIONS = 8
INDICES = [sympy.Symbol(f"index {dim}", integer=True, nonnegative=True) for dim in range(MAX_DIMENSIONS)]
DTYPES = (torch.int64, torch.int32, torch.bool)

_NEAR = 1 << 10  # how far from the start or the end of a dimension a view may begin


class Formula:
    """For the tensor that filled a storage. Raises `ValueLost` if there turns out to be none."""

    def __init__(self, meta: Metadata, derive: Callable[[], Any], depth: int) -> None:
        self.meta, self._derive, self.depth = meta, derive, depth

    @functools.cached_property
    def element(self) -> Any:
        return self._derive()

    def attach(self, tensor: FakeTensor) -> None:
        tensor._contents.memo = {_key(self.meta): self}


class Elements(NamedTuple):
    """A tensor as it was when an op read it."""

    source: Formula | Value
    meta: Metadata
    offset: Size

    @staticmethod
    def of(tensor: FakeTensor) -> Elements | None:
        contents, meta = tensor._contents, tensor._meta
        source = contents.value or (contents.memo or {}).get(_key(meta))
        if source is None or meta.dtype not in DTYPES or len(meta.shape) > MAX_DIMENSIONS or meta.neg:
            return None
        dtype = source.uniform if isinstance(source, Value) else source.meta.dtype
        return Elements(source, meta, tensor.storage_offset()) if dtype is meta.dtype else None

    @property
    def shape(self) -> list[Any]:
        return [as_expr(size) for size in self.meta.shape]

    def element(self) -> Any:
        if isinstance(self.source, Value):
            with real_kernels(), DisableTorchFunction():
                return as_expr(self.source.get().item())
        element = self.source.element
        if element.free_symbols.isdisjoint(INDICES):
            return element
        return element.xreplace(dict(zip(INDICES, self._coordinates(self.source.meta), strict=False)))

    def _coordinates(self, base: Metadata) -> list[Any]:
        """Where this view's element lies in the tensor that filled the storage."""
        sizes = [as_expr(size) for size in base.shape]
        coordinates = _split(as_expr(self.offset), base)
        for index, size, step in zip(INDICES, self.shape, self.meta.stride, strict=False):
            if size != 1:
                moves = _split(as_expr(step), base)
                coordinates = [start + move * index for start, move in zip(coordinates, moves, strict=True)]
        ends = [dict.fromkeys(INDICES, sympy.S.Zero), {i: n - 1 for i, n in zip(INDICES, self.shape, strict=False)}]
        for coordinate, size in zip(coordinates, sizes, strict=True):
            self.require(sympy.And(coordinate.xreplace(ends[0]) >= 0, coordinate.xreplace(ends[1]) < size))
        return coordinates

    def require(self, condition: Any) -> None:
        if provable(self.meta.engine.shape_env, condition) is not True:
            raise ValueLost


def _key(meta: Metadata) -> Any:
    return Formula, meta.engine.shape_env


def as_expr(number: Any) -> Any:
    return number.node.expr if isinstance(number, (torch.SymInt, torch.SymBool)) else sympy.sympify(number)


def _split(distance: Any, base: Metadata) -> list[Any]:
    """A distance in memory as a move along each dimension. Large sizes suggest it; the caller proves it."""
    sizes, strides = ([as_expr(each) for each in part] for part in (base.shape, base.stride))
    symbols = sorted(distance.free_symbols.union(*[each.free_symbols for each in sizes + strides]), key=str)
    point = {symbol: _NEAR * _NEAR * (position + 2) for position, symbol in enumerate(symbols)}
    moves = [sympy.S.Zero] * len(sizes)
    for dim in sorted(range(len(sizes)), key=lambda dim: -evaluate(strides[dim], point)):
        if size_key(base.shape[dim]) != 1:
            count, size = evaluate(distance, point) // evaluate(strides[dim], point), evaluate(sizes[dim], point)
            near_the_end = count > _NEAR and not sizes[dim].is_Integer
            moves[dim] = (
                distance if strides[dim] == 1 else sizes[dim] + (count - size) if near_the_end else as_expr(count)
            )
            distance = sympy.expand(distance - moves[dim] * strides[dim])
    if distance != 0:
        raise ValueLost
    return moves


def single_element(tensor: FakeTensor) -> Any:
    """A number or a symbol for a tensor of one element, if it follows from sizes alone; otherwise None."""
    elements, env = Elements.of(tensor), tensor._meta.engine.shape_env
    try:
        element = elements and elements.element().xreplace(dict.fromkeys(INDICES, sympy.S.Zero))
    except ValueLost:
        return None
    if element is None or not element.free_symbols <= env.var_to_range.keys():
        return None
    if (value := provable(env, element)) is not None:
        return value
    return env.create_symboolnode(element) if tensor.dtype is torch.bool else env.create_symintnode(element, hint=None)
