"""The names of a call's arguments, and results that are objects which pytrees do not know."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from torch_fake._torch import pytree
from torch_fake.compiler.graph.places import Place
from torch_fake.compiler.graph.recorder import SYMBOLS
from torch_fake.engine.diagnostics.frames import Line, user_line


def function_of(target: Any) -> Any:
    """The function that the user would say is being called."""
    if isinstance(owner := getattr(target, "__self__", None), Module) and target.__name__ == "_call_impl":
        target = owner
    return target.forward if isinstance(target, Module) else target


def name_of_frame(target: Any) -> str:
    function = function_of(target)
    return getattr(function, "__qualname__", None) or type(function).__qualname__


def place_of(target: Any) -> Place:
    code = getattr(inspect.unwrap(function_of(target)), "__code__", None)
    return Place(
        user_line() if code is None else Line(code.co_filename, code.co_firstlineno), name_of_frame(target), ()
    )


def positional_names(target: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(function_of(target)).parameters.values()
    except (TypeError, ValueError):  # built-in functions have no signature
        parameters = {}.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{index}" for index in range(len(names), count))][:count]


class _Fields(NamedTuple):
    cls: type
    names: tuple[str, ...]


class _Opened:
    """Flattens to an object's attributes, and comes back as an object of its class."""

    def __init__(self, value: Any, within: tuple[int, ...]) -> None:
        self.fields = _Fields(type(value), tuple(vars(value)))
        self.values = [open_objects(item, (*within, id(value))) for item in vars(value).values()]


def _rebuild(values: Any, fields: _Fields) -> Any:
    rebuilt: Any = object.__new__(fields.cls)
    vars(rebuilt).update(zip(fields.names, values, strict=True))
    return rebuilt


pytree.register_pytree_node(_Opened, lambda opened: (opened.values, opened.fields), _rebuild)


def open_objects(tree: Any, within: tuple[int, ...] = ()) -> Any:
    """Lets a pytree see the tensors in an object such as a model's key-value cache."""

    def open_leaf(leaf: Any) -> Any:
        is_ordinary = type(leaf).__new__ is object.__new__ and hasattr(leaf, "__dict__")
        if not is_ordinary or isinstance(leaf, SYMBOLS) or id(leaf) in within:
            return leaf
        opened = _Opened(leaf, within)
        return opened if any(isinstance(each, (Tensor, *SYMBOLS)) for each in pytree.tree_leaves(opened)) else leaf

    return pytree.tree_map(open_leaf, tree)
