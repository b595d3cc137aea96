"""Where a patch is valid. Everywhere else, also on other threads, its target acts as the original."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

from torch_fake.patching.activation import this_thread


class Scope(Enum):
    MODE = "any mode"
    SHAPES_ONLY = "where values do not matter"  # not under a tracer, nor beside a real run
    RUN = "under run"
    PYTHON_OVERLAY = "under run, with the Python overlay"

    @property
    def needs_run(self) -> bool:
        return self in (Scope.RUN, Scope.PYTHON_OVERLAY)

    @property
    def is_active(self) -> Callable[[], bool]:
        """Gives the test, for the calling thread, so that a hot path can keep it."""
        return _TESTS[self]


def _only_shapes_matter() -> bool:
    mode: Any = this_thread.engine
    return mode is not None and not mode.values_matter


_TESTS: dict[Scope, Callable[[], bool]] = {
    Scope.MODE: lambda: this_thread.engine is not None,
    Scope.SHAPES_ONLY: _only_shapes_matter,
    Scope.RUN: lambda: this_thread.sandbox is not None,
    Scope.PYTHON_OVERLAY: lambda: this_thread.overlay is not None,
}
