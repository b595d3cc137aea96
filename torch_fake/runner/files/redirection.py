"""Which overlay a thread sees, and how a function that takes paths is pointed at it."""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any, TypeVar

from torch_fake.engine import patches
from torch_fake.integrations.checkpoints.torch_save import REDIRECTIONS
from torch_fake.runner.files.overlay import Overlay

Function = TypeVar("Function", bound=Callable[..., Any])


class _Thread(threading.local):
    overlay: Overlay | None = None


current = _Thread()


@contextmanager
def using(overlay: Overlay | None) -> Iterator[None]:
    """With None, this thread sees the real files."""
    outer, current.overlay = current.overlay, overlay
    try:
        yield
    finally:
        current.overlay = outer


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


def wrap(original: Any, replacement: Callable[..., Any]) -> Any:
    @functools.wraps(original, updated=())
    def by_thread(*args: Any, **kwargs: Any) -> Any:
        if current.overlay is None:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    return _Builtin(by_thread, original) if isinstance(original, (BuiltinFunctionType, type)) else by_thread


def redirects(owner: Any, *names: str) -> Callable[[Function], Function]:
    """On threads that see an overlay, calls go to the decorated function, which gets the original first."""

    def register(replacement: Function) -> Function:
        for name in names:
            if hasattr(owner, name):
                patches.assign(owner, name, functools.partial(wrap, replacement=replacement))
        return replacement

    return register


class Translating:
    """Gives the overlay, with redirection off. Errors name the paths as the script wrote them."""

    def __init__(self, *paths: Any) -> None:
        self._paths = paths

    def __enter__(self) -> Overlay:
        assert current.overlay is not None
        self._overlay = current.overlay
        self._overlay.lock.acquire()
        current.overlay = None
        try:
            self._overlay.catch_up()
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self._overlay

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current.overlay = self._overlay
        self._overlay.lock.release()
        if isinstance(error, OSError) and error.filename is not None:
            for field, path in zip(("filename", "filename2"), self._paths, strict=False):
                setattr(error, field, os.fspath(path) if isinstance(path, os.PathLike) else path)


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def resolve(overlay: Overlay, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str:
    text = os.fsdecode(path)
    if dir_fd is not None and not os.path.isabs(text):
        text = os.path.join(folder_of(overlay, dir_fd) or os.readlink(f"/proc/self/fd/{dir_fd}"), text)
    return overlay.resolve(text, follow=follow)


def folder_of(overlay: Overlay, descriptor: int) -> str | None:
    status = os.fstat(descriptor)
    return overlay.open_folders.get((status.st_dev, status.st_ino))


def to_read(path: Any) -> str:
    """The path to hand to native code that reads a file."""
    with Translating(path) as overlay:
        virtual = resolve(overlay, path)
        actual = overlay.locate(virtual)
        is_real = actual == os.path.realpath(path) or not (os.path.lexists(actual) or os.path.lexists(path))
        return os.fsdecode(path) if is_real else actual


def to_write(path: Any, *, keep: bool = False) -> str:
    """The path to hand to native code that writes a file, or with `keep` changes one."""
    with Translating(path) as overlay:
        return overlay.for_writing(resolve(overlay, path), keep=keep)


def _spares_real_file(path: Any) -> bool:
    if current.overlay is None:
        return False
    with Translating(path) as overlay:
        virtual = Path(resolve(overlay, path))
        return not any(virtual.is_relative_to(os.path.realpath(folder)) for folder in overlay.allowed.folders)


REDIRECTIONS.append(_spares_real_file)


def _renew_lock() -> None:
    if current.overlay is not None:
        current.overlay.lock = threading.RLock()  # the thread that held it is not in the child


def _expect_changes() -> None:
    if current.overlay is not None:
        current.overlay.is_untouched = False


os.register_at_fork(before=_expect_changes, after_in_child=_renew_lock)
