"""Random number generators of the virtual GPUs. Their state is CUDA's, a seed and an offset; their numbers are not."""

from __future__ import annotations

import random
import struct
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.classes import Generator
from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.cuda.api.bindings import binding
from torch_fake.engine.arguments import Args, Kwargs
from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.operators import Operator, check, depends_on
from torch_fake.engine.parts.devices import BARE_CUDA, GPUS
from torch_fake.engine.parts.values import known_value
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.values.randomness import CpuGenerator, Generators
from torch_fake.patching import patch, ways
from torch_fake.patching.activation import this_thread

GeneratorBase: Any = Generator  # its stubs do not allow for subclasses
_STATE = struct.Struct("=QQ")
_DEFAULT_SEED = 67280421310721
_STEP = 4  # Philox makes four numbers at a time

# The dispatcher hands Python a new object for a generator, so they are told apart by address.
_on_gpus: weakref.WeakValueDictionary[int, GpuGenerator] = weakref.WeakValueDictionary()


class GpuGenerator(GeneratorBase):
    """To C++ it is a CPU generator that is never used."""

    def __new__(cls, *args: Any) -> GpuGenerator:
        return super().__new__(cls)

    def __init__(self, device: torch.device, seed: int = _DEFAULT_SEED, offset: int = 0) -> None:
        self._device, self._seed, self._offset = device, seed, offset
        _on_gpus[self._cdata] = self

    @property
    def device(self) -> torch.device:
        return self._device

    def manual_seed(self, seed: int) -> GpuGenerator:
        self._seed, self._offset = _as_seed(seed), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(GeneratorBase().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> GpuGenerator:
        if offset % _STEP:
            raise RuntimeError(f"offset must be a multiple of {_STEP}")
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> GpuGenerator:
        if not isinstance(state, Tensor) or state.dtype is not torch.uint8 or not state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() not in (_STATE.size // 2, _STATE.size):
            raise RuntimeError("RNG state is wrong size")
        real = known_value(state) if isinstance(state, FakeTensor) else state
        if real is not None:  # one from a checkpoint that was not read is as good as any other
            with real_kernels(), DisableTorchFunction():
                self._seed, self._offset = _STATE.unpack(bytes(real.flatten().tolist()).ljust(_STATE.size, b"\0"))
        return self

    def clone_state(self) -> GpuGenerator:
        return GpuGenerator(self._device, self._seed, self._offset)

    graphsafe_get_state = clone_state

    def graphsafe_set_state(self, other: GpuGenerator) -> GpuGenerator:
        return self.manual_seed(other._seed).set_offset(other._offset)

    def __reduce__(self) -> Any:
        return GpuGenerator, (self._device, self._seed, self._offset)

    def for_one_draw(self) -> torch.Generator:
        self._offset += _STEP
        return GeneratorBase().manual_seed(random.Random(self._seed << 64 | self._offset).getrandbits(63))


def _as_seed(seed: int) -> int:
    return GeneratorBase().manual_seed(seed).initial_seed()


class MachineGenerators(Generators):
    def default(self, device: torch.device) -> Any:
        if device.type == "cuda" and device not in self._by_device:
            self._by_device[device] = GpuGenerator(device, torch.default_generator.initial_seed())
        return super().default(device)

    def bind(self, op: Operator, device: torch.device, args: Args, kwargs: Kwargs, now: bool) -> Any:
        if device.type != "cuda":
            return super().bind(op, device, args, kwargs, now)
        named = op.named(args, kwargs)
        given = named.get("generator")
        generator = self.default(device) if given is None else _on_gpus.get(given._cdata) or self.default(device)
        return super().bind(op, device, (), {**named, "generator": generator.for_one_draw()}, now=True)


@binding("_accelerator_getDefaultGenerator")
def _default_generator(index: int) -> GpuGenerator:
    assert this_thread.engine is not None
    return this_thread.engine.generators.default(GPUS[index])  # type: ignore[return-value]


@patch("torch.cuda", "default_generators", why="only real initialisation fills it", way=ways.attribute)
def _default_generators() -> tuple[GpuGenerator, ...]:
    assert this_thread.engine is not None
    return tuple(map(_default_generator, range(this_thread.engine.gpu_count)))


@patch("torch", "Generator", why="a CUDA generator needs the driver", way=ways.torch_class)
def _new_generator(device: Any = "cpu") -> Any:
    device = torch.device(device)
    if device.type != "cuda":
        return CpuGenerator(device)
    return GpuGenerator(BARE_CUDA if device.index is None else _default_generator(device.index).device)


def _takes_generator(op: Operator) -> bool:
    return "generator" in op.argument_names


def _device_type(values: Iterable[Any]) -> str | None:
    for value in values:
        if type(value) in (GeneratorBase, CpuGenerator, GpuGenerator):
            return "cuda" if value._cdata in _on_gpus else value.device.type
    return None


@depends_on(_takes_generator)
def _generator_device_type(*args: Any, **kwargs: Any) -> str | None:
    return _device_type((*args, kwargs.get("generator")))


@check(_takes_generator)
def _check_generator(call: Call, /, *args: Any, **kwargs: Any) -> None:
    found = _generator_device_type(*args, **kwargs)
    if found is not None and call.device.type not in (found, "meta"):
        raise RuntimeError(f"Expected a '{call.device.type}' device type for generator but found '{found}'")
