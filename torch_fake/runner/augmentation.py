"""The few random floats that place a crop or pick a scale are really drawn, as a part of loading data."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.engine.arguments import Args, Kwargs, map_tensors
from torch_fake.engine.observers import Hook, Observer
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.devices import CPU
from torch_fake.engine.parts.values import literal
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.integrations.common.data_loading import LOADING_FOLDERS

_MOST_DRAWN = 64
_DRAWS = {"rand", "randn", "uniform_", "normal_"}


class AugmentationDraws(Observer):
    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        if not op.is_aten or op.name not in _DRAWS or not result.is_cpu or not 1 < result.numel() <= _MOST_DRAWN:
            return None
        return lambda args, kwargs, result: _draw(op, args, kwargs, result)


def _draw(op: Operator, args: Args, kwargs: Kwargs, result: FakeTensor) -> None:
    fills_its_storage = result.is_contiguous() and result._contents.nbytes == result.nbytes
    if fills_its_storage and _is_loading_data():
        func, args, kwargs = result.fake_mode.generators.bind(op, CPU, args, kwargs, now=True)
        with real_kernels(), DisableTorchFunction():
            args, kwargs = map_tensors(lambda fake: torch.empty(result.shape, dtype=result.dtype), (args, kwargs))
            result._contents.learn(literal(func(*args, **kwargs)))


def _is_loading_data() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not any(folder in frame.f_code.co_filename for folder in LOADING_FOLDERS):
        frame = frame.f_back
    return frame is not None
