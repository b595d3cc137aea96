"""What is known in advance about objects, functions and frames. This much is Python's; a library adds its own."""

from __future__ import annotations

import builtins
import collections
import contextlib
import copyreg
import enum
import functools
import importlib
import inspect
import itertools
import logging
import operator
import os
import re
import sys
import sysconfig
import types
from typing import TYPE_CHECKING, Any

from torch_fake.compiler.frames.unseen import Unseen

if TYPE_CHECKING:
    from torch_fake.compiler.frames.world import World


class Kind(enum.Enum):
    VALUE = "immutable, and guarded by equality"
    CONSTANT = "immutable, and guarded by identity"
    NAMESPACE = "a class or a module: guarded by identity, and its attributes as they are read"
    LEAF = "the library watches what is done with it, as with a tensor"
    CONTAINER = "its items are guarded as they are read"
    INSTANCE = "all its state is in its attributes"
    CALLABLE = "a function, a method or a partial application"
    OPAQUE = "it has state that cannot be seen, as a file or an iterator has"
    UNSEEN = "not a real value"


class Treatment(enum.Enum):
    WATCH = "follow every instruction"
    PASS = "the policy has guarded what this frame reads; watch the frames that it starts"
    TRUST = "a function of its arguments; ignore it and the frames that it starts"


C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
C_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
MEMOISED = type(functools.lru_cache(len))
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, types.MappingProxyType)

_VALUES = {int, float, complex, str, bytes, range}
_CONSTANTS = (
    type(None), bool, type(...), type(NotImplemented), enum.Enum, re.Pattern, types.CodeType, types.GenericAlias,
    types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType, *C_DESCRIPTORS,
)  # fmt: skip
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, MEMOISED, *C_FUNCTIONS)
_TRANSPARENT_BASES = {
    object, *_VALUES, *CONTAINERS, bool, slice, property, staticmethod, classmethod, types.SimpleNamespace,
    types.CellType, collections.OrderedDict, collections.defaultdict, operator.itemgetter,
}  # fmt: skip
_ITERATORS = {enumerate, zip, map, filter, reversed, *(each for each in vars(itertools).values() if type(each) is type)}
_HARMLESS_TO_MAKE = {*_ITERATORS, functools.partial, types.MethodType, bytearray}
_PURE_BUILTINS = (
    "abs all any ascii bin callable chr divmod format hash hex isinstance issubclass iter len max min next oct ord "
    "pow repr round sorted sum"
)
_PURE_OPERATORS = (
    "abs add and_ concat contains eq floordiv ge getitem gt index inv invert is_ is_not le lshift lt matmul mod mul "
    "ne neg not_ or_ pos pow rshift sub truediv truth xor"
)
_PURE = {
    *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
    *(getattr(operator, name) for name in _PURE_OPERATORS.split()),
    functools.reduce, itertools.tee, sys.intern, sys.exc_info,
}  # fmt: skip
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TRUSTED_MODULES = ("abc.py", "typing.py", "enum.py", "re.py", "re" + os.sep, "importlib" + os.sep)
_TRUSTED_CODE = [
    each.__code__ for each in (inspect.signature, vars(copyreg)["_slotnames"], vars(copyreg)["__newobj__"])
]
_TRUSTED_FILES = (*(_STANDARD_LIBRARY + name for name in _TRUSTED_MODULES), "<frozen abc>", "<frozen importlib")


def container_base(cls: type) -> Any:
    """The built-in type whose methods read a container without running any of a subclass's."""
    return next(base for base in cls.__mro__ if base in CONTAINERS or base is collections.OrderedDict)


def _has_no_hidden_state(cls: type) -> bool:
    """Whether every base is written in Python, or is a built-in type whose state the watcher can read."""
    for base in cls.__mro__:
        own = base.__dict__
        is_c = isinstance(own.get("__new__"), C_FUNCTIONS) and own["__new__"].__self__ is base
        is_c = is_c or any(type(each) in C_DESCRIPTORS and each.__objclass__ is base for each in own.values())
        is_harmless = base in _TRANSPARENT_BASES or base.__module__ == "typing" or issubclass(base, BaseException)
        if is_c and not is_harmless:
            return False
    return True


class Policy:
    # The frame through which the library's compiled functions hand back their results, if there is one.
    result_code: types.CodeType | None = None

    def kind_of(self, cls: type) -> Kind:
        if issubclass(cls, Unseen):
            return Kind.UNSEEN
        if cls in _VALUES:
            return Kind.VALUE
        if issubclass(cls, (type, types.ModuleType)):
            return Kind.NAMESPACE
        if issubclass(cls, _CONSTANTS) or cls.__module__ == "typing":
            return Kind.CONSTANT
        if issubclass(cls, _CALLABLES):
            return Kind.CALLABLE
        if issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields"):  # a named tuple written in C
            return Kind.CONTAINER
        if not _has_no_hidden_state(cls) or issubclass(cls, tuple(_VALUES)):
            return Kind.OPAQUE
        return Kind.CONTAINER if issubclass(cls, CONTAINERS) else Kind.INSTANCE

    def may_make(self, cls: type) -> bool:
        """Whether making an instance reads nothing but the arguments and changes nothing."""
        return cls in _HARMLESS_TO_MAKE or (_has_no_hidden_state(cls) and not hasattr(cls, "__del__"))

    def is_pure(self, function: Any) -> bool:
        """Whether a callable that has no Python frame reads nothing but its arguments and changes nothing."""
        is_builtin = type(function) is types.BuiltinFunctionType
        return is_builtin and (function.__module__ in ("math", "cmath") or function in _PURE)

    def is_query(self, function: Any) -> bool:
        """Whether a guard may call it again, to learn about state that cannot otherwise be seen."""
        if type(function) is MEMOISED:
            return function.cache_parameters()["maxsize"] != 0
        return function is logging.Logger.isEnabledFor or function is importlib.import_module

    def early(self, query: Any) -> Any:
        """The query as it may be called ahead of the work that the watch has put off. It may raise `Unsupported`."""
        return query

    def allows_effect(self) -> bool:
        """Whether an older container may be changed now. Whoever says so must replay and undo `World.effects`."""
        return False

    def symbol_for(self, expression: str, label: str, number: int | float, *, is_shared: bool) -> Any:
        """What stands in for a number that is not to be a constant, or None. Other threads can see a shared one."""
        return None

    def is_temporary(self, attribute: Any) -> bool:
        """Whether it is in its place only during the watch, so that no guard would find it there."""
        return False

    def is_user_file(self, file: str) -> bool:
        return not file.startswith((_STANDARD_LIBRARY, os.path.dirname(__file__), "<frozen ")) or "-packages" in file

    def trusts(self, code: types.CodeType) -> bool:
        return code.co_filename.startswith(_TRUSTED_FILES) or code in _TRUSTED_CODE

    def enter(self, world: World, frame: types.FrameType) -> Treatment:
        return Treatment.TRUST if self.trusts(frame.f_code) else Treatment.WATCH

    def may_run_unwatched(self, file: str) -> bool:
        """Whether trusted code may call back into this file."""
        return not self.is_user_file(file)

    def is_operator(self, function: Any) -> bool:
        """Whether a pure function hands back its result through `result_code`."""
        return False

    def check_type_test(self, value: Any, classes: Any) -> None:
        """May refuse `isinstance`, where a fake or a proxy would answer differently from the real value."""

    def check_comparison(self, left: Any, right: Any) -> None:
        """May refuse `is`, `==` or `in`, for the same reason."""

    def check_error(self, error: BaseException, is_from_trusted_code: bool) -> None:
        """May refuse to let the program see an error that a real run might not raise."""

    def for_real(self) -> contextlib.AbstractContextManager[Any]:
        """Sets aside whatever stands in for the real world, while the watcher imports a module or runs a query."""
        return contextlib.nullcontext()
