"""Making and rewiring tensors below the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

make_wrapper = _C.TensorBase._make_wrapper_subclass
shallow_copy = _C.TensorBase._make_subclass  # (class, tensor): the same geometry and storage, and no history
raw_device = _C.TensorBase.device.__get__
raw_storage = _C.TensorBase.untyped_storage
raw_nbytes = _C.StorageBase.nbytes
raw_storage_device = _C.StorageBase.device.__get__
get_data = _C.TensorBase.data.__get__
set_data = _C.TensorBase.data.__set__
# (view, base): swaps the storage and keeps the view's geometry, symbolic or not.
share_storage = torch._functionalize_unsafe_set
# Raw access to the storage, such as DLPack's, then raises instead of handing out a null pointer.
forbid_raw_access = _C._set_throw_on_mutable_data_ptr
InferenceMode = _C._InferenceMode
TensorBase = _C.TensorBase

_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


def set_geometry(tensor: Tensor, storage: Any, offset: Any, shape: Sequence[Any], stride: Sequence[Any]) -> None:
    """Like `set_`, but growing the storage allocates nothing, whatever device it is on."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        _SET_STORAGE._op_dk(_C.DispatchKey.Meta, tensor, storage, offset, shape, stride)


def set_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    _C._set_conj(tensor, conj)
    _C._set_neg(tensor, neg)
