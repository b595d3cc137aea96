"""What a mode keeps of its tensors' values. The choice is built into each plan, so a cache hit never asks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torch_fake.engine.cache.table import Plan
from torch_fake.engine.inference.outcomes import Call, Outcome
from torch_fake.engine.observers import Observer
from torch_fake.engine.values.real_runs import with_real_run
from torch_fake.engine.values.recording import with_values

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine


class Recorder(Observer):
    """An observer that takes over the keeping of values. Like any other, it misses work that is not the program's."""

    def with_recording(self, call: Call, outcome: Outcome, plan: Plan) -> Plan:
        raise NotImplementedError

    def record_initialiser(self, name: str, fill: Callable[..., Any], tensor: Tensor, generator: Any) -> None:
        """Take `fill(tensor, generator=generator)` as one step, which overwrites each element with its own draw."""
        raise NotImplementedError

    def record_literal(self, fake: Any, real: Tensor) -> None:
        """The fake stands for this real tensor, which is too large to be a known value."""
        raise NotImplementedError


def recorder_of(engine: Engine) -> Recorder | None:
    return next((observer for observer in engine.observers if isinstance(observer, Recorder)), None)


def value_policy(engine: Engine) -> Callable[[Call, Outcome, Plan], Plan]:
    if (recorder := recorder_of(engine)) is not None:
        return recorder.with_recording
    return with_real_run if engine.propagate_real_tensors else with_values
