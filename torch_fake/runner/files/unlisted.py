"""Native libraries that `native` does not list. Where the script calls one to save or load a file, it gets the path
where the file really is. A library that is given that path and opens it from Python sees no difference.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from torch_fake.runner.files.native import LISTED
from torch_fake.runner.files.redirection import current, to_read, to_write

_WRITER = re.compile(r"(im|m)?(save|write|dump|export|sink)", re.IGNORECASE)
_READER = re.compile(r"(im|m)?(load|read|scan)", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\n*?]{1,4096}\.\w{1,12}")
_NEEDS_NOTHING = {"numpy", "PIL", "matplotlib", "pandas", "scipy", "yaml", "torch_fake", *sys.stdlib_module_names}


def may_take_a_file(name: str) -> bool:
    return bool(_WRITER.match(name) or _READER.match(name))


def redirected(function: Any) -> Any:
    module = type(function.__self__).__module__ if _is_method(function) else getattr(function, "__module__", None)
    package = str(module).partition(".")[0]
    if current.overlay is None or package in _NEEDS_NOTHING or package in LISTED or not _is_native(package):
        return function
    is_writer = _WRITER.match(getattr(function, "__name__", ""))
    return functools.partial(_call, function, functools.partial(to_write, keep=True) if is_writer else to_read)


def _is_method(function: Any) -> bool:
    return not isinstance(getattr(function, "__self__", None), (type(None), type(sys), type))


@functools.cache
def _is_native(package: str) -> bool:
    """Whether it is installed, and has compiled code of its own or calls some through ctypes or cffi."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    parts = [module for name, module in list(sys.modules.items()) if name.lstrip("_").startswith(package)]
    return "-packages" in file and any(map(_has_native_code, parts))


def _has_native_code(module: Any) -> bool:
    names = getattr(module, "__dict__", {})
    kinds = {type(value).__module__ for value in list(names.values())}
    return str(names.get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)) or bool(kinds & {"ctypes", "_cffi_backend"})


def _call(function: Any, translate: Callable[[Any], str], /, *args: Any, **kwargs: Any) -> Any:
    def located(value: Any) -> Any:
        is_named = isinstance(value, os.PathLike) or (isinstance(value, str) and _FILE_NAME.fullmatch(value))
        if not is_named or os.path.isdir(value) or not os.path.isdir(os.path.dirname(value) or os.curdir):
            return value
        return translate(value) if isinstance(value, str) else Path(translate(value))

    return function(*map(located, args), **{name: located(value) for name, value in kwargs.items()})
