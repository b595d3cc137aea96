"""Asking whether a tensor is fake, through any wrappers."""

from torch import Tensor

from torch_fake._torch.classes import wrapped_by
from torch_fake.engine.dispatch import Engine
from torch_fake.engine.tensors.tensor import FakeTensor


def maybe_get_fake_mode(tensor: object) -> Engine | None:
    """The mode of a fake, or of the fakes inside a wrapper such as DTensor. None for anything else."""
    if isinstance(tensor, FakeTensor):
        return tensor.fake_mode
    if not isinstance(tensor, Tensor):
        return None
    return next(filter(None, map(maybe_get_fake_mode, wrapped_by(tensor))), None)


def is_fake(tensor: object) -> bool:
    return maybe_get_fake_mode(tensor) is not None
