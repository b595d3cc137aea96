"""Initialisers in `torch.nn.init` that look at the numbers they draw."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_fake.engine.queries import maybe_get_fake_mode
from torch_fake.engine.values.policies import recorder_of
from torch_fake.patching import Scope, patch

_LEAST_IN_FLOAT32 = 1e-30


def _is_really_drawn(tensor: Tensor) -> bool:
    mode = maybe_get_fake_mode(tensor)
    return mode is None or mode.propagate_real_tensors or (mode.shape_env is None and tensor.numel() == 1)


@patch("torch.nn.init", "_no_grad_trunc_normal_", why="its rejection sampling branches on the values")
def trunc_normal(
    original: Callable[..., Tensor], tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> Tensor:
    """The same distribution without the loop, so that a tracer can record it."""
    mode = maybe_get_fake_mode(tensor)
    if mode is not None and not tensor.is_meta and (recorder := recorder_of(mode)) is not None:
        fill = functools.partial(original, mean=mean, std=std, a=a, b=b)
        recorder.record_initialiser("trunc_normal_", fill, tensor, generator)
        return tensor
    if _is_really_drawn(tensor):
        return original(tensor, mean, std, a, b, generator=generator)
    with torch.no_grad():
        std = -std if a + b > 2 * mean else std  # mirrored into the lower tail, where probabilities are precise
        low, high = sorted(math.erfc((mean - bound) / std / math.sqrt(2)) / 2 for bound in (a, b))
        if not high:  # too far out for any float
            return original(tensor, mean, abs(std), a, b, generator=generator)
        return tensor.copy_(_normal_quantiles(tensor, low, high, generator) * std + mean).clamp_(a, b)


@patch("torch.nn.init", "_no_grad_trunc_normal_", why="one draw does for all", scope=Scope.SHAPES_ONLY)
def draw_once(
    original: Callable[..., Tensor], tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> Tensor:
    if _is_really_drawn(tensor):
        return original(tensor, mean, std, a, b, generator=generator)
    with torch.no_grad():
        return tensor.normal_(mean, std, generator=generator)


def _normal_quantiles(like: Tensor, low: float, high: float, generator: Any) -> Tensor:
    """Inverse transform sampling, between two probabilities."""
    dtype = torch.float64 if high < _LEAST_IN_FLOAT32 else torch.promote_types(like.dtype, torch.float32)
    low = max(low, high * torch.finfo(dtype).eps / 2)  # the quantile of 0 is infinite
    return torch.special.ndtri(torch.empty_like(like, dtype=dtype).uniform_(low, high, generator=generator))
