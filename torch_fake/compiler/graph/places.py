"""Where an operator was called: the user's line, and the modules that were running."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch.nn import Module

from torch_fake._torch.compiler import CALL_MODULE
from torch_fake.engine.diagnostics.frames import Line, user_frame

Modules = tuple[tuple[str, type], ...]  # path and class, outermost first


class Place(NamedTuple):
    line: Line
    function: str
    modules: Modules
    is_backward: bool = False  # then the rest is the place of the forward operator

    def as_meta(self) -> dict[str, Any]:
        """Under our own keys, and under those that FX's printing and torch's passes read."""
        file, number = self.line
        text = linecache.getline(file, number).strip()
        return {
            "place": self,
            "source_line": self.line,
            "module_path": self.modules[-1][0] if self.modules else "",
            "is_backward": self.is_backward,
            "stack_trace": f'  File "{file}", line {number}, in {self.function}\n    {text}\n',
            "nn_module_stack": {path: (path, cls) for path, cls in self.modules},
        }


class Locator:
    def __init__(self, path_of: Callable[[Module], str]) -> None:
        self._path_of = path_of
        self._modules: dict[FrameType, Modules] = {}
        self._top: FrameType | None = None

    def start(self, top: FrameType) -> None:
        """Modules that were already running in this frame are no part of the trace."""
        self._top = top

    def stop(self) -> None:
        self._top = None
        self._modules.clear()

    def here(self) -> Place:
        start, frame = sys._getframe(1), user_frame()
        return Place(Line(frame.f_code.co_filename, frame.f_lineno), frame.f_code.co_name, self._running(start))

    def _running(self, frame: FrameType | None) -> Modules:
        while frame is not None and frame is not self._top:
            if frame.f_code is CALL_MODULE:
                if frame not in self._modules:
                    module = frame.f_locals["self"]
                    self._modules[frame] = (*self._running(frame.f_back), (self._path_of(module), type(module)))
                return self._modules[frame]
            frame = frame.f_back
        return ()
