"""Where an unknown becomes a bare number or array.

Unknown numbers and arrays are no subclasses of `float` or `ndarray`, so native code cannot read one without calling
`__float__` or `__array__`, and those come here. If the call that asked is one whose result the runner makes unknown
again, the unknown is followed. Otherwise the line goes into the mode's notes, with the flag that settles it.
"""

from __future__ import annotations

import dis
import functools
import shlex
import sys
from types import CodeType, FrameType
from typing import ClassVar, NamedTuple

from torch_fake.engine.diagnostics.assumptions import brief
from torch_fake.engine.diagnostics.frames import Line, is_user_file, user_line
from torch_fake.engine.diagnostics.notes import Notes
from torch_fake.patching.activation import this_thread

# Rewritten code loads this constant right after each call whose result it follows.
FOLLOWED = "<followed by torch_fake>"

# Numeric libraries: an exit inside one is reported at its caller's line.
ARRAY_LIBRARIES = frozenset({"numpy", "pandas", "scipy", "sklearn", "pyarrow"})
# Sinks, such as loggers and plots: what they get does not come back to the program.
DISPLAYS = frozenset({
    "matplotlib", "mpl_toolkits", "seaborn", "plotly", "tensorboard", "tensorboardX", "wandb", "mlflow", "tqdm",
    "logging",
})  # fmt: skip
_OWN = __name__.partition(".")[0]


class Exit(NamedTuple):
    line: Line
    origin: str
    special: int  # the flags of `non_finite`
    notes: Notes

    def report(self) -> None:
        Exits.any_unfollowed = True
        Exits.unfollowed_special |= self.special
        where = brief(self.line)
        self.notes.add(
            f"{where} hands unknown data to code that the run cannot follow, so a later branch or size may rest on "
            f"a placeholder. Give the value with --assume {shlex.quote(f'{where}=VALUE')}."
        )


class Exits:
    """State of the process, on a class because rewritten code reads it in its loops."""

    any_made = False  # some unknown number or array has been made
    any_unfollowed = False  # NaNs with our payload may now be anywhere
    unfollowed_special = 0
    awaited: ClassVar[dict[tuple[int, int], Exit]] = {}  # by frame and call, until the call returns


def leave(origin: str, special: int = 0, *, may_follow: bool = True) -> bool:
    """Record that an unknown leaves here. True if the result of the running call will be made unknown."""
    engine, caller = this_thread.engine, _first_outside(sys._getframe(1), (_OWN, "numpy"))
    if engine is None or _is_displayed(caller):
        return False
    exit = Exit(_line_to_name(caller), origin, special, engine.notes)
    call = next((end for start, end in _followed_calls(caller.f_code) if start <= caller.f_lasti < end), None)
    if call is None or not may_follow:
        exit.report()
        return False
    earlier = Exits.awaited.get((id(caller), call), exit)
    Exits.awaited[id(caller), call] = exit._replace(special=special | earlier.special)
    return True


def claim(frame: FrameType) -> Exit | None:
    """The exit recorded during the instrumented call that has just returned in this frame, if any."""
    ends = [end for _, end in _followed_calls(frame.f_code) if end <= frame.f_lasti]
    return Exits.awaited.pop((id(frame), ends[-1]), None) if ends else None


def report_unclaimed() -> None:
    """For instrumented calls that never returned: the placeholder may have caused an error that was caught."""
    while Exits.awaited:
        Exits.awaited.popitem()[1].report()


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _first_outside(frame: FrameType, packages: tuple[str, ...]) -> FrameType:
    """The first frame outside these packages. Frames of `Tensor.__array__` and the like are skipped too."""
    while frame.f_back is not None and (
        _package(frame) in packages or frame.f_globals.get("__name__") == "torch._tensor"
    ):
        frame = frame.f_back
    return frame


def _is_displayed(caller: FrameType) -> bool:
    frame = _first_outside(caller, (_OWN, *ARRAY_LIBRARIES))
    name = str(frame.f_globals.get("__name__"))
    return name.removeprefix("torch.utils.").partition(".")[0] in DISPLAYS


def _line_to_name(caller: FrameType) -> Line:
    frame: FrameType | None = caller
    while frame is not None:
        if is_user_file(file := frame.f_code.co_filename) and _package(frame) not in ARRAY_LIBRARIES:
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return user_line()


@functools.lru_cache(maxsize=256)
def _followed_calls(code: CodeType) -> list[tuple[int, int]]:
    """The span of bytecode of each such call."""
    if FOLLOWED not in [each for each in code.co_consts if type(each) is str]:
        return []
    spans, start, previous = [], 0, ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_CONST" and type(instruction.argval) is str and instruction.argval == FOLLOWED:
            spans.append((start, instruction.offset))
        if instruction.opname != "EXTENDED_ARG":
            start = start if previous == "PRECALL" else instruction.offset  # Python 3.11 may call from either
            previous = instruction.opname
    return spans
