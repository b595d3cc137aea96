"""A file for each third-party library, named as the library is imported, and loaded when a program has imported it.

Each has a `SUPPORT`, and declares its patches. None imports its library as it loads. One that says `REWRITE = False`
keeps the runner from rewriting its library's functions.
"""

import importlib
import pkgutil
from types import ModuleType

from torch_fake.patching import when_imported

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def may_rewrite(name: str) -> bool:
    try:
        return name not in NAMES or getattr(load(name), "REWRITE", True)
    except Exception:  # the post-import hook reports it, and the program's import goes on
        return True


for _name in NAMES:
    when_imported(_name, why="it loads the library's adapter")(lambda _, name=_name: load(name).SUPPORT.check())
