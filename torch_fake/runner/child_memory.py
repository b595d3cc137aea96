"""The GPU memory of the script's child processes. Each writes down its peak as it grows, since it may be killed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from torch_fake.api import FakeTensorMode
from torch_fake.cuda.allocator import Block, CachingAllocator
from torch_fake.runner.files import Overlay, using


class ChildPeak(NamedTuple):
    reserved_bytes: int
    device: int


def _folder(overlay: Overlay) -> Path:
    return Path(overlay.scratch, "peaks")


class _Recorder:
    def __init__(self, allocator: CachingAllocator, overlay: Overlay) -> None:
        self._allocator, self._peak = allocator, 0
        self._file = _folder(overlay) / f"{os.getpid()}.{allocator.device}"

    def allocated(self, block: Block, grew: bool) -> None:
        if grew and (reserved := self._allocator.reserved_bytes) > self._peak:
            self._peak = reserved
            with using(None):
                self._file.parent.mkdir(exist_ok=True)
                with self._file.open("a") as file:
                    print(reserved, file=file)

    def freed(self, block: Block) -> None:
        pass

    def handed_over(self, old: Block, new: Block) -> None:
        pass


def record_peaks(mode: FakeTensorMode, overlay: Overlay) -> None:
    def follow(allocator: CachingAllocator) -> None:
        others = (each for each in allocator.watchers if not isinstance(each, _Recorder))
        allocator.watchers = (*others, _Recorder(allocator, overlay))

    mode.memory.apply_to_all(_Recorder, follow)


def recorded_peaks(overlay: Overlay) -> list[ChildPeak]:
    """One for each child and GPU that it used."""
    return [
        ChildPeak(max(map(int, file.read_text().split()), default=0), int(file.suffix[1:]))
        for file in _folder(overlay).glob("*")
    ]
