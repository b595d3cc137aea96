"""Names that programs import before they enter a mode, as in `from safetensors import safe_open`."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from torch_fake.patching.interrupts import Undo
from torch_fake.patching.proxies import FunctionProxy, original_of
from torch_fake.patching.sites import Site

Namespace = dict[str, Any]

# torch's own modules may compare its classes and factories by identity, and ours need the originals.
_KEEP_TORCHS_NAMES = ("torch", "torch_fake")


class _Aliases:
    """While a mode is in use, each module that holds an original holds a proxy instead."""

    def __init__(self) -> None:
        self._functions: dict[str, tuple[Any, Site]] = {}  # the original, unwrapped, and its patch
        self._proxies: dict[int, Any] = {}  # for modules outside torch, by the id of the original
        self._ids: set[int] = set()  # of those originals and their proxies
        self._found: dict[str, list[tuple[Namespace, str]]] = {}
        self._made: dict[str, FunctionProxy] = {}
        self._searched: set[str] = set()
        self._counts = 0, 0

    def add_function(self, site: Site) -> None:
        self._functions[site.name] = inspect.unwrap(getattr(site.owner, site.name)), site

    def add_proxy(self, proxy: Any) -> None:
        self._proxies[id(original_of(proxy))] = proxy
        self._ids |= {id(original_of(proxy)), id(proxy)}

    def install(self, undo: list[Undo]) -> None:
        self._search_new_modules()
        for aliases in self._found.values():
            for namespace, name in aliases:
                held = namespace.get(name)
                if (proxy := self._proxy_for(name, held)) is not None:
                    undo.append(functools.partial(_put_back, namespace, name, held, proxy))
                    namespace[name] = proxy

    def _proxy_for(self, name: str, held: Any) -> Any:
        if id(held) in self._proxies or name not in self._functions:
            return self._proxies.get(id(held))
        original, site = self._functions[name]
        if name not in self._made or original_of(self._made[name]) is not held:
            # Somebody else's wrapper may have come first.
            if inspect.unwrap(held, stop=lambda each: isinstance(each, FunctionProxy)) is not original:
                return None
            self._made[name] = FunctionProxy(held, site)
        return self._made[name]

    def _search_new_modules(self) -> None:
        counts = len(self._functions) + len(self._proxies), len(sys.modules)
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
        names = [*filter(namespace.__contains__, self._functions)]
        if module_name.partition(".")[0] not in _KEEP_TORCHS_NAMES:
            held = namespace.copy()  # another thread may be importing it
            if not self._ids.isdisjoint(map(id, held.values())):
                names += [name for name, value in held.items() if id(value) in self._ids]
        return names


def _namespace_of(module: object) -> Namespace:
    """Without waking a module that loads lazily."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _put_back(namespace: Namespace, name: str, held: Any, proxy: Any) -> None:
    if namespace.get(name) is proxy:
        namespace[name] = held


ALIASES = _Aliases()
