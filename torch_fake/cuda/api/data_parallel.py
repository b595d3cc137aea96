"""`nn.DataParallel`, whose copies between GPUs are written in C++ and whose replicas run on threads of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fake.cuda.api.bindings import binding
from torch_fake.engine.parts.devices import CPU, as_device
from torch_fake.patching import patch


@binding("_broadcast")
def broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(as_device(index), non_blocking=True) for index in devices]


@binding("_broadcast_coalesced")
def broadcast_all(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(as_device(index), non_blocking=True) for tensor in tensors] for index in devices]


@binding("_scatter")
def scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [chunk.to(as_device(index), non_blocking=True) for chunk, index in zip(chunks, devices, strict=False)]


@binding("_gather")
def gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    device = CPU if destination == -1 else as_device(destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


patch("torch.cuda.nccl", "is_available", why="DataParallel would reduce through real NCCL")(
    lambda original, tensors: False
)
patch("torch.nn.parallel._functions", "_get_stream", why="torch would cache the virtual streams")(
    lambda original, device: torch.cuda.current_stream(device)
)


@patch("torch.nn.parallel", "parallel_apply", why="its threads would be outside the mode")
@patch("torch.nn.parallel.data_parallel", "parallel_apply", why="its threads would be outside the mode")
def apply_in_turn(
    original: Callable[..., Any], modules: Sequence[Any], inputs: Sequence[Any], kwargs_tup: Any = None,
    devices: Any = None,
) -> list[Any]:  # fmt: skip
    outputs = []
    for index, (module, given) in enumerate(zip(modules, inputs, strict=True)):
        args = given if isinstance(given, (list, tuple)) else (given,)
        first = next((arg.device for arg in args if isinstance(arg, Tensor) and arg.is_cuda), None)
        with torch.cuda.device(devices[index] if devices else first):
            outputs.append(module(*args, **(kwargs_tup[index] if kwargs_tup else {})))
    return outputs
