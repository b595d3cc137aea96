"""Replacements for Python attributes of torch, in place only while some thread is in a mode."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

from torch_fake.engine.activation import this_thread
from torch_fake.engine.blocks import Undo as Undo

Function = TypeVar("Function", bound=Callable[..., Any])

_ABSENT = object()
# Each installer puts its undo on the list before it changes anything, so an interrupt strands nothing.
_installers: list[Callable[[list[Undo]], None]] = []
_undo: list[Undo] = []
_holders: set[tuple[int, object]] = set()
_lock = threading.RLock()


def while_held(install: Callable[[list[Undo]], None]) -> None:
    """Register a change. `install(undo)` appends a repeatable way to take it back, then makes it."""
    with _lock:
        _installers.append(install)
        if_held(install)


def if_held(install: Callable[[list[Undo]], None]) -> None:
    """Make the change now, if a mode is in use, and not again."""
    with _lock:
        if _undo:
            install(_undo)


def assign(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Set `owner.name` to `make(original)`. All threads see it, so it must act as the original outside a mode."""
    namespace = vars(owner)
    made: tuple[Any, Any, Any, Undo] | None = None  # kept, since a mode may be entered very often

    def install(undo: list[Undo]) -> None:
        nonlocal made
        original, stored = getattr(owner, name, None), namespace.get(name, _ABSENT)
        if made is None or made[0] is not original or made[1] is not stored:
            replacement = make(original)
            if isinstance(stored, staticmethod) and isinstance(replacement, FunctionType):
                replacement = staticmethod(replacement)
            made = (
                original,
                stored,
                replacement,
                functools.partial(_restore, owner, namespace, name, stored, replacement),
            )
        undo.append(made[3])
        setattr(owner, name, made[2])

    while_held(install)


def _restore(owner: Any, namespace: Any, name: str, original: Any, replacement: Any) -> None:
    if namespace.get(name) is not replacement:
        return  # someone patched over it, and ours passes calls through
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def replaces(owner: Any, *names: str) -> Callable[[Function], Function]:
    """On threads in a mode, calls to `owner.name` go to the decorated function, which gets the original first."""

    def register(replacement: Function) -> Function:
        def make(original: Any) -> Any:
            @functools.wraps(original)
            def by_thread(*args: Any, **kwargs: Any) -> Any:
                if this_thread.engine is not None:
                    return replacement(original, *args, **kwargs)
                return original(*args, **kwargs)

            return by_thread

        for name in names:
            assign(owner, name, make)
        return replacement

    return register


def hold(reason: object) -> None:
    with _lock:
        _holders.add((threading.get_ident(), reason))
        _install()


def release(reason: object) -> None:
    """Safe to repeat after an interrupt."""
    with _lock:
        _holders.discard((threading.get_ident(), reason))
        if not _holders:
            _uninstall()


@contextmanager
def lifted() -> Iterator[None]:
    """torch as it really is, unless another thread needs the patches."""
    try:
        with _lock:
            if all(thread == threading.get_ident() for thread, _ in _holders):
                _uninstall()
        yield
    finally:
        with _lock:
            if _holders:
                _install()


def _install() -> None:
    if not _undo:
        for install in list(_installers):
            install(_undo)


def _uninstall() -> None:
    while _undo:
        _undo[-1]()
        _undo.pop()
