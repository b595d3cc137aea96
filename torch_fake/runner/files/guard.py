"""A second line of defence: the kernel refuses writes that the overlay did not see.

It covers native libraries and child processes, and cannot be lifted.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from torch_fake.runner.files import landlock, seatbelt
from torch_fake.runner.files.redirection import using

Result = TypeVar("Result")

_errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_processes_with_errands: set[int] = set()


def raise_guard(writable: Sequence[str], written_for_real: Sequence[str]) -> bool:
    """From now on this thread, and all that it starts, can write only in `writable`. False if the system cannot.

    On Linux `for_real` can still write anywhere, from a thread that began earlier. On macOS it has `written_for_real`.
    """
    if sys.platform == "darwin":
        return seatbelt.restrict_process([*writable, *written_for_real])
    if not landlock.version():
        return False
    threading.Thread(target=_run_errands, name="torch-fake errands", daemon=True).start()
    _processes_with_errands.add(os.getpid())
    landlock.restrict_thread(writable)
    return True


def _run_errands() -> None:
    while True:
        threading.Thread(target=_errands.get(), daemon=True).start()


def for_real(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call a function that is to change real files."""
    if os.getpid() not in _processes_with_errands:
        with using(None):
            return function(*args, **kwargs)
    outcome: Future[Result] = Future()

    def errand() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)

    _errands.put(errand)
    return outcome.result()
