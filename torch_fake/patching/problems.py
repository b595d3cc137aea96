"""Patches that could not be made, because torch or a library has changed."""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder

from torch_fake.patching import registry
from torch_fake.patching.sites import Patch


def unpatched(*, for_run: bool) -> list[Patch]:
    """Of the packages that have been imported."""
    patches = [patch for patch in registry.declared() if for_run or not patch.scope.needs_run]
    awaited = {patch.module for patch in patches if patch.if_absent == "report" and not patch.is_applied}
    gone = {module for module in awaited if module and _is_gone(module)}
    for patch in patches:
        if patch.module in gone and patch.if_absent == "report":
            patch.problem = "missing"
    return [patch for patch in patches if patch.problem]


def _is_gone(module: str) -> bool:
    """Whether its package is in use and lacks it, so that no import will ever patch it. This imports nothing."""
    name, *parts = module.split(".")
    if sys.modules.get(name) is None or module in sys.modules:
        return False
    folders = getattr(sys.modules[name], "__path__", None)
    for part in parts:
        if not folders or (spec := PathFinder.find_spec(part, list(folders))) is None:
            return True
        folders = getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations)
    return False
