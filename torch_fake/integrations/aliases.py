"""Names that programs import before they enter a mode, as in `from safetensors import safe_open`."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_fake.cuda import stand_ins
from torch_fake.cuda.stand_ins import StandInFunction, original_of
from torch_fake.engine import patches

Namespace = dict[str, Any]

# torch's own modules may compare its classes and factories by identity, and ours need the originals.
_KEEP_TORCHS_NAMES = ("torch", "torch_fake")


class _Aliases:
    """While a mode is in use, each module that holds an original under its own name holds a stand-in instead."""

    def __init__(self) -> None:
        self.functions: dict[str, tuple[Any, Callable[..., Any]]] = {}  # the original, unwrapped, and its replacement
        self._found: dict[str, list[tuple[Namespace, str]]] = {}
        self._made: dict[str, StandInFunction] = {}
        self._searched: set[str] = set()
        self._counts = 0, 0

    def install(self, undo: list[patches.Undo]) -> None:
        self._search_new_modules()
        for aliases in self._found.values():
            for namespace, name in aliases:
                held = namespace.get(name)
                if (stand_in := self._stand_in_for(name, held)) is not None:
                    undo.append(functools.partial(_put_back, namespace, name, held, stand_in))
                    namespace[name] = stand_in

    def _stand_in_for(self, name: str, held: Any) -> Any:
        if name not in self.functions:
            return stand_ins.BY_NAME[name] if held is original_of(stand_ins.BY_NAME[name]) else None
        original, replacement = self.functions[name]
        if name not in self._made or original_of(self._made[name]) is not held:
            # Another patch, such as the command's redirection of files, may have come first.
            if inspect.unwrap(held, stop=lambda each: isinstance(each, StandInFunction)) is not original:
                return None
            self._made[name] = StandInFunction(held, replacement)
        return self._made[name]

    def _search_new_modules(self) -> None:
        counts = len(self.functions) + len(stand_ins.BY_NAME), len(sys.modules)
        if counts[0] != self._counts[0]:
            self._searched.clear()
        new = () if counts == self._counts else sys.modules.keys() - self._searched
        for name in *new, "__main__":  # a notebook imports more names at any time
            namespace = _namespace_of(sys.modules.get(name))
            self._found.pop(name, None)
            if names := self._names_in(name, namespace):
                self._found[name] = [(namespace, each) for each in names]
            if not getattr(namespace.get("__spec__"), "_initializing", False):
                self._searched.add(name)
        self._counts = counts

    def _names_in(self, module_name: str, namespace: Namespace) -> list[str]:
        names = [*filter(namespace.__contains__, self.functions)]
        if module_name.partition(".")[0] not in _KEEP_TORCHS_NAMES:
            table = stand_ins.BY_NAME
            held = filter(namespace.__contains__, table)
            names += [name for name in held if original_of(namespace[name]) is original_of(table[name])]
        return names


def _namespace_of(module: object) -> Namespace:
    """Without waking a module that loads lazily."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _put_back(namespace: Namespace, name: str, held: Any, stand_in: Any) -> None:
    if namespace.get(name) is stand_in:
        namespace[name] = held


_aliases = _Aliases()
patches.while_held(_aliases.install)


def replace_everywhere(home: ModuleType, replacements: dict[str, Callable[..., Any]]) -> None:
    """As `patches.replaces`, in every module that holds one of these functions of `home` under the same name."""
    for name, replacement in replacements.items():
        _aliases.functions[name] = inspect.unwrap(getattr(home, name)), replacement
    patches.if_held(_aliases.install)
