"""What a fake tensor is, apart from where it starts in its storage."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import SymInt, Tensor

from torch_fake.engine.parts.devices import to_carrier

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine

Size = Any  # an int or a SymInt
_FIRST_SWEEP = 64


def size_key(size: Size) -> Any:
    """Something hashable that equal sizes share, found without adding a guard."""
    return size if type(size) is int else size.node.expr


def hint_of(size: Size) -> Any:
    """The size in the example run, or None if it depends on data."""
    return size if type(size) is int else size.node.hint


def simplified(size: Size) -> Size:
    """An int, if the size can have only one value."""
    number = size if type(size) is int else size.node.maybe_as_int()
    return size if number is None else number


class Metadata:
    """Interned per mode, so that a cache key hashes and compares it by identity.

    The storage offset is left out: `x[0]`, `x[1]`, ... share their cache entries.
    """

    __slots__ = (
        "__weakref__", "carrier", "conj", "dense_nbytes", "device", "dtype", "engine",
        "inference", "neg", "numel", "shape", "stride", "symbolic",
    )  # fmt: skip

    engine: Engine
    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    carrier: torch.device
    conj: bool
    neg: bool
    inference: bool
    symbolic: bool
    numel: Size
    dense_nbytes: Size | None  # the bytes that it spans, if it has no gaps and no overlaps

    def __repr__(self) -> str:
        bits = "".join(f", {name}" for name in ("conj", "neg", "inference") if getattr(self, name))
        return f"Metadata({self.shape}, stride={self.stride}, {self.dtype}, {self.device}{bits})"


class Interned:
    """A mode's live `Metadata`. Dead entries are swept, since an interrupt inside a weak callback would be lost."""

    def __init__(self) -> None:
        self._table: dict[Any, weakref.ref[Metadata]] = {}
        self._sweep_at = _FIRST_SWEEP

    def get(self, key: Any) -> Metadata | None:
        reference = self._table.get(key)
        return None if reference is None else reference()

    def add(self, key: Any, meta: Metadata) -> None:
        if len(self._table) >= self._sweep_at:
            self._table = {key: each for key, each in list(self._table.items()) if each() is not None}
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._table))
        self._table[key] = weakref.ref(meta)

    def __len__(self) -> int:
        return len(self._table)


def intern(
    engine: Engine,
    shape: Sequence[Size],
    stride: Sequence[Size],
    dtype: torch.dtype,
    device: torch.device,
    conj: bool = False,
    neg: bool = False,
    inference: bool | None = None,
) -> Metadata:
    shape, stride = tuple(shape), tuple(stride)
    if inference is None:
        inference = torch.is_inference_mode_enabled()
    sizes: tuple[Any, ...] = shape + stride
    symbolic = SymInt in map(type, sizes)
    if symbolic:
        shape, stride = tuple(map(simplified, shape)), tuple(map(simplified, stride))
        symbolic = SymInt in map(type, shape + stride)
        # Two environments can each have a symbol of the same name.
        sizes = tuple([size if type(size) is int else (size.node.expr, size.node.shape_env) for size in shape + stride])
    key = (sizes, dtype, device, conj, neg, inference)
    meta = engine.interned.get(key)
    if meta is None:
        meta = Metadata()
        meta.engine, meta.shape, meta.stride, meta.dtype = engine, shape, stride, dtype
        meta.device, meta.carrier = device, to_carrier(device)
        meta.conj, meta.neg, meta.inference, meta.symbolic = conj, neg, inference, symbolic
        meta.numel = math.prod(shape)
        meta.dense_nbytes = meta.numel * dtype.itemsize if _is_dense(shape, stride) else None
        engine.interned.add(key, meta)
    return meta


def metadata_like(engine: Engine, tensor: Tensor, device: torch.device, inference: bool | None = None) -> Metadata:
    conj, neg = tensor.is_conj(), tensor.is_neg()
    return intern(engine, tensor.shape, tensor.stride(), tensor.dtype, device, conj, neg, inference)


def comparable(value: Metadata | SymInt) -> Any:
    """The same for equal values, also if one was made before a symbol was replaced."""
    if isinstance(value, SymInt):
        return size_key(value)
    return intern(
        value.engine, value.shape, value.stride, value.dtype, value.device, value.conj, value.neg, value.inference
    )


def _is_dense(shape: tuple[Size, ...], stride: tuple[Size, ...]) -> bool:
    """Whether the dimensions, in some order, tile a span exactly. With symbols, only where that is plain to see."""
    sizes_by_stride = {size_key(step): size for size, step in zip(shape, stride, strict=True) if size_key(size) != 1}
    expected: Size = 1
    for _ in range(sum(size_key(size) != 1 for size in shape)):
        size = sizes_by_stride.pop(size_key(expected), None)
        if size is None:
            return False
        expected = expected * size
    return True


def strides_following(shape: Sequence[Size], example_shape: Sequence[int], example_stride: Sequence[int]) -> list[Size]:
    """Formulas that give the example's strides at its sizes, and keep its order and its gaps at others."""
    stride: list[Size] = list(example_stride)
    span: Size = 1
    example_span = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (example_stride[dim], example_shape[dim] != 1, -dim)):
        step, size = example_stride[dim], shape[dim]
        if step == 0:
            continue
        if type(size) is not int and example_shape[dim] == 1 and step < example_span:
            step = example_span  # the example's stride is never used, and would overlap at any other size
        if step >= example_span:
            gap = step - example_span
            stride[dim] = span if gap == 0 else span + gap if gap % example_span else span * (step // example_span)
        if size_key(size) != 1:
            span, example_span = stride[dim] * _at_least_one(size), step * max(example_shape[dim], 1)
    return stride


def _at_least_one(size: Size) -> Size:
    return max(size, 1) if type(size) is int else torch.sym_max(size, 1) if hint_of(size) == 0 else size


def span_nbytes(meta: Metadata, offset: Size = 0) -> Size:
    """The least storage that holds the tensor."""
    if size_key(meta.numel) == 0:
        return 0
    if meta.dense_nbytes is not None and size_key(offset) == 0:
        return meta.dense_nbytes
    last = sum((size - 1) * step for size, step in zip(meta.shape, meta.stride, strict=True))
    return (offset + last + 1) * meta.dtype.itemsize
