"""`x[...]` on fakes. C++ makes tensors of lists and numbers in its own way for the meta device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.cuda import ASSIGNS_NUMBERS_AS_TENSORS
from torch_fake._torch.tensors import TensorBase
from torch_fake.engine.diagnostics.errors import DataDependentOutputException
from torch_fake.engine.parts.devices import before_first_gpu_tensor
from torch_fake.engine.tensors.list_elements import with_first_element_wrapped
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.values.unknown_positions import at_first_positions, forget_values

_PLAIN = {int, slice, type(None), type(...), bool, FakeTensor}
_LONGEST_LIST_OF_INDICES = 31


def _is_sequence(index: Any) -> bool:
    return hasattr(index, "__len__") and not isinstance(index, (Tensor, str)) and getattr(index, "ndim", 1) > 0


def _stands_for_tuple(index: Any) -> bool:
    """As in old NumPy, a short list that holds slices or sequences has an item for each dimension."""
    if not isinstance(index, list) or len(index) > _LONGEST_LIST_OF_INDICES:
        return isinstance(index, tuple)
    return any(item is None or item is ... or isinstance(item, (slice, Tensor)) or _is_sequence(item) for item in index)


def _on_device(index: Any, tensor: FakeTensor) -> Any:
    if not _is_sequence(index):
        return index
    if not tensor.is_cuda:
        return with_first_element_wrapped(index)
    with tensor.fake_mode:
        positions = torch.tensor(index, device="cpu")
        return positions.to(tensor.device, None if positions.dtype in (torch.bool, torch.uint8) else torch.int64)


def with_tensors(index: Any, tensor: FakeTensor) -> Any:
    if type(index) in _PLAIN or (type(index) is tuple and _PLAIN.issuperset(map(type, index))):
        return index
    return tuple(_on_device(item, tensor) for item in index) if _stands_for_tuple(index) else _on_device(index, tensor)


def _get(tensor: Any, index: Any) -> Tensor:
    try:
        return TensorBase.__getitem__(tensor, with_tensors(index, tensor))
    except DataDependentOutputException:
        if (index := at_first_positions(tensor, index)) is None:
            raise
    return _get(tensor, index)


def _set(tensor: Any, index: Any, value: Any) -> None:
    if ASSIGNS_NUMBERS_AS_TENSORS and type(value) in (int, float, bool) and tensor.is_cuda:
        with tensor.fake_mode:  # a number stays on the host, so that a mask needs no positions
            value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
    try:
        TensorBase.__setitem__(tensor, with_tensors(index, tensor), value)
    except DataDependentOutputException:
        if (index := at_first_positions(tensor, index)) is None:
            raise
        _set(tensor, index, value)
        forget_values(tensor)


@functools.cache
def take_over_indexing() -> None:
    """Fakes keep this for good, since they are indexed after their mode has exited too."""
    FakeTensor.__getitem__, FakeTensor.__setitem__ = _get, _set  # type: ignore[method-assign]


before_first_gpu_tensor(take_over_indexing)
