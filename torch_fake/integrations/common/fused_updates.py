"""Operators that stand for libraries' fused optimizer kernels: one pass over their tensors, with no temporaries."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_fake.costs.records import Cost, costs_changed, define


@functools.cache
def fused_update(name: str) -> Any:
    """An operator of `(updated, read)`, two lists of tensors. Reports show it as `torch_fake.<name>`."""
    torch.library.define(f"torch_fake::{name}", "(Tensor(a!)[] updated, Tensor[] read) -> ()")
    define([f"torch_fake.{name}"], Cost("foreach", bytes=lambda call: call.bytes_read + call.bytes_written))
    costs_changed()
    return getattr(torch.ops.torch_fake, name).default
