"""A real checkpoint's bytes: which of them become known values, and what is wrong with a file that does not load."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.engine.parts.values import Value, ValueLost, is_small
from torch_fake.engine.pickling import restored_value

_READ_AT_ONCE, _READ_AT_ONCE_PER_FILE = 1 << 20, 1 << 24
# Without MAP_NORESERVE, Linux refuses a private mapping that is larger than its memory.
_PRIVATE: dict[str, Any] = (
    {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}
)
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself (run `git lfs pull`)",
    b"<": "a web page or XML, as a failed download leaves",
    b"\x1f\x8b": "compressed with gzip",
    b"\x93NUMPY": "a numpy array",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    b"\x80": "a pickle",
    b"{": "JSON text",
}


def kind_of_file(start: bytes) -> str:
    """Completes "the file is ...", from its first bytes."""
    if not start:
        return "empty"
    if start[4:9] == b"\0\0\0\0{":
        return "in safetensors format"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((kind for mark, kind in _SIGNATURES.items() if text.startswith(mark)), "of an unknown kind")


def name_of(file: IO[bytes]) -> str:
    return str(getattr(file, "name", "the data"))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Source:
    """Integers, booleans and single numbers are known: steps, generator states, token ids. Weights are not."""

    def __init__(self, file: IO[bytes]) -> None:
        self.path: str | None = None
        self._budget = _READ_AT_ONCE_PER_FILE
        try:
            self.identity = _identity(os.fstat(file.fileno()))
            if hasattr(file, "raw") and _identity(os.stat(file.name)) == self.identity:  # not through a decompressor
                self.path = os.path.abspath(file.name)
        except (OSError, AttributeError, TypeError):
            pass

    def value(
        self, dtype: torch.dtype, nbytes: int, read: Callable[[], bytes], locate: Callable[[], int | None]
    ) -> Value | None:
        """`locate` gives the place of the bytes in the file, unless they are compressed."""
        if nbytes == dtype.itemsize:
            return restored_value(nbytes, read(), dtype)
        if not nbytes or dtype.is_floating_point or dtype.is_complex:
            return None
        is_cheap = nbytes <= min(_READ_AT_ONCE, self._budget)
        if not is_cheap and self.path is not None and (offset := locate()) is not None:
            return _ValueInFile(nbytes, self, offset)
        if not is_small(nbytes, dtype.itemsize):
            return None
        self._budget -= nbytes
        return restored_value(nbytes, read())


class _ValueInFile(Value):
    """Fetched when the program first reads it. A large one is mapped, so that only the parts in use take memory."""

    __slots__ = ("_offset", "_source")

    def __init__(self, nbytes: int, source: Source, offset: int) -> None:
        super().__init__(nbytes, None)
        self._source, self._offset = source, offset

    def get(self) -> Tensor:
        path: Any = self._source.path
        expected = self._source.identity
        actual = _identity(os.stat(path)) if os.path.exists(path) else None
        if self.data is None and actual == expected:
            with contextlib.suppress(OSError), open(path, "rb") as file, real_kernels(), DisableTorchFunction():
                self.data = self._fetch(file)
        was_rewritten = actual is not None and actual[0] == expected[0] and actual != expected
        if self.data is None or was_rewritten:  # a mapping outlives its file's name, but shows its new bytes
            raise ValueLost
        return self.data

    def _fetch(self, file: IO[bytes]) -> Tensor:
        if self.nbytes <= _READ_AT_ONCE:  # a mapping holds a file descriptor, and these can be many
            return torch.frombuffer(bytearray(read_at(file, self._offset, self.nbytes)), dtype=torch.uint8)
        lead = self._offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(file.fileno(), lead + self.nbytes, offset=self._offset - lead, **_PRIVATE)
        return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)


def read_at(file: IO[bytes], offset: int, nbytes: int) -> bytes:
    file.seek(offset)
    return file.read(nbytes)
