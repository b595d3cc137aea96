"""Module attributes that differ for threads in a mode: flags, classes, and functions that a build may lack.

The module's own dictionary is left alone, so other threads, and torch's modules as they load, see what is really there.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_fake.patching.interrupts import Undo
from torch_fake.patching.sites import Installer, Site

_ABSENT = object()


@functools.cache
def _class_in_modes(module: ModuleType) -> tuple[type, Installer]:
    ordinary = type(module)
    # Without a `__getattr__`, Python 3.14 reads a module's dictionary directly and misses the properties.
    members = {"__slots__": (), "__getattr__": getattr(ordinary, "__getattr__", ordinary.__getattribute__)}
    special = type(ordinary.__name__, (ordinary,), {**members, "__reduce__": _by_name})

    def install(undo: list[Undo]) -> None:
        undo.append(functools.partial(setattr, module, "__class__", ordinary))
        module.__class__ = special

    return special, install


def _by_name(module: ModuleType) -> tuple[Any, ...]:
    """cloudpickle and dill know modules by their exact type."""
    return importlib.import_module, (module.__name__,)


def by_thread(site: Site, compute: Callable[[], Any]) -> Installer:
    """Where the patch is active the attribute is `compute()`, unless the program has assigned something else to it."""
    stored, name, is_active = vars(site.owner), site.name, site.is_active
    original = stored.get(name, _ABSENT)

    def get(_: ModuleType) -> Any:
        value = stored.get(name, _ABSENT)
        if value is original and is_active():
            return compute()
        if value is _ABSENT:
            raise AttributeError(name)
        return value

    def put(_: ModuleType, value: Any) -> None:
        puts_ours_back = is_active() and value is compute() and original is not _ABSENT
        stored[name] = original if puts_ours_back else value

    special, install = _class_in_modes(site.owner)
    setattr(special, name, property(get, put, lambda _: stored.pop(name, None)))
    return install
