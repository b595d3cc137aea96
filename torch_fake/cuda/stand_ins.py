"""Stand-ins for torch's classes and functions, for calls that fail in C++ before anything is dispatched.

Each is equal to its original and hashes like it, so that tables which hold either find both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import torch

from torch_fake.cuda import attributes
from torch_fake.engine import patches
from torch_fake.engine.activation import this_thread
from torch_fake.engine.imports import when_imported

BY_NAME: dict[str, Any] = {}  # those that stand for an attribute of a module


class StandInFunction:
    """In a mode, calls `replacement(original, ...)`."""

    __slots__ = ("__dict__", "_original", "_replacement")
    __name__: str

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._replacement = original, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.engine is None:
            return self._original(*args, **kwargs)
        return self._replacement(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        return self._original.__reduce__() if isinstance(self._original, BuiltinFunctionType) else self.__name__

    def __repr__(self) -> str:
        return repr(self._original)


class _StandInMethod(StandInFunction):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class _StandInFactory(StandInFunction):
    """Factories are called often, and seldom with an integer device."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return self._original(*args)
        if type(kwargs.get("device")) is int:
            return super().__call__(*args, **kwargs)
        return self._original(*args, **kwargs)


def replace_function(name: str, replacement: Callable[..., Any], *, only_for_integers: bool = False) -> None:
    kind = _StandInFactory if only_for_integers else StandInFunction
    _put_in_place(torch, name, kind(vars(torch)[name], replacement))


def _put_in_place(module: ModuleType, name: str, stand_in: Any) -> None:
    BY_NAME[name] = stand_in
    attributes.constant(module, name, stand_in)


def replace_method(name: str, replacement: Callable[..., Any]) -> None:
    patches.assign(torch.Tensor, name, lambda original: _StandInMethod(original, replacement))


class _StandInClass(type):
    """For classes written in C, which cannot be changed."""

    _original: type
    _construct: Callable[..., Any]

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        if bases:  # a subclass inherits from the real thing
            return type(name, tuple(map(original_of, bases)), namespace)
        return super().__new__(mcs, name, bases, namespace)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return (cls._original if this_thread.engine is None else cls._construct)(*args, **kwargs)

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


def replace_class(name: str, construct: Callable[..., Any], module: ModuleType = torch) -> None:
    original = vars(module)[name]
    namespace = {"__module__": module.__name__, "__doc__": original.__doc__}
    _put_in_place(module, name, _StandInClass(name, (), namespace | {"_original": original, "_construct": construct}))


def original_of(value: Any) -> Any:
    return value._original if isinstance(value, (StandInFunction, _StandInClass)) else value


def constructs(kind: type, construct: Callable[..., Any]) -> None:
    """For classes written in Python: in a mode, `construct` is the `__new__` of `kind` and of its subclasses."""

    def make(original: Callable[..., Any]) -> Any:
        def new(cls: type, *args: Any, **kwargs: Any) -> Any:
            return (original if this_thread.engine is None else construct)(cls, *args, **kwargs)

        return staticmethod(new)

    patches.assign(kind, "__new__", make)


# TorchScript knows torch's functions and classes by identity.
@when_imported("torch.jit._builtins")
def _adapt_builtins(module: ModuleType) -> None:
    patches.replaces(module, "_find_builtin")(lambda original, function: original(original_of(function)))


@when_imported("torch.jit.annotations")
def _adapt_annotations(module: ModuleType) -> None:
    @patches.replaces(module, "try_ann_to_type")
    def to_type(original: Callable[..., Any], annotation: Any, *args: Any, **kwargs: Any) -> Any:
        classes = (torch.device, torch.Generator, torch.Stream)
        return original(next((each for each in classes if each == annotation), annotation), *args, **kwargs)
