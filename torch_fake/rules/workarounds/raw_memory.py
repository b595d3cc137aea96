"""Calls that go for a tensor's memory without dispatching, and would find a null pointer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from torch_fake._torch.dispatcher import run_composite
from torch_fake.engine import patches
from torch_fake.engine.arguments import map_tensors, tensors_in
from torch_fake.engine.diagnostics.errors import DataDependentOutputException
from torch_fake.engine.tensors.tensor import FakeTensor

_MAY_SHARE_TYPE = torch.ops.aten._has_compatible_shallow_copy_type.default
_libraries: list[torch.library.Library] = []


def _may_share_type(first: Tensor, second: Tensor) -> bool:
    """Whether `first.data = second` is allowed. Two fakes may be on any devices; a real tensor never takes a fake."""
    fakes = isinstance(first, FakeTensor), isinstance(second, FakeTensor)
    return all(fakes) if any(fakes) else run_composite(_MAY_SHARE_TYPE, first, second)


def _guard_data_assignment(undo: list[patches.Undo]) -> None:
    """Stays after the mode has exited, as its fakes do. Only Python subclasses and modes have this dispatch key."""
    if not _libraries:
        _libraries.append(torch.library.Library("aten", "IMPL"))
        _libraries[0].impl(_MAY_SHARE_TYPE, _may_share_type, "PythonTLSSnapshot")


patches.while_held(_guard_data_assignment)


@patches.replaces(torch.utils.dlpack, "to_dlpack")
@patches.replaces(torch, "to_dlpack")
def to_dlpack(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return tensor.__dlpack__() if isinstance(tensor, FakeTensor) else original(tensor, *args, **kwargs)


def from_unknown_elements(build: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([loss, accuracy])` reads its elements one by one. If any is unknown, so is the result."""
    try:
        return build(*args, **kwargs)
    except DataDependentOutputException:
        data = args[0] if args else kwargs.pop("data", None)
        if not isinstance(data, (list, tuple)) or not tensors_in(data):
            raise
    stand_ins = map_tensors(lambda element: torch.zeros(element.shape, dtype=element.dtype, device="cpu"), data)
    like = build(stand_ins, *args[1:], **kwargs)
    return torch.empty_like(like).requires_grad_(like.requires_grad)


@patches.replaces(torch.jit, "trace", "trace_module")
def trace_unchecked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The check compares the numbers of two runs."""
    return original(*args, **{**kwargs, "check_trace": False})
