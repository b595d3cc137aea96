"""A file for each third-party library, named as the library is imported, and loaded when a program has imported it.

Each has a `SUPPORT`, and declares its patches. None imports its library as it loads. One that says `REWRITE = False`
keeps the runner from rewriting its library's functions.
"""

import functools
import importlib
import pkgutil
from types import ModuleType

from torch_fake.patching import registry, when_imported

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def may_rewrite(name: str) -> bool:
    try:
        return name not in NAMES or getattr(load(name), "REWRITE", True)
    except Exception:  # the post-import hook reports it, and the program's import goes on
        return True


def _adapt(name: str, module: ModuleType) -> None:
    declared_before = len(registry.declared())
    support = load(name).SUPPORT
    if version := support.installed():
        support.check(version)
    else:  # a module of the user's own may have the name, and then lacks every target
        for patch in registry.declared()[declared_before:]:
            patch.if_absent, patch.problem = "skip", None


for _name in NAMES:
    when_imported(_name, why="it loads the library's adapter")(functools.partial(_adapt, _name))
