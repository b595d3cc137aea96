"""All that qualifies a verdict, gathered in one place for each mode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Note(NamedTuple):
    text: str
    lost: bool = False  # a part of the program did not run, so nothing can be said to fit


class Notes:
    """In the order of their first mention, and each once. Any thread may add one."""

    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    def add(self, text: str, *, lost: bool = False) -> None:
        self._notes[Note(text, lost)] = None

    def __iter__(self) -> Iterator[Note]:
        return iter(list(self._notes))
