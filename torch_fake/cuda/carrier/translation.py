"""Translates between `cuda:N`, which Python sees, and the carrier device `meta:N`, which C++ sees."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.cuda import foreach_type_lists
from torch_fake._torch.tensors import TensorBase, raw_device
from torch_fake.cuda.machine import current_machine
from torch_fake.engine.parts.devices import as_device, before_first_gpu_tensor, from_carrier, to_carrier
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.patching import patch, ways
from torch_fake.patching.activation import this_thread
from torch_fake.patching.interrupts import Undo

_CARRIER_WORDS = (
    (r"\bmeta:(\d)", r"cuda:\1"),
    (r"\bMeta(\w+)Type\b", r"torch.cuda.\1Tensor"),
    (r"\btorch\.meta\.", "torch.cuda."),
)


def hide_carrier(error: Exception) -> None:
    """For an error that C++ raised about tensors on a GPU."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        for pattern, replacement in _CARRIER_WORDS:
            error.args = (re.sub(pattern, replacement, error.args[0]),)


def _device(tensor: Tensor) -> torch.device:
    device = raw_device(tensor)
    return device if this_thread.engine is None else from_carrier(device)


def _is_cuda(tensor: Tensor) -> bool:
    return _device(tensor).type == "cuda"


def _is_meta(tensor: Tensor) -> bool:
    return _device(tensor).type == "meta"


_of_wrappers = functools.partial(patch, why="DTensor and its like would show the carrier's device", way=ways.value)
_of_wrappers("torch:Tensor", "device")(lambda original: property(_device))
_of_wrappers("torch:Tensor", "is_cuda")(lambda original: property(_is_cuda))
_of_wrappers("torch:Tensor", "is_meta")(lambda original: property(_is_meta))


def _set_grad(tensor: FakeTensor, grad: Any) -> None:
    if isinstance(grad, Tensor) and grad.device != tensor.device:
        raise RuntimeError(f"attempting to assign a gradient on {grad.device} to a tensor on {tensor.device}.")
    TensorBase.grad.__set__(tensor, grad)


def _name_devices_of_gradients() -> None:
    FakeTensor.grad = property(TensorBase.grad.__get__, _set_grad, TensorBase.grad.__delete__)  # type: ignore[assignment]


before_first_gpu_tensor(_name_devices_of_gradients)


@patch("torch:Tensor", "_make_wrapper_subclass", why="a wrapper on a GPU needs the carrier too", way=ways.value)
def _with_carrier(original: Callable[..., Tensor]) -> Any:
    def make_wrapper_subclass(*args: Any, **kwargs: Any) -> Tensor:
        if this_thread.engine is not None:
            if kwargs.get("device") is not None:
                kwargs["device"] = carrier_for(kwargs["device"])
            elif len(args) > 7 and args[7] is not None:
                args = (*args[:7], carrier_for(args[7]), *args[8:])
        return original(*args, **kwargs)

    return staticmethod(make_wrapper_subclass)


def carrier_for(device: Any) -> torch.device:
    device = as_device(device)
    return to_carrier(current_machine().engine.resolve_device(device)) if device.type == "cuda" else device


@patch("torch._C", "_group_tensors_by_device_and_dtype", why="its keys would be the carrier's devices")
def group_tensors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return {(from_carrier(device), dtype): group for (device, dtype), group in original(*args, **kwargs).items()}


def _leave(types: list[Any]) -> None:
    if FakeTensor in types:
        types.remove(FakeTensor)


@patch(
    "torch.utils._foreach_utils",
    "_foreach_supported_types",
    why="optimizers and clipping use foreach kernels only for the listed types",
    way=ways.custom,
)
def _join_foreach_types(undo: list[Undo]) -> None:
    for types in foreach_type_lists():
        undo.append(functools.partial(_leave, types))
        types.append(FakeTensor)
