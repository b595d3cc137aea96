"""Counting optimizer steps, and stopping after enough of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_fake._torch.memory import running_backward
from torch_fake.engine.patches import replaces
from torch_fake.runner.membership import this_run


class StepsDone(SystemExit):
    """Unwinds the script. It passes `except Exception`, and ends a thread or a child process quietly."""


class StepCounter:
    """Optimizers that take turns, as in a GAN, share one step. One that is made later goes on from the count."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.count = 0
        self.is_done = False
        self.backward_passes = 0  # while there is no optimizer
        self._has_optimizer = False
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._stepping: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add(self, optimizer: Optimizer) -> None:
        self._has_optimizer = True
        self._counts.setdefault(optimizer, self.count)

    def backward_ended(self) -> None:
        """A script that updates its weights by hand has nothing else to count."""
        if not self._has_optimizer:
            self.backward_passes += 1
            if self.backward_passes == self.limit:
                self._stop()

    @contextmanager
    def counting(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            yield

    def _before(self, optimizer: Optimizer, *call: Any) -> None:
        self.add(optimizer)
        if self.limit is not None and self._counts[optimizer] >= self.limit:
            self._stop()
        self._stepping.add(optimizer)

    def _after(self, optimizer: Optimizer, *call: Any) -> None:
        if optimizer not in self._stepping:
            return  # a subclass's step has called its parent's
        self._stepping.discard(optimizer)
        self._counts[optimizer] += 1
        self.count = max(self.count, self._counts[optimizer])
        if self.limit is not None and min(self._counts.values()) >= self.limit:
            self._stop()

    def _stop(self) -> None:
        self.is_done = True
        raise StepsDone


@replaces(Optimizer, "__init__")
def _make_optimizer(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if this_run.session is not None:
        this_run.session.steps.add(optimizer)


@replaces(torch.autograd, "backward")
def _backward(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if this_run.session is not None and running_backward() < 0:  # not a checkpoint's inner pass
        this_run.session.steps.backward_ended()
