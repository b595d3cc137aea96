"""Telling the memory report what a library keeps in tensors that no module or optimizer holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch_fake.engine.arguments import tensors_in
from torch_fake.patching.activation import this_thread


def count_as(category: str, tensors: Iterable[Any]) -> None:
    """`category` is a name from the report, such as "gradients"."""
    from torch_fake.analysis.log.ledger import CATEGORIES  # too slow to load with every mode
    from torch_fake.analysis.log.memory_recorder import MemoryRecorder

    mode: Any = this_thread.engine
    for recorder in (observer for observer in mode.observers if isinstance(observer, MemoryRecorder)):
        for tensor in filter(mode.is_our_fake, tensors_in(list(tensors))):
            recorder._claim(tensor, CATEGORIES.index(category), None)
