"""Asking whether a tensor is fake, through any wrappers."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_fake.engine.dispatch import Engine
from torch_fake.engine.tensors.tensor import FakeTensor


def _wrapped_by(tensor: Any) -> list[Any]:
    if is_traceable_wrapper_subclass(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return [torch._C._functorch.get_unwrapped(tensor)]
    if torch._is_functional_tensor(tensor):
        return [torch._from_functional_tensor(tensor)]
    return [tensor.elem] if type(tensor).__name__ == "FunctionalTensor" else []


def maybe_get_fake_mode(tensor: object) -> Engine | None:
    """The mode of a fake, or of the fakes inside a wrapper such as DTensor. None for anything else."""
    if isinstance(tensor, FakeTensor):
        return tensor.fake_mode
    if not isinstance(tensor, Tensor):
        return None
    return next(filter(None, map(maybe_get_fake_mode, _wrapped_by(tensor))), None)


def is_fake(tensor: object) -> bool:
    return maybe_get_fake_mode(tensor) is not None
