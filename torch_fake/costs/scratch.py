"""How a rule writes down what a kernel asks of the allocator, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from torch_fake.costs.calls import TensorSpec
    from torch_fake.cuda.presets import GpuPreset

FLOAT, LONG = 4, 8  # bytes
HALVES = (torch.float16, torch.bfloat16)


class CublasWorkspace(NamedTuple):
    lt: bool


class IfItFits(NamedTuple):
    """A workspace that the library does without if memory is short. `when` reads the flags that it depends on."""

    nbytes: int
    when: Callable[[], bool]


OUTPUTS, RELEASE = "outputs", "release"  # the results are allocated; the latest temporary is freed
Request = int | str | CublasWorkspace | IfItFits  # a number is a temporary of that many bytes


class Scratch:
    """The requests of one call on the GPU `preset`."""

    def __init__(self, preset: GpuPreset) -> None:
        self.preset = preset
        self.requests: list[Request] = []
        self._held = 0

    def take(self, *sizes: int) -> None:
        """Temporaries of so many bytes. They last until the call, or the enclosing `briefly()`, ends."""
        if any(size < 0 for size in sizes):
            raise ValueError(f"a temporary cannot have {min(sizes)} bytes")
        taken = [nbytes for size in sizes if (nbytes := int(size))]
        self.requests += taken
        self._held += len(taken)

    def contiguous(self, *operands: TensorSpec | None) -> None:
        """A copy of each operand that is not contiguous."""
        self.take(*(operand.copy_bytes for operand in operands if operand is not None and not operand.is_contiguous))

    def outputs(self) -> None:
        """The point at which the results are allocated. If a rule names none, they come first."""
        if OUTPUTS not in self.requests:
            self.requests.append(OUTPUTS)

    @contextmanager
    def briefly(self) -> Iterator[None]:
        before = self._held
        yield
        self.requests += [RELEASE] * (self._held - before)
        self._held = before
