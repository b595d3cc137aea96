"""Extensions that can read a tensor's memory from C++. Python does not report every call of one."""

import functools
import mmap
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import torch

_OWN_FOLDERS = tuple(os.path.join(os.path.dirname(torch.__path__[0]), name, "") for name in ("torch", "functorch"))


def any_is_loaded() -> bool:
    return _any_among(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _any_among(module_count: int) -> bool:
    # Not `getattr`, which would wake a module that loads lazily.
    modules = (each for each in sys.modules.copy().values() if issubclass(type(each), type(sys)))
    files = (str(object.__getattribute__(each, "__dict__").get("__file__")) for each in modules)
    return any(_takes_tensors(file) for file in files if file.endswith(tuple(EXTENSION_SUFFIXES)))


@functools.cache
def _takes_tensors(file: str) -> bool:
    """Only this library turns a Python tensor into C++'s, so such an extension names it as a dependency."""
    if file.startswith(_OWN_FOLDERS):
        return False
    try:
        with open(file, "rb") as binary, mmap.mmap(binary.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(b"torch_python") >= 0
    except (OSError, ValueError):
        return True
