"""The real files that a run has renamed or deleted. All its processes learn of them through one journal."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass
class _Node:
    children: dict[str, _Node] = field(default_factory=dict)
    source: str | None = None  # the real path that stands here, or "" if none does. With None, the parent decides.


class Moves:
    def __init__(self, journal: str) -> None:
        self._journal, self._bytes_read = journal, 0
        self._root = _Node(source=os.sep)

    def look_up(self, path: str) -> tuple[str | None, Collection[str]]:
        """The real path behind a virtual one, if any can be, and the names directly below it that have changed."""
        node, real = self._root, os.sep
        if not node.children:
            return path, []
        for name in _parts(path):
            node = node.children.get(name, _UNCHANGED)
            real = node.source if node.source is not None else real and os.path.join(real, name)
        return real or None, node.children

    def record(self, path: str, real: str | None, new_path: str | None = None) -> None:
        """`path`, behind which was `real`, is renamed or deleted. It takes effect with `catch_up`."""
        os.makedirs(os.path.dirname(self._journal), exist_ok=True)
        with open(self._journal, "ab") as journal:
            journal.write(json.dumps([path, real, new_path]).encode() + b"\n")

    def catch_up(self) -> list[str | None]:
        """Apply what any process has recorded since the last call. Gives the `real` of each entry."""
        try:
            if os.stat(self._journal).st_size == self._bytes_read:
                return []
        except FileNotFoundError:
            return []
        with open(self._journal, "rb") as journal:
            journal.seek(self._bytes_read)
            lines = [line for line in journal if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        entries = [json.loads(line) for line in lines]
        for path, real, new_path in entries:
            old = self._put(path, _Node(source=""))
            if new_path is not None:
                self._put(new_path, _Node(old.children, real or ""))
        return [real for _, real, _ in entries]

    def _put(self, path: str, new: _Node) -> _Node:
        *folders, name = _parts(path)
        parent = self._root
        for folder in folders:
            parent = parent.children.setdefault(folder, _Node())
        old, parent.children[name] = parent.children.get(name, _Node()), new
        return old


_UNCHANGED = _Node()


def _parts(path: str) -> list[str]:
    return [name for name in path.split(os.sep) if name]
