"""Which dimensions of a converted tensor become symbols, and the strides that go with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import SymInt, Tensor

from torch_fake._torch.symbolic_marks import dynamic_marks, static_marks
from torch_fake.engine.parts.metadata import Size, hint_of, size_key

if TYPE_CHECKING:
    from torch_fake.symbolic.environment import Symbols


class Unnamed(NamedTuple):
    """A dimension that gets a new symbol: s0, s1, ..."""

    low: int
    high: int | None = None


Mark = str | SymInt | Unnamed
# From dimension to a name, a SymInt, or None for a new symbol; or just the dimensions.
Dynamic = Mapping[int, str | SymInt | None] | Sequence[int]


def marks_for(
    tensor: Tensor, dynamic: Dynamic | None, static_shapes: bool | None, static_default: bool
) -> dict[int, Mark]:
    """The mode's default holds for a tensor of which nothing more is said."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    if dynamic is None and (static_shapes or not is_plain or any(type(size) is not int for size in tensor.shape)):
        return {}
    sizes = [hint_of(size) for size in tensor.shape]
    marks: dict[int, Mark] = {}
    for dim, (low, high) in dynamic_marks(tensor).items():
        marks[dim % len(sizes)] = Unnamed(min(sizes[dim], 1) if low is None else low, high)
    for dim, mark in (dynamic if isinstance(dynamic, Mapping) else dict.fromkeys(dynamic or ())).items():
        if type(dim) is not int or not -len(sizes) <= dim < len(sizes):
            raise IndexError(f"dynamic= names dimension {dim!r}, but the tensor's shape is {sizes}")
        marks[dim % len(sizes)] = Unnamed(min(sizes[dim], 1)) if mark is None else mark
    if static_shapes or (static_shapes is None and (marks or dynamic is not None or static_default)):
        return marks
    fixed = {dim % len(sizes) for dim in static_marks(tensor)}
    return {dim: Unnamed(2) for dim, size in enumerate(sizes) if size > 1 and dim not in fixed} | marks


def request_for(symbols: Symbols, marks: Mapping[int, Mark]) -> Any:
    """Compares equal for the same marks, without adding a guard."""
    return symbols, {dim: (size_key(mark),) if isinstance(mark, SymInt) else mark for dim, mark in marks.items()}


def marked_shape(symbols: Symbols, tensor: Tensor, marks: Mapping[int, Mark]) -> list[Size]:
    sizes = [hint_of(size) for size in tensor.shape]
    return [_symbol(symbols, marks[dim], size) if dim in marks else size for dim, size in enumerate(sizes)]


def _symbol(symbols: Symbols, mark: Mark, size: int) -> Size:
    if isinstance(mark, Unnamed):
        return symbols.declare(symbols.unused_name(), size, *mark)
    if isinstance(mark, str):
        return symbols.named(mark, size)
    if not isinstance(mark, SymInt) or mark.node.shape_env is not symbols.env:
        raise TypeError(f"a dynamic dimension takes a name, None, or a SymInt of this mode, not {mark!r}")
    if mark.node.hint != size:
        raise ValueError(f"the hint of {mark} is {mark.node.hint}, but the dimension has size {size}")
    return mark
