"""Follows each `FakeTensorError` to its end, so that one which is caught still reaches the verdict.

The outermost frame of a traceback is the one that caught the error. It is read when the error is freed, or when the
notes are read. Holding the error until then would keep its frames' tensors alive, and change the peak.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torch_fake import package
from torch_fake.engine.diagnostics.assumptions import brief
from torch_fake.engine.diagnostics.frames import Line, is_user_file
from torch_fake.patching.activation import this_thread

if TYPE_CHECKING:
    from torch_fake.engine.diagnostics.errors import FakeTensorError
    from torch_fake.engine.diagnostics.notes import Notes

SUBJECT_END = "\n"  # what follows it only tells apart the errors that are still open


class _Open(NamedTuple):
    error: weakref.ref[FakeTensorError]
    audience: list[Notes]  # of each mode that the thread was in


_open: dict[int, _Open] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)  # the parent accounts for its own


def follow(error: FakeTensorError) -> None:
    engines = [this_thread.engine, *(engine for engine, _ in this_thread.outer)]
    if audience := list(dict.fromkeys(engine.notes for engine in engines if engine is not None)):
        _open[id(error)] = _Open(weakref.ref(error), audience)
    for notes in audience:
        if notes.listener is not None:  # in case the process is killed before the error is freed
            text = _sentence(error, "was raised in a process that did not finish", lost=error.loses_work)
            notes.listener(_while_open(error), (text, error.loses_work))


def settle(error: FakeTensorError) -> None:
    """Called once the error is handled or freed, and so propagates no further."""
    audience, entry = _close(error), error.__traceback__
    if audience and entry is not None and not _is_handled_for_us(error, entry.tb_frame):
        catcher = Line(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
        where = (
            f" at {brief(catcher)}" if is_user_file(catcher.file) else f" by {entry.tb_frame.f_globals.get('__name__')}"
        )
        text = _sentence(error, "was caught" + where * (catcher != error.line), lost=error.loses_work)
        for notes in audience:
            # One line may try several programs or hosts. Lost work is named once for a line, whatever its inputs.
            notes.add(text, lost=error.loses_work, subject=_name(error) if error.loses_work else str(error))
    _take_back(error, audience)


def settle_all(notes: Notes) -> None:
    """Settle the errors that are still referenced, as by a future whose result nobody asked for."""
    for reference, audience in _open.copy().values():
        if notes in audience and (error := reference()) is not None and error.__traceback__ is not None:
            settle(error)


def ended(error: BaseException, what: str, notes: Notes, *, quotes: bool = True) -> bool:
    """`error` has ended a thread, a process or the program. False if no refusal led to it."""
    from torch_fake.engine.diagnostics.errors import FakeTensorError

    refusals = [each for each in _chain(error) if isinstance(each, FakeTensorError)]
    for refusal in refusals:
        fate = f"ended {what}"
        text = _sentence(refusal, fate, lost=True) if quotes else f"{_name(refusal)} {fate}."
        notes.add(text, lost=True, subject=_name(refusal))
        _take_back(refusal, _close(refusal))
    return bool(refusals)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _close(error: FakeTensorError) -> list[Notes]:
    entry = _open.pop(id(error), None)
    return [] if entry is None else entry.audience


def _take_back(error: FakeTensorError, audience: list[Notes]) -> None:
    for notes in audience:
        if notes.listener is not None:
            notes.listener(_while_open(error), None)


def _while_open(error: FakeTensorError) -> str:
    return f"{_name(error)}{SUBJECT_END}error {id(error)} of process {os.getpid()}"


def _is_handled_for_us(error: FakeTensorError, catcher: FrameType) -> bool:
    """By this package; or by torch, as it works out an op for us or asks a question whose answer is its own error."""
    file = catcher.f_code.co_filename
    if file.startswith(package.FOLDER):
        return True
    if not is_user_file(file) and any(kind.__module__.startswith("torch.") for kind in type(error).__mro__):
        return True
    frame: FrameType | None = catcher
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        if frame.f_code.co_name == "__torch_dispatch__" and frame.f_code.co_filename.startswith(package.FOLDER):
            return True
        frame = frame.f_back
    return False


def _name(error: FakeTensorError) -> str:
    return f"{type(error).__name__} from {brief(error.line)}"


def _sentence(error: FakeTensorError, fate: str, *, lost: bool) -> str:
    """The message on one line, without the quotation of the user's line."""
    problem, *rest = [line for line in str(error).splitlines() if not line.startswith(f"  {error.line}")] or [""]
    subjects = [f"({line.strip()})" for line in rest if line.startswith(" ")]
    message = " ".join([problem, *subjects, *(line for line in rest if not line.startswith(" "))])
    return f"{'Lost' if lost else 'Refused'}: {_name(error)} {fate}: {message}"
