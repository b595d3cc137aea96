"""Which mode, and which run's sandbox, each thread is in."""

from __future__ import annotations

import functools
import threading
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any

from torch_fake._torch.dispatcher import (
    guards_for_ordinary_autograd,
    mode_stack,
    set_mode_stack,
    set_thread_switches,
    thread_switches,
)
from torch_fake.patching.interrupts import Block, Undo

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine
    from torch_fake.sandbox.overlay.tree import Overlay
    from torch_fake.sandbox.policy import Sandbox


class _Thread(threading.local):
    # Unlike torch's mode slot, this stays set while an op is being dispatched.
    engine: Engine | None = None
    sandbox: Sandbox | None = None
    overlay: Overlay | None = None  # only where the kernel gives none

    def __init__(self) -> None:
        self.outer: list[tuple[Engine | None, tuple[Any, bool, bool, bool]]] = []


this_thread = _Thread()


def push(engine: Engine | None) -> None:
    """Make `engine`, or real torch, answer on this thread."""
    this_thread.outer.append((this_thread.engine, thread_switches()))
    this_thread.engine = engine
    set_thread_switches(engine, engine is not None, engine is not None)


def depth() -> int:
    return len(this_thread.outer)


def unwind(level: int) -> None:
    """Go back to how things stood at that depth. Safe to repeat after an interrupt."""
    if level < len(this_thread.outer):
        this_thread.engine, switches = this_thread.outer[level]
        set_thread_switches(*switches)
        del this_thread.outer[level:]


class _RealTorch(Block, ContextDecorator):
    def _way_back(self) -> Undo:
        return functools.partial(unwind, depth())

    def _enter(self) -> Engine | None:
        engine = this_thread.engine
        push(None)
        return engine


def unset_fake_temporarily() -> _RealTorch:
    """Run real torch inside a mode. `with` gives the mode that is set aside."""
    return _RealTorch()


class ordinary_autograd(Block):
    """Ops are recorded by autograd and seen by no mode, even in the middle of a dispatch or in inference mode."""

    def _way_back(self) -> Undo:
        self._guards = guards_for_ordinary_autograd()
        return functools.partial(self._leave, mode_stack())

    def _enter(self) -> None:
        set_mode_stack(())
        for guard in self._guards:
            guard.__enter__()

    def _leave(self, modes: list[Any]) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        set_mode_stack(modes)
