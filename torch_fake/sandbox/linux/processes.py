"""What /proc says of a process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _status(pid: int, field: str) -> str:
    text = "\n" + Path(f"/proc/{pid}/status").read_text(errors="replace")
    return text.partition(f"\n{field}:")[2].partition("\n")[0].strip()


def name_of(pid: int) -> str:
    return _status(pid, "Name")


def process_of(thread: int) -> int:
    return int(_status(thread, "Tgid"))


def lineage(pid: int) -> Iterator[int]:
    """The process, its parent, and so on."""
    while pid > 0:
        yield pid
        pid = int(_status(pid, "PPid"))


def descendants() -> list[int]:
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if pid != os.getpid() and os.getpid() in lineage(pid):
                found.append(pid)
    return found
