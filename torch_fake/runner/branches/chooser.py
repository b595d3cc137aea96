"""Answers the branches and sizes that no assumption settles, unless the run is strict."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TYPE_CHECKING

from torch_fake import package
from torch_fake.engine.diagnostics.assumptions import brief
from torch_fake.engine.diagnostics.frames import Line, is_user_file, user_line
from torch_fake.runner.branches.control_flow import Fork, fork_after, graph_of
from torch_fake.runner.branches.preference import Loop, Preference, loop_at, preference_at
from torch_fake.runner.branches.records import BRANCH, SIZE, Choice, read_choices, write_choice

if TYPE_CHECKING:
    from torch_fake.runner.session import Session

# After so many turns an unknown condition ends its loop. The third turn of training is like all later ones.
_TURNS = {Loop.NOTHING: 3, Loop.PERHAPS: 1000}


@dataclass
class _Site:
    choice: Choice
    preference: Preference
    turns: int = 0
    steps: int = 0  # at its last turn
    has_ended_loop: bool = False


class Chooser:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sites: dict[tuple[Line, CodeType, int], _Site] = {}
        self._unknown_jumps: dict[CodeType, set[int]] = {}
        self._largest: dict[tuple[Line, str], int] = {}

    def way(self) -> bool:
        frame, line = _asking_frame(), user_line()
        key, fork = (line, frame.f_code, frame.f_lasti), fork_after(frame)
        if (site := self._sites.get(key)) is None:
            site = self._sites[key] = self._first_meeting(line, frame, fork)
        return bool(site.choice.value) != self._must_end_loop(site, frame, fork)

    def size(self, least: int, most: int) -> int:
        self.list_size(most)
        return most

    def list_size(self, size: int, remark: str = "") -> None:
        line = user_line()
        if size > self._largest.get((line, remark), -1):
            self._largest[line, remark] = size
            write_choice(self._session.sandbox, Choice(SIZE, brief(line), "", size, remark))

    def _first_meeting(self, line: Line, frame: FrameType, fork: Fork | None) -> _Site:
        if fork is not None:
            self._unknown_jumps.setdefault(fork.frame.f_code, set()).add(fork.jump)
        preference, sandbox = preference_at(fork), self._session.sandbox
        site = f"{frame.f_code.co_filename}:{frame.f_lineno}+{frame.f_lasti}"
        choice = Choice(BRANCH, brief(line), site, preference.way)
        if (made := next((each for each in read_choices(sandbox) if each[:3] == choice[:3]), None)) is None:
            write_choice(sandbox, made := choice)
        return _Site(made, preference if made.value == preference.way else Preference(bool(made.value)))

    def _must_end_loop(self, site: _Site, frame: FrameType, fork: Fork | None) -> bool:
        counter = self._session.steps
        steps, site.steps = site.steps, counter.count + counter.backward_passes
        if site.preference.other_fails or (counter.limit is not None and site.steps > steps):  # --steps will end it
            return False
        site.turns += 1
        if site.preference.other_leaves_loop and fork is not None:
            turns = site.turns in _TURNS.values() and _TURNS.get(self._loop_at(fork.frame, fork.jump))  # type: ignore[arg-type]
            if ends := site.turns == turns:
                self._note_end(site)
                site.turns = 0
            return ends
        # The other way may set a flag that the loop tests, or count towards a patience. So the ways take turns.
        stretch, place = divmod(site.turns, _TURNS[Loop.PERHAPS])
        if stretch % 2 and not place:
            if self._is_in_open_loop(frame):
                self._note_end(site)
            else:
                site.turns = 0
        return bool(stretch % 2 and site.turns)

    def _loop_at(self, frame: FrameType, at: int) -> Loop | None:
        return loop_at(frame, at, self._unknown_jumps.get(frame.f_code, set()))

    def _is_in_open_loop(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if is_user_file(frame.f_code.co_filename):
                at = graph_of(frame.f_code).number_of(frame.f_lasti)
                if self._loop_at(frame, at) in _TURNS:
                    return True
            frame = frame.f_back
        return False

    def _note_end(self, site: _Site) -> None:
        if not site.has_ended_loop:
            site.has_ended_loop = True
            remark = f"the other way after {site.turns:,} turns, so that its loop ends"
            write_choice(self._session.sandbox, site.choice._replace(remark=remark))


def _asking_frame() -> FrameType:
    """The innermost that is not ours. It may be torch's, as in `ReduceLROnPlateau`."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(package.FOLDER) and frame.f_back is not None:
        frame = frame.f_back
    return frame
