"""Stream the events of a Chrome trace file, or say in one line why it is not one."""

import gzip
import io
import itertools
import os
import re
import zlib
from array import array
from collections.abc import Iterator
from typing import Any, TextIO

import ijson

TracePath = str | os.PathLike[str]
RawEvent = dict[str, Any]

# ijson's memory grows with the square of the depth.
MAX_NESTING = 1000
# ijson crashes on an integer that Python refuses as too long. Wherever a chunk ends, such a one has this many in one.
MAX_DIGITS = 1000

_CHUNK = 1 << 13
_LARGEST_CHUNK = 1 << 22
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), bytes(set(range(256)) - set(b"[{]}"))
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_GZIP_MAGIC = b"\x1f\x8b"
_EMPTY_EVENT_LIST = re.compile(rb'"traceEvents"\s*:\s*\[\s*\]')
# The profiler copies Python frame names into the file unescaped, stray control characters included.
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
# Python's json and the profiler both write numbers that JSON lacks, as for the bandwidth of an instant copy.
_NON_FINITE = re.compile(rb'":(?<!\\":) *(?=[-NIni])(-?(?:NaN|Infinity|nan|inf))\b')
_UNFINISHED_VALUE = re.compile(r'"(:\s*-?[A-Za-z]*)?\Z')


class TraceError(ValueError):
    """The file is not a whole Chrome trace. The message is one line with the file and the cause."""

    def __init__(self, path: TracePath, cause: str) -> None:
        super().__init__(os.fspath(path), cause)

    def __str__(self) -> str:
        return ": ".join(self.args)


def read_events(path: TracePath) -> Iterator[RawEvent]:
    """Yield each event of a plain or gzipped trace. A number with a fraction is a `float` or a `Decimal`."""
    with open(path, "rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        with io.TextIOWrapper(source, encoding="utf-8-sig", errors="replace", newline="") as text:
            reader = _Reader(text, path, can_rewind=file.seekable())
            try:
                yield from reader.events()
            except EOFError:
                raise TraceError(path, "truncated: the gzip data ends early") from None
            except (gzip.BadGzipFile, zlib.error) as error:
                raise TraceError(path, f"damaged gzip data: {error}") from None
            except (ijson.JSONError, UnicodeDecodeError, ArithmeticError) as error:
                raise TraceError(path, _syntax_fault(error, reader)) from None


class _Reader:
    """The file as ijson reads it, with what it takes to tell a trace from other JSON."""

    def __init__(self, text: TextIO, path: TracePath, can_rewind: bool) -> None:
        self._text = text
        self._can_rewind = can_rewind
        self._path = path
        self.items_read = 0
        self._has_phases = False

    def events(self) -> Iterator[RawEvent]:
        """The strict pass is much faster, but stops at an unsigned 64-bit id, a control character or a NaN."""
        if self._can_rewind:
            try:
                yield from self._parse(strict=True)
                return
            except ijson.JSONError:
                if self.at_end:
                    raise
                self._text.seek(0)
        yield from self._parse(strict=False)

    def _parse(self, strict: bool) -> Iterator[RawEvent]:
        """Parse from the start of the file, and yield the events that were not yielded before."""
        self._strict = strict
        self._chunk, self._is_chunk_sent = self._first_chunk(), False
        self._has_event_list = self._chunk.startswith(b"[")
        yielded_before = self.items_read
        self.items_read = self._items_at_last_read = self._nesting = 0
        self._nesting_after(self._chunk)
        items = ijson.items(self, "item" if self._has_event_list else "traceEvents.item", use_float=strict)
        for item in items:
            self.items_read += 1
            if type(item) is dict and self.items_read > yielded_before:
                self._has_phases = self._has_phases or "ph" in item
                yield item
        if self.items_read and not self._has_phases:
            raise TraceError(self._path, 'not a Chrome trace: nothing in its list is an event with a "ph" field')
        if not self.items_read and not self._has_event_list:
            raise TraceError(self._path, 'not a Chrome trace: it has no "traceEvents" list')

    @property
    def at_end(self) -> bool:
        return not self._chunk

    def read(self, size: int) -> bytes:
        if size == 0:  # ijson asks for nothing first, to learn whether it gets bytes.
            return b""
        if not self._is_chunk_sent:
            self._is_chunk_sent = True
        elif self.items_read > self._items_at_last_read:
            self._items_at_last_read, self._nesting = self.items_read, 0
            self._chunk = self._next_chunk(_CHUNK)
        else:
            self._chunk = self._chunk_after_no_events()
        return self._chunk

    def _chunk_after_no_events(self) -> bytes:
        """Go on through metadata, one long value, or JSON that is no trace."""
        # ijson scans an unfinished string anew with each chunk, so chunks double to stay linear.
        chunk = self._next_chunk(min(2 * len(self._chunk) + 1, _LARGEST_CHUNK))
        self._has_event_list = self._has_event_list or bool(_EMPTY_EVENT_LIST.search(self._chunk + chunk))
        self._nesting = self._nesting_after(self._chunk)
        self._nesting_after(chunk)
        return chunk

    def _nesting_after(self, chunk: bytes) -> int:
        """Refuses a chunk that goes too deep. Counting all brackets is slow, so it is left out while events come."""
        steps = array("b", chunk.translate(*_BRACKETS_TO_STEPS))
        if max(itertools.accumulate(steps, initial=self._nesting)) > MAX_NESTING:
            raise TraceError(self._path, f"not a Chrome trace: it nests more than {MAX_NESTING} levels deep")
        return self._nesting + sum(steps)

    def _first_chunk(self) -> bytes:
        while chunk := self._next_chunk(_CHUNK):
            if chunk := chunk.lstrip():
                if chunk.startswith((b"{", b"[")):
                    return chunk
                start = chunk[:24].decode(errors="replace")
                raise TraceError(self._path, f"not a Chrome trace: expected JSON in UTF-8, but it starts {start!a}")
        raise TraceError(self._path, "the file is empty")

    def _next_chunk(self, size: int) -> bytes:
        text = self._text.read(size)
        if self._strict:
            return text.encode()
        while _UNFINISHED_VALUE.search(text[-32:]) and (more := self._text.read(16)):
            text += more
        chunk = text.encode().translate(_CONTROLS_TO_SPACES)
        if b"0" * (MAX_DIGITS + 1) in chunk.translate(_DIGITS_TO_ZEROS):
            raise TraceError(self._path, f"not a Chrome trace: it has a number of more than {MAX_DIGITS} digits")
        return _NON_FINITE.sub(rb'":"\1"', chunk)


def _syntax_fault(error: Exception, reader: _Reader) -> str:
    place = f"after {reader.items_read:,} event{'' if reader.items_read == 1 else 's'}"
    if reader.at_end:
        return f"truncated: the JSON ends early, {place}"
    report = error.args[0] if isinstance(error, ijson.JSONError) else str(error)
    # ijson reports the reason, the text around the place, and an arrow, on three lines.
    reason, _, rest = (report.decode(errors="replace") if isinstance(report, bytes) else report).partition("\n")
    excerpt = " ".join(rest.partition("\n")[0].split())
    return f"invalid JSON {place}: {reason.rstrip('.')}" + (f", near {excerpt!a}" if excerpt else "")
