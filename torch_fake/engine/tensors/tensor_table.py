"""A weak table by tensor identity that holds no weak reference to a tensor, since `swap_tensors` refuses those."""

import sys
import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torch_fake._torch.tensors import raw_storage

Value = TypeVar("Value")


def _storage_of(tensor: Tensor) -> Any:
    try:
        return raw_storage(tensor)
    except RuntimeError:  # a sparse tensor has only those of its parts
        return raw_storage(tensor._values() if tensor.layout is torch.sparse_coo else tensor.detach().values())


def _references(entry: tuple[Any, Any]) -> int:
    return sys.getrefcount(entry[0])


_ONLY_OURS = _references(({}, None))


class TensorTable(Generic[Value]):
    """A tensor is known by its `__dict__`, which moves with its content in a swap. Entries go with the storage.

    Those of dead views of a live storage are swept whenever the storage's entries have doubled.
    """

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, Value]]] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Value | None:
        entry = self._by_storage.get(_storage_of(tensor), {}).get(id(vars(tensor)))
        return None if entry is None else entry[1]

    def __setitem__(self, tensor: Tensor, value: Value) -> None:
        entries = self._by_storage.setdefault(_storage_of(tensor), {})
        if len(entries).bit_count() == 1:
            for key, entry in list(entries.items()):
                if _references(entry) <= _ONLY_OURS:
                    entries.pop(key, None)
        entries[id(vars(tensor))] = vars(tensor), value
