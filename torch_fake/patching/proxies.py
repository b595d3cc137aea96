"""Proxies for functions and classes that are written in C, and so cannot be changed.

Each is equal to its original and hashes like it, so that tables which hold either find both.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

from torch_fake.patching.sites import Site


class FunctionProxy:
    """Where its patch is active, it calls `replacement(original, ...)`. Like a built-in, it binds to no instance."""

    __slots__ = ("__dict__", "_is_active", "_original", "_replacement", "_site")
    __name__: str

    def __init__(self, original: Any, site: Site) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._replacement, self._is_active = original, site.function, site.is_active
        self._site = site

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_active():
            return self._replacement(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        """pickle refuses an object whose name leads to another one."""
        owner, name = self._site.owner, self._site.name
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)

    def __repr__(self) -> str:
        return repr(self._original)


class BuiltinProxy(FunctionProxy):
    """It passes `isinstance` too, which Dynamo asks of the built-ins that it has polyfills for."""

    __class__ = BuiltinFunctionType  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class MethodProxy(FunctionProxy):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class FactoryProxy(FunctionProxy):
    """Factories are called often, and their patches are only for an integer device."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return self._original(*args)
        if type(kwargs.get("device")) is int:
            return super().__call__(*args, **kwargs)
        return self._original(*args, **kwargs)


class ClassProxy(type):
    """Where its patch is active, calling it calls `_construct`."""

    _original: type
    _construct: Callable[..., Any]
    _is_active: Callable[[], bool]

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        if bases:  # a subclass inherits from the real thing
            return type(name, tuple(map(original_of, bases)), namespace)
        return super().__new__(mcs, name, bases, namespace)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return (cls._construct if cls._is_active() else cls._original)(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls._original) or type(instance) is cls._construct

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(original_of(subclass), cls._original)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._original

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls._original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._original, name)


def class_proxy(original: type, site: Site, construct: Callable[..., Any]) -> ClassProxy:
    namespace = {"__module__": site.owner.__name__, "__doc__": original.__doc__}
    return ClassProxy(
        site.name, (), namespace | {"_original": original, "_construct": construct, "_is_active": site.is_active}
    )


def original_of(value: Any) -> Any:
    return value._original if isinstance(value, (FunctionProxy, ClassProxy)) else value
