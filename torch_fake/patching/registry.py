"""The one list of patches. Each waits for its module to be imported, and is in place only while its scope is held."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar

from torch_fake.patching import ways
from torch_fake.patching.interrupts import Undo
from torch_fake.patching.scopes import Scope
from torch_fake.patching.sites import Installer, Patch, Way
from torch_fake.patching.versions import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.RLock()
_declared: list[Patch] = []


class _Layer:
    """Patches that are put in place and taken out together."""

    def __init__(self) -> None:
        self.waiting: dict[str | None, list[Patch]] = {}  # by the module that each needs
        self.installers: dict[Installer, Patch] = {}
        self.undo: list[Undo] = []
        self.holders: set[tuple[int, object]] = set()  # each thread, with its reason

    def install(self) -> None:
        if not self.holders:
            return
        if not self.undo:
            self.undo.append(int)  # so that the layer counts as installed
            self._run(self.installers.copy())
        if ready := [name for name in self.waiting if name is None or _is_loaded(name)]:
            self.apply(ready)

    def apply(self, modules: Iterable[str | None]) -> None:
        """Bind and install the patches that wait for these."""
        new: dict[Installer, Patch] = {}
        for module in modules:
            while self.undo and (waiting := self.waiting.get(module)):
                for installer in self._bind(patch := waiting[0]):
                    for installers in new, self.installers:
                        installers.pop(installer, None)  # a shared one comes after all that share it
                        installers[installer] = patch
                with suppress(ValueError):  # only now, so that an interrupt loses none
                    waiting.remove(patch)
            if not self.waiting.get(module):
                self.waiting.pop(module, None)
        self._run(new)

    def _bind(self, patch: Patch) -> Sequence[Installer]:
        """A library may change in any way, and its import must still work."""
        if patch in _binding:
            return ()
        try:
            _binding.add(patch)
            if (site := patch.site()) is None:
                patch.problem = None if patch.if_absent == "skip" else "missing"
                return ()
            installers, patch.is_applied = patch.way(site), True
            return installers
        except Exception as error:
            patch.problem = str(error) if isinstance(error, Unsupported) else f"failed with {error!r}"
            return ()
        finally:
            _binding.discard(patch)

    def _run(self, installers: Mapping[Installer, Patch]) -> None:
        for installer, patch in installers.items():
            try:
                installer(self.undo)
            except Exception as error:
                patch.problem = f"failed with {error!r}"

    def uninstall(self) -> None:
        while self.undo:
            self.undo[-1]()
            self.undo.pop()


_binding: set[Patch] = set()
_of_modes, _of_runs = _LAYERS = _Layer(), _Layer()  # a run's patches wrap a mode's


def _is_loaded(name: str) -> bool:
    return name in sys.modules and not getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False)


def patch(
    owner: Any,
    *names: str,
    why: str,
    scope: Scope = Scope.MODE,
    way: Way = ways.call,
    if_absent: Literal["report", "skip", "add"] = "report",
) -> Callable[[Function], Function]:
    """Declare that each `owner.name` is changed by the decorated function.

    Args:
        owner: "package.module" or "package.module:Class", which is patched once it has been imported; or an object.
        why: what would go wrong without it. `torch-fake doctor` shows it.
        way: what the function is. By default it is called in the target's place, and gets the original first.
        if_absent: "skip" for a target that only some versions or systems have, and "add" for one that we supply.
    """

    def declare(function: Function) -> Function:
        layer = _of_runs if scope.needs_run else _of_modes
        with _lock:
            for name in names or ("",):
                _declared.append(new := Patch(owner, name, function, why, scope, way, if_absent))
                layer.waiting.setdefault(new.module, []).append(new)
            if new.module is None or _is_loaded(new.module):
                layer.apply([new.module])
        return function

    return declare


def when_imported(module: str, *, why: str, scope: Scope = Scope.MODE) -> Callable[[Function], Function]:
    """For targets that are found only by looking: the function gets the module, once, and declares their patches."""
    return patch(module, why=why, scope=scope, way=ways.once)


def declared() -> list[Patch]:
    return _declared.copy()


def is_awaited(module: str) -> bool:
    return any(module in layer.waiting for layer in _LAYERS)


def imported(module: str) -> None:
    """The post-import hook."""
    with _lock:
        for layer in _LAYERS:
            layer.apply([module])


def hold(reason: object, *, for_run: bool = False) -> None:
    """Until `release`, the patches of modes are in place, and with `for_run` those of runs too."""
    with _lock:
        for layer in _LAYERS[: 1 + for_run]:
            layer.holders.add((threading.get_ident(), reason))
            layer.install()


def release(reason: object) -> None:
    """Safe to repeat after an interrupt."""
    with _lock:
        for layer in reversed(_LAYERS):
            layer.holders.discard((threading.get_ident(), reason))
            if not layer.holders:
                layer.uninstall()


@contextmanager
def held_for_run() -> Iterator[None]:
    reason = object()
    try:
        hold(reason, for_run=True)
        yield
    finally:
        release(reason)


@contextmanager
def lifted() -> Iterator[None]:
    """torch as it really is, unless another thread needs the patches."""
    try:
        with _lock:
            if all(thread == threading.get_ident() for thread, _ in _of_modes.holders):
                for layer in reversed(_LAYERS):
                    layer.uninstall()
        yield
    finally:
        with _lock:
            for layer in _LAYERS:
                layer.install()
