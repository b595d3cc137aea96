"""`with` blocks that Ctrl-C cannot leave half entered.

Python can deliver it even before the first line of an `__exit__`. But only the `with` statement holds the bound
`__exit__`, so if that object dies while its block is still open, the exit was skipped and is made up for.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

Undo = Callable[[], object]


class _Opening:
    __slots__ = ("block", "undo", "watch")
    block: Block
    undo: Undo
    watch: object


class _Thread(threading.local):
    latest_exit: weakref.ref[functools.partial[None]] | None = None

    def __init__(self) -> None:
        self.openings: list[_Opening] = []


_thread = _Thread()


def _close(opening: _Opening) -> None:
    if opening in _thread.openings:
        opening.undo()
        _thread.openings.remove(opening)
        opening.watch = None


def _exit(block: Block, *error: object) -> None:
    for opening in _thread.openings[::-1]:
        if opening.block is block:
            try:
                return _close(opening)
            except BaseException:
                _close(opening)
                raise


class _ExitMethod:
    def __get__(self, block: Block | None, owner: type | None = None) -> Callable[..., None]:
        if block is None:
            return _exit
        bound = functools.partial(_exit, block)
        _thread.latest_exit = weakref.ref(bound)
        return bound


class Block:
    """Can be entered again, and on several threads at once."""

    def _way_back(self) -> Undo:
        """Changes nothing. Gives a function that restores the present state from any point of `_enter`, repeatably."""
        raise NotImplementedError

    def _enter(self) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Any:
        opening = _Opening()
        opening.block, opening.undo = self, self._way_back()
        try:
            _thread.openings.append(opening)
            opening.watch = self._watch_exit(opening)
            return self._enter()
        except BaseException:
            _close(opening)
            raise

    def _watch_exit(self, opening: _Opening) -> object:
        """`with` looks up `__exit__` just before it calls `__enter__`."""
        bound, _thread.latest_exit = _thread.latest_exit and _thread.latest_exit(), None
        return weakref.ref(bound, lambda _: _close(opening)) if bound and bound.args[0] is self else None

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _ExitMethod()
