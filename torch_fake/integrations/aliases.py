"""Names that programs import before they enter a mode, as in `from safetensors import safe_open`."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_fake.cuda import stand_ins
from torch_fake.cuda.stand_ins import StandInFunction, original_of
from torch_fake.engine import patches

Namespace = dict[str, Any]
Alias = tuple[Namespace, str, Any]  # a module's globals, the name, and its stand-in

# torch's own modules may compare its classes and factories by identity, and ours need the originals.
_KEEP_TORCHS_NAMES = ("torch", "torch_fake")


class _Aliases:
    """While a mode is in use, each module that holds an original under its own name holds the stand-in instead."""

    def __init__(self) -> None:
        self.functions: dict[str, StandInFunction] = {}
        self._found: dict[str, list[Alias]] = {}
        self._searched: set[str] = set()
        self._counts = 0, 0

    def install(self, undo: list[patches.Undo]) -> None:
        self._search_new_modules()
        for aliases in self._found.values():
            for namespace, name, stand_in in aliases:
                if namespace.get(name) is original_of(stand_in):
                    undo.append(functools.partial(_put_back, namespace, name, stand_in))
                    namespace[name] = stand_in

    def _search_new_modules(self) -> None:
        counts = len(self.functions) + len(stand_ins.BY_NAME), len(sys.modules)
        if counts[0] != self._counts[0]:
            self._searched.clear()
        new = () if counts == self._counts else sys.modules.keys() - self._searched
        for name in *new, "__main__":  # a notebook imports more names at any time
            module = sys.modules.get(name)
            self._found.pop(name, None)
            if type(module) is ModuleType and (aliases := self._aliases_in(name, vars(module))):
                self._found[name] = aliases
            if type(module) is not ModuleType or not getattr(vars(module).get("__spec__"), "_initializing", False):
                self._searched.add(name)
        self._counts = counts

    def _aliases_in(self, module_name: str, namespace: Namespace) -> list[Alias]:
        keeps = module_name.partition(".")[0] in _KEEP_TORCHS_NAMES
        return [
            (namespace, name, table[name])
            for table in ([self.functions] if keeps else [self.functions, stand_ins.BY_NAME])
            for name in filter(namespace.__contains__, table)
            if original_of(namespace[name]) is original_of(table[name])
        ]


def _put_back(namespace: Namespace, name: str, stand_in: Any) -> None:
    if namespace.get(name) is stand_in:
        namespace[name] = original_of(stand_in)


_aliases = _Aliases()
patches.while_held(_aliases.install)


def replace_everywhere(home: ModuleType, replacements: dict[str, Callable[..., Any]]) -> None:
    """As `patches.replaces`, in every module that holds one of these functions of `home` under the same name."""
    for name, replacement in replacements.items():
        _aliases.functions[name] = StandInFunction(getattr(home, name), replacement)
    patches.while_held(_aliases.install)  # again, since a mode may be in use already
