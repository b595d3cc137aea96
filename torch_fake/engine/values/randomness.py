"""Random integers and single random numbers are really drawn, from generators that belong to the mode."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_fake._torch.classes import Generator, is_same_generator
from torch_fake._torch.dispatcher import DisableTorchFunction, OpOverload, real_kernels
from torch_fake.engine.arguments import Args, Kwargs
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.devices import CPU
from torch_fake.engine.parts.values import known_value
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.patching import patch, ways
from torch_fake.patching.activation import this_thread

REAL_GENERATOR: Any = torch.default_generator


def _set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    real = known_value(state) if isinstance(state, FakeTensor) and state.is_cpu else state
    if real is not None:  # an unknown state leaves the generator as it is
        with real_kernels(), DisableTorchFunction():
            Generator.set_state(generator, real.clone())


class CpuGenerator(Generator):
    """Also takes a state that is a fake, as one from a checkpoint is."""

    def set_state(self, state: torch.Tensor) -> CpuGenerator:
        _set_state(self, state)
        return self

    def __reduce__(self) -> Any:
        """The state goes as bytes: as a tensor it would come back fake, or be refused as a real input."""
        with real_kernels(), DisableTorchFunction():
            return CpuGenerator, (), bytes(self.get_state().tolist())

    def __setstate__(self, state: Any) -> None:
        with real_kernels(), DisableTorchFunction():
            self.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Generators:
    """The mode's default generator for each device. All are CPU generators, so CUDA's draws are not a GPU's."""

    def __init__(self) -> None:
        self._by_device: dict[torch.device, torch.Generator] = {}
        self._real_state: torch.Tensor | None = None
        self._real_seed: int | None = None
        self.shares_real_generator = False  # for draws that will become real, and must not be drawn twice

    def default(self, device: torch.device) -> torch.Generator:
        if self.shares_real_generator and device == CPU:
            return REAL_GENERATOR
        if device not in self._by_device:
            self._by_device[device] = CpuGenerator().manual_seed(REAL_GENERATOR.initial_seed())
        return self._by_device[device]

    def follow_real_seed(self) -> None:
        """On entering the mode: go on from the real generator, if that has moved since the last time."""
        if self.shares_real_generator:
            if self._real_seed != REAL_GENERATOR.initial_seed():
                self._real_seed = REAL_GENERATOR.initial_seed()
                self._by_device.clear()
            return
        with real_kernels(), DisableTorchFunction():
            state = REAL_GENERATOR.get_state()
            if self._real_state is None or not torch.equal(state, self._real_state):
                self._real_state = state
                self._by_device.clear()
                self.default(CPU).set_state(state)

    def bind(
        self, op: Operator, device: torch.device, args: Args, kwargs: Kwargs, now: bool
    ) -> tuple[Any, Args, Kwargs]:
        """The same call with an explicit generator. A draw that may run later gets one of its own."""
        named = op.named(args, kwargs)
        generator = named.get("generator")
        if generator is None or is_same_generator(generator, REAL_GENERATOR):
            generator = self.default(device)
        if not now:
            with real_kernels(), DisableTorchFunction():
                generator = Generator().manual_seed(int(torch.randint(1 << 62, (), generator=generator)))
        return generator_overload(op), (), {**named, "generator": generator}


@functools.lru_cache(maxsize=256)
def generator_overload(op: Operator) -> OpOverload | None:
    def signature(func: OpOverload) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in func._schema.arguments}

    wanted, packet = {**signature(op.func), "generator": "Optional[Generator]"}, op.func.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((func for func in overloads if signature(func) == wanted), None)


class _DefaultGenerator:
    """Seeding, saving and restoring go to the generator of the thread's mode."""

    def __getattr__(self, name: str) -> Any:
        engine = this_thread.engine
        return getattr(REAL_GENERATOR if engine is None else engine.generators.default(CPU), name)

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        engine = this_thread.engine
        if engine is None:
            return REAL_GENERATOR.set_state(state)
        _set_state(generator := engine.generators.default(CPU), state)
        return generator


@patch(torch.random, "default_generator", way=ways.value, why="seeding must reach the mode's generator")
def _default_generator(original: Any) -> _DefaultGenerator:
    return _DefaultGenerator()
