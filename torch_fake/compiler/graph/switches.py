"""torch's global state: read for guards, and put back after tracing."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import torch

from torch_fake._torch.compiler import SWITCHES, function_modes, set_function_modes
from torch_fake.patching.activation import unset_fake_temporarily

_GETTERS = [get for _, get, _ in SWITCHES]


def read_switches() -> list[Any]:
    return [get() for get in _GETTERS]


def first_difference(before: list[Any], after: list[Any]) -> str | None:
    for (name, _, _), old, new in zip(SWITCHES, before, after, strict=True):
        if old != new:
            return f"{name} changed from {old} to {new}"
    return None


@contextlib.contextmanager
def preserved_switches() -> Iterator[None]:
    before, modes = read_switches(), function_modes()
    try:
        yield
    finally:
        set_function_modes(modes)
        for (_, get, put), value in zip(SWITCHES, before, strict=True):
            if put is not None and get() != value:
                put(value)


@contextlib.contextmanager
def preserved_randomness() -> Iterator[None]:
    python_state = random.getstate()
    with unset_fake_temporarily():
        cpu_state = torch.get_rng_state()
        gpu_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        random.setstate(python_state)
        with unset_fake_temporarily():
            torch.set_rng_state(cpu_state)
            torch.cuda.set_rng_state_all(gpu_states)
