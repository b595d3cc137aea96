"""`torch.cuda.FloatTensor` and its like, `Tensor.type` and `Tensor.new`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor

from torch_fake.engine.parts.devices import BARE_CUDA, as_device
from torch_fake.engine.tensors.list_elements import with_first_element_wrapped
from torch_fake.patching import patch, ways
from torch_fake.patching.activation import depth, this_thread
from torch_fake.patching.interrupts import Undo
from torch_fake.patching.proxies import original_of

Original = Callable[..., Any]
_NAMES = [
    f"{kind}Tensor" for kind in ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")
]


def _construct(dtype: torch.dtype, usual: torch.device, *args: Any, device: Any = None) -> Tensor:
    device = usual if device is None else as_device(device)
    if device.type != "cuda":
        raise RuntimeError(f"legacy constructor expects device type: cuda but device type: {device.type} was passed")
    if all(isinstance(size, (int, SymInt)) for size in args):
        return torch.empty(args or (0,), dtype=dtype, device=device)
    (source,) = args
    if isinstance(source, torch.Size):
        return torch.empty(source, dtype=dtype, device=device)
    if isinstance(source, (torch.UntypedStorage, torch.TypedStorage)):
        return torch.empty(0, dtype=dtype, device=source.device).set_(source)
    if not isinstance(source, Tensor):
        return torch.tensor(source, dtype=dtype, device=device)
    if not source.is_cuda or source.dtype is not dtype:
        raise TypeError(f"expected a {dtype} tensor on a GPU, but got {source.type()}")
    return torch.ops.aten.alias(source)


def _construct_sparse(dtype: torch.dtype, usual: torch.device, *args: Any, device: Any = None) -> Tensor:
    device = usual if device is None else device
    if args and isinstance(args[0], Tensor):
        return torch.sparse_coo_tensor(*args, dtype=dtype, device=device)
    size = args[0] if args and isinstance(args[0], torch.Size) else args or (0,)
    return torch.empty(size, dtype=dtype, layout=torch.sparse_coo, device=device)


def _construct_on_cpu(original: Original, /, *args: Any, **options: Any) -> Tensor:
    return original(*map(with_first_element_wrapped, args), **options)


class _LegacyType(type):
    original: Any
    is_cuda, is_sparse, is_sparse_csr, layout = True, False, False, torch.strided

    @property
    def dtype(cls) -> torch.dtype:
        return cls.original.dtype

    def __call__(cls, *args: Any, **options: Any) -> Tensor:
        if this_thread.engine is None:
            return cls.original(*args, **options)
        return _construct(cls.dtype, BARE_CUDA, *args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        is_dense = isinstance(instance, Tensor) and instance.layout is torch.strided
        return is_dense and instance.is_cuda and instance.dtype is cls.dtype  # type: ignore[attr-defined]


_BUILDS_IN_CPP = "legacy constructors pick the device and read lists in C++"

for _name in _NAMES:
    _namespace = {"__module__": "torch.cuda", "original": getattr(torch.cuda, _name)}
    _kind = _LegacyType(_name, (), _namespace)
    patch("torch.cuda", _name, why="it would initialise real CUDA", way=ways.attribute)(lambda kind=_kind: kind)
    patch("torch", _name, why=_BUILDS_IN_CPP, way=ways.torch_class)(
        functools.partial(_construct_on_cpu, getattr(torch, _name))
    )


def _cuda_dtype(kind: Any) -> torch.dtype | None:
    """The dtype, if `kind` is one of CUDA's tensor types or its name."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else kind
    if isinstance(name, str) and name.removeprefix("torch.cuda.") in _NAMES and name.startswith("torch.cuda."):
        return getattr(torch.cuda, name.removeprefix("torch.cuda.")).dtype
    return None


@patch("torch:Tensor", "type", why="it would name the carrier, or initialise real CUDA", way=ways.method)
def _type(original: Original, tensor: Tensor, /, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if dtype is None:
        name = original(tensor)
        return name.replace(".meta.", ".cuda.") if tensor.is_cuda else name
    if (on_gpu := _cuda_dtype(dtype)) is not None:
        return tensor.to(tensor.device if tensor.is_cuda else BARE_CUDA, on_gpu, non_blocking, **options)
    return original(tensor, original_of(dtype), non_blocking, **options)


@patch("torch:Tensor", "new", why=_BUILDS_IN_CPP, way=ways.method)
def _new(original: Original, tensor: Tensor, /, *args: Any, **options: Any) -> Tensor:
    if tensor.is_cuda and tensor.layout is torch.strided:
        return _construct(tensor.dtype, tensor.device, *args, **options)
    if tensor.is_cuda and tensor.layout is torch.sparse_coo:
        return _construct_sparse(tensor.dtype, tensor.device, *args, **options)
    return original(tensor, *map(with_first_element_wrapped, args), **options)


class _DefaultType(threading.local):
    is_cuda = False


_default_type = _DefaultType()


def _use_cuda_by_default(on: bool) -> None:
    if on or _default_type.is_cuda:
        torch.set_default_device(BARE_CUDA if on else None)
    _default_type.is_cuda = on


@patch("torch:Tensor", "__new__", why=_BUILDS_IN_CPP, way=ways.value)
def _with_default_type(original: Original) -> Any:
    @functools.wraps(original)  # Dynamo checks the signature as it loads
    def new(cls: type, /, *args: Any, **options: Any) -> Any:
        is_on_gpu = cls is Tensor and _default_type.is_cuda and this_thread.engine is not None
        if not is_on_gpu or (args and isinstance(args[0], Tensor)):
            return original(cls, *map(with_first_element_wrapped, args), **options)
        return _construct(torch.get_default_dtype(), BARE_CUDA, *args, **options)

    return staticmethod(new)


def _back_to_the_cpu() -> None:
    if not depth():  # patches are also lifted for a moment whenever torch imports a part of itself
        _use_cuda_by_default(False)


@patch("torch", "set_default_tensor_type", why="a CUDA default must end with the mode", way=ways.custom)
def _end_default_with_the_mode(undo: list[Undo]) -> None:
    undo.append(_back_to_the_cpu)


@patch("torch._C", "_set_default_tensor_type", why="C++ would initialise CUDA, and make it every thread's default")
def _set_default_type(original: Original, kind: Any) -> None:
    is_cuda = _cuda_dtype(kind) is not None
    original(original_of(getattr(torch, kind.__name__) if is_cuda else kind))
    _use_cuda_by_default(is_cuda)
