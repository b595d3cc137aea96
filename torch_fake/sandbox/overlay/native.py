"""Functions that open files from C, C++ or Rust, past Python's `open`. Each gets the path where the file really is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_fake.patching import Scope, patch
from torch_fake.sandbox.overlay.redirection import is_path, to_read, to_write

# Takes the path, and the call's later arguments. Gives the path to use, after a copy-up where the file is updated.
Translation = Callable[[Any, tuple[Any, ...], dict[str, Any]], str]


def reads(path: Any, *call: Any) -> str:
    return to_read(path)


def writes(path: Any, *call: Any) -> str:
    return to_write(path)


def updates(path: Any, *call: Any) -> str:
    return to_write(path, keep=True)


def by_mode(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    mode = str(args[0] if args else kwargs.get("mode", "r"))
    return to_read(path) if mode in ("r", "rb") else to_write(path, keep=mode not in ("w", "wb"))


def redirect_path(owner: str, name: str, position: int, keyword: str, translate: Translation) -> None:
    """Declare that `owner.name` takes a path, at this position (counting `self`) or by this keyword."""

    @patch(owner, name, scope=Scope.PYTHON_OVERLAY, why="native code opens the file, past Python's `open`")
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        before, after = args[:position], args[position + 1 :]
        if len(args) > position and is_path(args[position]):
            args = (*before, translate(args[position], after, kwargs), *after)
        elif is_path(kwargs.get(keyword)):
            kwargs[keyword] = translate(kwargs[keyword], after, kwargs)
        return original(*args, **kwargs)
