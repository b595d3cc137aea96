"""Fakes that no cached plan makes: outputs of handlers, converted tensors and literals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake._torch.tensors import raw_storage
from torch_fake.engine.parts.contents import Origin, new_contents
from torch_fake.engine.parts.devices import META
from torch_fake.engine.parts.metadata import Size, intern, metadata_like, span_nbytes
from torch_fake.engine.parts.values import is_small, literal
from torch_fake.engine.tensors.tensor import FakeTensor, new_fake

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine


def contiguous_strides(shape: Sequence[Size]) -> list[Size]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * (max(size, 1) if type(size) is int else size)
    return strides[::-1]


def unknown_fake(
    engine: Engine,
    origin: Origin,
    shape: Sequence[Size],
    dtype: torch.dtype,
    device: torch.device,
    stride: Sequence[Size] | None = None,
) -> FakeTensor:
    """Observers do not hear of it, so it must be the result of an observed handler."""
    meta = intern(engine, shape, contiguous_strides(shape) if stride is None else stride, dtype, device)
    return new_fake(meta, new_contents(span_nbytes(meta), origin))


def known_fake(engine: Engine, origin: Origin, real: Tensor, device: torch.device) -> FakeTensor:
    """A fake with the layout and values of a real CPU tensor, which it takes over. Also for observed handlers."""
    with real_kernels(), DisableTorchFunction():
        storage = raw_storage(real)
        contents = new_contents(storage.nbytes(), origin)
        shared = not storage.resizable()  # numpy's memory
        if real.is_cpu and device != META and (shared or is_small(contents.nbytes, real.itemsize)):
            contents.value = literal(real.detach(), shared=shared)
        meta, offset = metadata_like(engine, real, device), real.storage_offset()
    return new_fake(meta, contents, offset)


def allocate_bytes(engine: Engine, origin: Origin, nbytes: Size, device: torch.device) -> FakeTensor:
    """A new storage, made by an `empty` that observers see and that no other mode does."""
    options = {"dtype": torch.uint8, "device": device}
    with real_kernels(), DisableTorchFunction():
        tensor = engine.__torch_dispatch__(torch.ops.aten.empty.memory_format, (), ([nbytes],), options)
    tensor._contents.origin = origin
    return tensor
