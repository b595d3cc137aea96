"""Traceable wrapper subclasses, such as DTensor and jagged nested tensors: the same wrapper around fakes."""

import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from torch_fake._torch.subclasses import NESTED_TENSOR_MODULE, is_traceable_wrapper_subclass
from torch_fake.engine.queries import maybe_get_fake_mode
from torch_fake.engine.tensors.conversion import OTHER_KINDS, Converter, as_intermediate
from torch_fake.patching import patch
from torch_fake.patching.activation import ordinary_autograd, unset_fake_temporarily


def _convert(converter: Converter, real: Any) -> Any:
    if not is_traceable_wrapper_subclass(real):
        return NotImplemented
    if maybe_get_fake_mode(real) is converter.engine:
        return real
    return converter.remembered(cast(Tensor, real), lambda: _rewrap(converter, real))


def _rewrap(converter: Converter, real: Any) -> Tensor:
    names, context = real.__tensor_flatten__()
    parts = {name: getattr(real, name) for name in names}
    fakes = {name: converter.convert(part) if isinstance(part, Tensor) else part for name, part in parts.items()}
    if real.is_nested:
        _share_ragged_sizes(parts, fakes)
    with ordinary_autograd(), converter.engine:
        fake = type(real).__tensor_unflatten__(fakes, context, real.shape, real.stride())
        return fake.requires_grad_(real.requires_grad) if real.is_leaf else as_intermediate(fake.detach())


def _share_ragged_sizes(parts: dict[str, Any], fakes: dict[str, Any]) -> None:
    """A jagged dimension is named after the tensor that holds its offsets."""
    names = sys.modules[NESTED_TENSOR_MODULE]._tensor_symint_registry
    for name, part in parts.items():
        if part in names:
            names[fakes[name]] = names[part]


@patch(NESTED_TENSOR_MODULE, "_nt_view_dummy", why="torch would cache a fake for the rest of the process")
def _real_placeholder(original: Callable[[], Tensor]) -> Tensor:
    with unset_fake_temporarily(), torch.inference_mode(False):
        return original()


OTHER_KINDS.append(_convert)
