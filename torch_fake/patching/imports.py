"""Imports that happen inside a mode.

torch loads much of itself on first use. Those modules run outside the mode, or they would keep fake tensors, our
patches and the virtual GPU's answers for the rest of the process.
The post-import hook patches other modules once the program has imported them.
"""

import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch_fake.patching import registry, ways
from torch_fake.patching.activation import this_thread, unset_fake_temporarily
from torch_fake.patching.interrupts import Undo


def _runs_outside_mode(name: str) -> bool:
    return name.startswith("torch.") and this_thread.engine is not None


class _Loader(Loader):
    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.inner.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self.inner
        if _runs_outside_mode(name):
            with unset_fake_temporarily(), registry.lifted():
                self.inner.exec_module(module)
        else:
            self.inner.exec_module(module)
        registry.imported(name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not registry.is_awaited(name) and not _runs_outside_mode(name):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


_FINDER = _Finder()


def _remove_finder() -> None:
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)


@registry.patch(sys, "meta_path", way=ways.custom, why="modules are patched as they are imported")
def _install_finder(undo: list[Undo]) -> None:
    undo.append(_remove_finder)
    sys.meta_path.insert(0, _FINDER)
