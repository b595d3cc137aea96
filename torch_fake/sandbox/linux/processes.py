"""What /proc says of a process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    state: str  # R runs, D waits for a disk, S sleeps and Z has ended
    seconds: float  # of CPU time, with that of the children that it has waited for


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


def usage_below(root: int) -> dict[int, Usage]:
    """Of the process and its descendants."""
    children: dict[int, list[int]] = {}
    usage, ticks = {}, os.sysconf("SC_CLK_TCK")
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, parent, *fields = file.read(1024).rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append(pid)
            usage[pid] = Usage(state.decode(), sum(map(int, fields[9:13])) / ticks)
    family = [root] * (root in usage)
    for pid in family:
        family += children.get(pid, ())
    return {pid: usage[pid] for pid in family}
