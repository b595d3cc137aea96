"""Module attributes that differ for threads in a mode: flags, classes, and functions that a build may lack.

The module's own dictionary is left alone, so other threads, and torch's modules as they load, see what is really there.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from torch_fake.engine import patches
from torch_fake.patching.activation import this_thread

Function = TypeVar("Function", bound=Callable[..., Any])

_ABSENT = object()
_classes: dict[ModuleType, type] = {}


def _by_name(module: Any) -> Any:
    """cloudpickle and dill know modules by their exact type, and would refuse ours."""
    return importlib.import_module, (module.__name__,)


def _class_in_modes(module: ModuleType) -> type:
    if module not in _classes:
        ordinary = type(module)
        # Without a `__getattr__`, Python 3.14 reads a module's dictionary directly and misses the properties.
        members = {"__slots__": (), "__getattr__": getattr(ordinary, "__getattr__", ordinary.__getattribute__)}
        members["__reduce__"] = _by_name
        special = _classes[module] = type(ordinary.__name__, (ordinary,), members)

        def install(undo: list[patches.Undo]) -> None:
            undo.append(functools.partial(setattr, module, "__class__", ordinary))
            module.__class__ = special

        patches.while_held(install)
    return _classes[module]


def computed(module: ModuleType, name: str, compute: Callable[[], Any]) -> None:
    """On threads in a mode, `module.name` is `compute()`, unless the program has assigned something else to it."""
    stored = vars(module)
    original = stored.get(name, _ABSENT)

    def get(_: ModuleType) -> Any:
        value = stored.get(name, _ABSENT)
        if value is original and this_thread.engine is not None:
            return compute()
        if value is _ABSENT:
            raise AttributeError(name)
        return value

    def put(_: ModuleType, value: Any) -> None:
        puts_ours_back = this_thread.engine is not None and value is compute() and original is not _ABSENT
        stored[name] = original if puts_ours_back else value

    setattr(_class_in_modes(module), name, property(get, put, lambda _: stored.pop(name, None)))


def constant(module: ModuleType, name: str, value: Any) -> None:
    computed(module, name, lambda: value)


def answers(module: ModuleType, *names: str) -> Callable[[Function], Function]:
    """On threads in a mode, `module.name` is the decorated function."""

    def register(function: Function) -> Function:
        for name in names:
            constant(module, name, _in_modes_only(function, vars(module).get(name)))
        return function

    return register


def _in_modes_only(function: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """A library that is imported in a mode may keep the function for good."""

    def by_thread(*args: Any, **kwargs: Any) -> Any:
        if this_thread.engine is not None:
            return function(*args, **kwargs)
        if original is None:
            raise AssertionError("Torch not compiled with CUDA enabled")
        return original(*args, **kwargs)

    return by_thread
