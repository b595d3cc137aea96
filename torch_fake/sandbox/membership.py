"""Which sandbox a thread is in, and patches that hold only on such threads."""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType
from typing import Any, TypeVar

from torch_fake.engine import patches
from torch_fake.integrations.checkpoints.torch_save import REDIRECTIONS
from torch_fake.sandbox.linux import supervisor
from torch_fake.sandbox.overlay.tree import Overlay
from torch_fake.sandbox.policy import Sandbox

Function = TypeVar("Function", bound=Callable[..., Any])


class _Thread(threading.local):
    sandbox: Sandbox | None = None
    overlay: Overlay | None = None  # only where the kernel gives none


current = _Thread()


@functools.lru_cache(maxsize=1)
def overlay_of(sandbox: Sandbox) -> Overlay | None:
    return None if sandbox.has_overlayfs else Overlay(sandbox)


def enter_for_good(sandbox: Sandbox | None) -> None:
    current.sandbox, current.overlay = sandbox, None if sandbox is None else overlay_of(sandbox)


@contextmanager
def using(sandbox: Sandbox | None) -> Iterator[None]:
    """With None, this thread's calls are not redirected or checked by Python. The kernel's guards stay."""
    outer = current.sandbox, current.overlay
    enter_for_good(sandbox)
    try:
        yield
    finally:
        current.sandbox, current.overlay = outer


def announce(sandbox: Sandbox) -> None:
    """Say that this process's Python code is checked, so that it may look up names."""
    if sandbox.has_supervisor:
        supervisor.tell(supervisor.JOINED)


def expect_other_processes() -> None:
    if current.overlay is not None:
        current.overlay.is_untouched = False


def _after_fork() -> None:
    if current.overlay is not None:
        current.overlay.lock = threading.RLock()  # the thread that held it is not in the child
    if current.sandbox is not None:
        announce(current.sandbox)


os.register_at_fork(before=expect_other_processes, after_in_child=_after_fork)


def _spares_real_file(path: Any) -> bool:
    return current.sandbox is not None and not current.sandbox.is_allowed(os.path.realpath(os.fsdecode(path)))


REDIRECTIONS.append(_spares_real_file)


class _Builtin:
    """Stands for a built-in function or a class. Like them, it does not turn into a method in a class."""

    def __init__(self, function: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original, updated=())
        self._function, self._original = function, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    # For `os.stat in os.supports_fd` and the like.
    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __reduce__(self) -> Any:
        return operator.itemgetter(0), ((self._original,),)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return self._original | other


def _wrap(original: Any, replacement: Callable[..., Any], needs: str) -> Any:
    @functools.wraps(original, updated=())
    def by_thread(*args: Any, **kwargs: Any) -> Any:
        if getattr(current, needs) is None:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    return _Builtin(by_thread, original) if isinstance(original, (BuiltinFunctionType, type)) else by_thread


def _patcher(needs: str, owner: Any, *names: str) -> Callable[[Function], Function]:
    def register(replacement: Function) -> Function:
        for name in names:
            if hasattr(owner, name):
                patches.assign(owner, name, functools.partial(_wrap, replacement=replacement, needs=needs))
        return replacement

    return register


# As `patches.replaces`, on threads that are in a sandbox, and on those that see the Python overlay.
guards = functools.partial(_patcher, "sandbox")
redirects = functools.partial(_patcher, "overlay")
