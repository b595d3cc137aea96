"""A declared patch, and the place that it changes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from torch_fake.patching.interrupts import Undo
from torch_fake.patching.scopes import Scope

# Appends an idempotent undo to the list before it makes its change, so that an interrupt leaves no patch behind.
Installer = Callable[[list[Undo]], None]


class Site(NamedTuple):
    owner: Any
    name: str
    function: Any  # what was decorated
    is_active: Callable[[], bool]


# How a patch gets into its site. `ways` has them all. Several patches may share an installer.
Way = Callable[[Site], Sequence[Installer]]


@dataclass(eq=False)
class Patch:
    owner: Any  # "package.module", "package.module:Class", or the object itself
    name: str  # empty where the owner as a whole is adapted
    function: Any
    why: str
    scope: Scope
    way: Way
    if_absent: str  # "report", "skip" or "add"
    number: int  # in the order of declaration
    is_applied: bool = False
    problem: str | None = None

    @property
    def module(self) -> str | None:
        """What must be imported first."""
        return self.owner.partition(":")[0] if isinstance(self.owner, str) else None

    @property
    def target(self) -> str:
        owner = self.owner
        if isinstance(owner, ModuleType):
            owner = owner.__name__
        elif not isinstance(owner, str):
            named = owner if hasattr(owner, "__qualname__") else type(owner)
            owner = f"{named.__module__}.{named.__qualname__}"
        return f"{owner.replace(':', '.')}.{self.name}".rstrip(".")

    def site(self) -> Site | None:
        """None where the target is not there."""
        owner = self.owner
        try:
            if isinstance(owner, str):
                module, _, path = owner.partition(":")
                owner = functools.reduce(getattr, filter(None, path.split(".")), sys.modules[module])
            if self.name and self.if_absent != "add":
                getattr(owner, self.name)
        except AttributeError:
            return None
        return Site(owner, self.name, self.function, self.scope.is_active)
