"""Python source that makes a call's result again, from the graph's outputs and the objects that the guards fetched."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

from torch_fake.compiler.frames.guards import slot
from torch_fake.compiler.frames.policy import Kind, container_base
from torch_fake.compiler.frames.unseen import MISSING, Unsupported
from torch_fake.compiler.frames.world import World, name_of


class ResultBuilder:
    def __init__(self, world: World, spell_special: Callable[[ResultBuilder, Any], str | None]) -> None:
        """`spell_special` gives the source for the library's own objects, and None for all others."""
        self.world, self._spell_special = world, spell_special
        self.lines: list[str] = []
        self.variables: dict[str, None] = {}  # of the guards, in order
        self._built: dict[int, tuple[str, Any]] = {}

    def spell(self, value: Any) -> str:
        world, source = self.world, self.world.sources.get(id(value))
        if source is not None:
            if source.variable not in world.guards.constants:
                self.variables[source.variable] = None
            return source.variable
        if id(value) in self._built:
            return self._built[id(value)][0]
        if (special := self._spell_special(self, value)) is not None:
            return special
        if type(value) is tuple:
            return f"({''.join(f'{self.spell(item)}, ' for item in value)})"
        if type(value) is slice:
            return f"slice(*{self.spell((value.start, value.stop, value.step))})"
        if world.is_value(value) or (type(value) is types.BuiltinFunctionType and world.is_value(value.__self__)):
            return world.guards.constant(value)
        if type(value) is types.MethodType:
            return f"{world.guards.constant(types.MethodType)}(*{self.spell((value.__func__, value.__self__))})"
        if world.kind(value) not in (Kind.CONTAINER, Kind.INSTANCE) or isinstance(value, BaseException):
            raise Unsupported(f"the frame returns {name_of(type(value))} object, which cannot be made again")
        return self._build(value)

    def _build(self, value: Any) -> str:
        """The object comes first and its contents after, so that they can refer to it."""
        cls, constant = type(value), self.world.guards.constant
        base: Any = container_base(cls) if self.world.kind(value) is Kind.CONTAINER else object
        maker = next(each for each in cls.__mro__ if type(vars(each).get("__new__")) is types.BuiltinFunctionType)
        if base not in (object, list, tuple, dict, set, frozenset, collections.OrderedDict):
            raise Unsupported(f"the frame returns {name_of(value)}, which cannot be made again")
        items = f", {self.spell(tuple(base.__iter__(value)))}" if base in (tuple, frozenset) else ""
        name = f"result{len(self._built)}"
        self._built[id(value)] = name, value
        self.lines.append(f"{name} = {constant(maker.__new__)}({constant(cls)}{items})")
        if base in (list, set):
            fill = constant(list.extend if base is list else set.update)
            self.lines.append(f"{fill}({name}, {self.spell(tuple(base.__iter__(value)))})")
        elif issubclass(base, dict):
            for item in list(base.items(value)):
                self.lines.append(f"{constant(base.__setitem__)}({name}, {', '.join(map(self.spell, item))})")
        if base is not tuple or cls.__dictoffset__:
            self._copy_attributes(name, value)
        return name

    def _copy_attributes(self, name: str, value: Any) -> None:
        constant = self.world.guards.constant
        attributes = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
        if attributes:
            pairs = ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in attributes.items())
            self.lines.append(f"{constant(object.__getattribute__)}({name}, '__dict__').update({{{pairs}}})")
        for base in type(value).__mro__:
            for field, descriptor in vars(base).items():
                is_field = type(descriptor) is types.MemberDescriptorType and field not in ("__dict__", "__weakref__")
                if is_field and (item := slot(descriptor, value)) is not MISSING:
                    self.lines.append(f"{constant(descriptor)}.__set__({name}, {self.spell(item)})")
