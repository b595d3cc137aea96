"""The modules that a frame with graph breaks calls are compiled on their own. No module is changed for it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from torch_fake._torch.classes import set_call_of_all_modules
from torch_fake.compiler.graph.current import running

CallModule = Callable[..., Any]  # (module, *args, **kwargs)


class _PerThread(threading.local):
    call_module: CallModule | None = None
    eager_target: Any = None


this_thread = _PerThread()
_lock = threading.RLock()
_holders: set[object] = set()


class _Redirect:
    """`Module.__call__` calls `self._compiled_call_impl` unless that is None, as it is on all other threads."""

    def __get__(self, module: Module | None, cls: type | None = None) -> Any:
        call = this_thread.call_module
        if call is None or module is None or module is this_thread.eager_target or running.session is not None:
            return None
        return functools.partial(call, module)


@contextlib.contextmanager
def redirected(call_module: CallModule, target: Any) -> Iterator[None]:
    holder, outer = object(), (this_thread.call_module, this_thread.eager_target)
    try:
        with _lock:
            if not _holders:
                set_call_of_all_modules(_Redirect())
            _holders.add(holder)
        this_thread.call_module, this_thread.eager_target = call_module, target
        yield
    finally:
        this_thread.call_module, this_thread.eager_target = outer
        with _lock:
            _holders.discard(holder)
            if not _holders:
                set_call_of_all_modules(None)


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    outer, this_thread.call_module = this_thread.call_module, None
    try:
        yield
    finally:
        this_thread.call_module = outer
