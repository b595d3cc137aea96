"""`copy.deepcopy` of real tensors, giving fakes."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter, UninitializedParameter, is_lazy
from typing_extensions import Self

from torch_fake.engine.dispatch import Engine
from torch_fake.engine.tensors.conversion import Converter
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.patching import patch, registry, ways
from torch_fake.patching.activation import this_thread
from torch_fake.patching.interrupts import Block, Undo


class _Copying(threading.local):
    def __init__(self) -> None:
        self.engines: list[Engine] = []


_copying = _Copying()


class FakeCopyMode(Block):
    """Inside it, `copy.deepcopy` gives fakes of `fake_mode` for real tensors and parameters, and copies no data."""

    def __init__(self, fake_mode: Engine) -> None:
        self.fake_mode = fake_mode

    def _way_back(self) -> Undo:
        return functools.partial(self._leave, len(_copying.engines))

    def _enter(self) -> Self:
        registry.hold((FakeCopyMode, len(_copying.engines)))
        _copying.engines.append(self.fake_mode)
        return self

    def _leave(self, level: int) -> None:
        del _copying.engines[level:]
        registry.release((FakeCopyMode, level))


def _copy_as_fake(engine: Engine, real: Tensor, memo: dict[Any, Any]) -> Tensor:
    if is_lazy(real):
        kind: Any = type(real)
        with engine:
            return memo.setdefault(id(real), kind(real.requires_grad, real.device, real.dtype))
    # One converter per deepcopy: ties within it are kept, and two copies share nothing.
    if Converter not in memo:
        memo[Converter] = Converter(engine)
    fake = memo[id(real)] = memo[Converter].convert(real)
    vars(fake).update(copy.deepcopy(vars(real), memo))
    return fake


def _deepcopy(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def deepcopy(real: Tensor, memo: dict[Any, Any]) -> Tensor:
        if _copying.engines and not _copying.engines[-1].is_our_fake(real):
            return _copy_as_fake(_copying.engines[-1], real, memo)
        engine = this_thread.engine
        if engine is None or is_lazy(real) or type(real).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return original(real, memo)
        return copy.deepcopy(engine.converter.adopt(real, "copy.deepcopy"), memo)

    return deepcopy


for _kind in (Tensor, Parameter, UninitializedParameter, FakeTensor):
    patch(_kind, "__deepcopy__", way=ways.value, why="a deep copy of a real tensor must be a fake")(_deepcopy)
