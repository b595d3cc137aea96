"""One run's sandbox: its scratch folder, what it may do for real, and what enforces that."""

from __future__ import annotations

import json
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_fake import package

SHARED_MEMORY = "/dev/shm"  # holds ordinary files, unlike the rest of /dev
_TRIALS = "torch-fake-trials"
_OWN_PACKAGE = os.path.realpath(package.FOLDER)
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib"))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def is_bytecode(path: str) -> bool:
    return "__pycache__" in path.split(os.sep)[-2:]


def is_installed(path: str) -> bool:
    return f"-packages{os.sep}" in path or is_within(path, _OWN_PACKAGE) or is_within(path, _STANDARD_LIBRARY)


class Allowed(NamedTuple):
    """What the user lets the script do for real."""

    folders: Sequence[str] = ()
    programs: Sequence[str] = ()
    uploads: bool = False


@dataclass(frozen=True)
class Sandbox:
    """The same in all of a run's processes. Paths are absolute, with no links in them."""

    scratch: str
    allowed: Allowed
    has_overlayfs: bool = False  # otherwise the Python overlay redirects writes
    has_supervisor: bool = False  # it judges the system calls of native code and other programs
    has_seatbelt: bool = False

    @property
    def top(self) -> str:
        """The upper layer: `/data/model.pt` is at `TOP/data/model.pt` once it has been written."""
        return os.path.join(self.scratch, "files")

    @property
    def moves(self) -> str:
        """The Python overlay's journal of renames and whiteouts."""
        return os.path.join(self.scratch, "moves")

    @property
    def temporary(self) -> str:
        return os.path.join(self.scratch, "tmp")

    @property
    def startup(self) -> str:
        """A folder that Python children have on their path, so that they run its `sitecustomize`."""
        return os.path.join(self.scratch, "startup")

    @property
    def trial(self) -> str:
        """The name of the trial that this sandbox is for, or "" for the run itself."""
        folder, name = os.path.split(self.scratch)
        return name if os.path.basename(folder) == _TRIALS else ""

    @property
    def trials(self) -> str:
        """Holds the scratch folders of the forks that try the other ways of unknown branches, and their records."""
        return os.path.dirname(self.scratch) if self.trial else os.path.join(self.scratch, _TRIALS)

    def make_folders(self) -> None:
        for folder in (
            self.temporary,
            self.startup,
            *(os.path.join(each, "sockets") for each in (self.scratch, self.trials)),
        ):
            os.makedirs(folder, exist_ok=True)

    @property
    def writable(self) -> tuple[str, ...]:
        return (*self.allowed.folders, self.scratch)

    def is_allowed(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.allowed.folders)

    def record(self, journal: str, *entry: object) -> None:
        """One appended line, which is how the run's processes tell each other things."""
        with open(os.path.join(self.scratch, f"{journal}.jsonl"), "ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def record_start(self, program: str) -> None:
        """A program does not see through the Python overlay, which matters once that holds a change."""
        has_changes = any(os.path.exists(path) for path in (self.top, self.moves))
        self.record("events", "started", program, "stale" if has_changes and not self.has_overlayfs else "")

    def recorded(self, journal: str) -> list[list[Any]]:
        try:
            with open(os.path.join(self.scratch, f"{journal}.jsonl"), "rb") as file:
                return [json.loads(line) for line in file if line.endswith(b"\n")]
        except FileNotFoundError:
            return []

    def describe(self) -> str:
        if self.has_overlayfs:
            return "the kernel's overlayfs" + (", and a seccomp supervisor" if self.has_supervisor else "")
        if self.has_supervisor:
            return "the Python overlay, and a seccomp supervisor"
        return "the Python overlay" + (", and the sandbox of macOS" if self.has_seatbelt else " alone")
