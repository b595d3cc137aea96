"""Side effects on older containers. They happen during the watch, are taken back after it, and are replayed as source.

An object's attributes and a module's globals are dicts too. Setting a key or appending reads nothing, and so needs no
guard. Any other change, and any wider read after a change, first has the original contents guarded in full.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch_fake.compiler.frames.policy import container_base
from torch_fake.compiler.frames.unseen import MISSING

if TYPE_CHECKING:
    from torch_fake.compiler.frames.results import ResultBuilder

CHANGEABLE = (list, dict, set, collections.OrderedDict, collections.deque)


def _items(container: Any) -> list[Any]:
    base = container_base(type(container))
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def refill(container: Any, items: Any) -> None:
    """Replace the contents, without running any method of a subclass."""
    base = container_base(type(container))
    old = list(base.__iter__(container))
    new = [key for key, _ in items] if issubclass(base, dict) else items
    if len(old) > len(new) or not all(map(_is_same_member, old, new)):  # clearing breaks any loop over it
        base.clear(container)
        old = []
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    elif added := items[len(old) :]:
        (set.update if base is set else base.extend)(container, added)


def _is_same_member(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (str, int) and old == new)


class Change:
    """What has been done to one container."""

    def __init__(self, container: Any) -> None:
        self.container, self.base = container, container_base(type(container))
        self.old_values: dict[Any, Any] = {}  # of a dict, for the keys that have been set
        self.old_length = self.base.__len__(container)  # of a list that has only grown
        self.old_items: list[Any] | None = None  # once they are all guarded
        self.symbols: dict[Any, Any] = {}  # that stand in for a dict's numbers

    def undo(self) -> None:
        if self.old_items is not None:
            refill(self.container, self.old_items)
        elif self.base is list:
            list.__delitem__(self.container, slice(self.old_length, None))
        else:
            for key, value in self.old_values.items():
                if value is not MISSING:
                    self.base.__setitem__(self.container, key, value)
                elif dict.__contains__(self.container, key):
                    self.base.__delitem__(self.container, key)

    def spell(self, builder: ResultBuilder) -> list[str]:
        constant, spell, container = builder.world.guards.constant, builder.spell, self.container
        if self.old_items is not None:
            return [f"{constant(refill)}({spell(container)}, {spell(tuple(_items(container)))})"]
        if self.base is list:
            return [
                f"{constant(list.extend)}({spell(container)}, {spell(tuple(_items(container)[self.old_length :]))})"
            ]
        return [
            f"{constant(self.base.__setitem__)}({spell(container)}, {spell(key)}, {spell(value)})"
            for key in self.old_values
            if (value := dict.get(container, key, MISSING)) is not self.symbols.get(key, MISSING)
        ]


class Effects:
    def __init__(self, guard_contents: Callable[[Any], Any]) -> None:
        self.changes: dict[int, Change] = {}
        self.count = 0  # of the program's own, which leaves out symbols
        self._guard_contents = guard_contents

    def _change_of(self, container: Any) -> Change:
        return self.changes.get(id(container)) or self.changes.setdefault(id(container), Change(container))

    def before_setting(self, mapping: Any, key: Any) -> None:
        self._change_of(mapping).old_values.setdefault(key, dict.get(mapping, key, MISSING))

    def before_appending(self, sequence: Any) -> None:
        self._change_of(sequence)

    def before_any_change(self, container: Any) -> None:
        self._change_of(container)
        self.follows(container)

    def put_symbol(self, mapping: Any, key: Any, symbol: Any) -> None:
        self.before_setting(mapping, key)
        change = self.changes[id(mapping)]
        change.symbols[key] = symbol
        change.base.__setitem__(mapping, key, symbol)

    def follows_key(self, mapping: Any, key: Any) -> bool:
        """Whether this item follows from what is guarded already."""
        change = self.changes.get(id(mapping))
        return change is not None and (change.old_items is not None or key in change.old_values)

    def follows(self, container: Any) -> bool:
        """Whether it has been changed. If so, all that is in it follows from what is guarded when this returns."""
        change = self.changes.get(id(container))
        if change is not None and change.old_items is None:
            current = _items(container)
            change.undo()
            del self.changes[id(container)]
            try:
                self._guard_contents(container)
            finally:
                self.changes[id(container)] = change
                change.old_items = _items(container)
                refill(container, current)
        return change is not None

    def spell(self, builder: ResultBuilder) -> list[str]:
        """Statements that give each container the contents that it has now."""
        return [line for change in list(self.changes.values()) for line in change.spell(builder)]

    def undo(self) -> None:
        while self.changes:
            self.changes.popitem()[1].undo()
