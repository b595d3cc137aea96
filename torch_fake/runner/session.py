"""One run of a program inside a mode."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch_fake.api import FakeTensorMode
from torch_fake.engine import patches
from torch_fake.engine.assumptions import Assumption
from torch_fake.engine.health import assume_healthy
from torch_fake.runner import files, logged_numbers, other_ranks, pictures, processes, script, tables, threads  # noqa: F401
from torch_fake.runner.augmentation import AugmentationDraws
from torch_fake.runner.child_memory import ChildPeak, record_peaks, recorded_peaks
from torch_fake.runner.files.overlay import NOTHING_ALLOWED
from torch_fake.runner.loading import loading_for_the_run
from torch_fake.runner.membership import this_run
from torch_fake.runner.progress import showing_progress
from torch_fake.runner.script import Program
from torch_fake.runner.steps import StepCounter

_INTERRUPTED = 130
_CODE_AND_CONSTANTS = (ModuleType, type, FunctionType, BuiltinFunctionType, str, int, float, os.PathLike)


class Session:
    """Make it, attach whatever should watch, then `run()` once.

    Args:
        steps: stop after this many optimizer steps.
        rank: which process to run, where the program spawns one for each GPU.
        scratch: where to make the folder that takes the program's writes.
        allowed: what the program may do for real.
    """

    overlay: files.Overlay  # from the start of the run

    def __init__(
        self,
        program: Program,
        mode: FakeTensorMode,
        *,
        steps: int | None = None,
        rank: int = 0,
        scratch: str | None = None,
        allowed: files.Allowed = NOTHING_ALLOWED,
    ) -> None:
        self.program, self.mode, self.rank = program, mode, rank
        self.steps = StepCounter(steps)
        self.scope = ExitStack()  # what is entered here is left, still inside the mode, when the program has ended
        self.error: BaseException | None = None  # what ended the program, if it did not reach its last line
        self.seconds = 0.0
        self.facts: list[tuple[str, str]] = []  # more rows for the summary: a label and its text
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.exit_functions: list[functools.partial[Any]] = []
        self._scratch, self._allowed = scratch, allowed
        self.child_peaks: list[ChildPeak] = []
        mode.assumptions.under_command = True
        assume_healthy(mode)
        mode.add_observer(AugmentationDraws())

    @property
    def status(self) -> int:
        """The status that Python would exit with."""
        error = self.error
        if error is None:
            return 0
        if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
            return error.code or 0
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1

    def run(self, *, guarded: bool = False, reports: Sequence[str] = ()) -> None:
        """With `guarded`, the kernel refuses later writes to real files for good, except those to `reports`."""
        started = time.perf_counter()
        with (
            files.scratch_folder(self._scratch, self._allowed, guarded=guarded, reports=reports) as self.overlay,
            showing_progress(lambda: self._progress(started), sys.stdout, sys.stderr),
        ):
            self.run_program()
            self.child_peaks = recorded_peaks(self.overlay)
        self.seconds = time.perf_counter() - started

    def run_program(self) -> None:
        with script.as_main(self.program) as main, self.taking_the_process():
            with self.scope:
                self._execute(main)
            _close_what_is_left(main, is_in_use=any(thread.is_alive() for thread in self.threads))

    @contextmanager
    def taking_the_process(self) -> Iterator[None]:
        with loading_for_the_run(self.program.folder, os.getcwd()), self.joined(), self.steps.counting():
            yield

    def stay_dry(self) -> None:
        """For the rest of the process: the program's finalisers still run when the interpreter shuts down."""
        patches.hold(self)
        files.redirection.current.overlay = self.overlay

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Make the calling thread a part of the run."""
        outer, this_run.session = this_run.session, self
        try:
            with self.mode, files.using(self.overlay):
                yield
        finally:
            this_run.session = outer

    def _execute(self, main: ModuleType) -> None:
        try:
            script.execute(self.program, main)
        except script.ProgramNotFound:
            raise
        except BaseException as error:
            self.error = error
            script.show_uncaught(error)
        try:
            threads.wait_for_threads(self)
            threads.run_exit_functions(self)
        except (KeyboardInterrupt, SystemExit) as error:
            self.error = self.error or error

    def _progress(self, started: float) -> str:
        limit, cache = self.steps.limit, self.mode.cache_info()
        elapsed = timedelta(seconds=int(time.perf_counter() - started))
        step = f"step {self.steps.count:,}" + (f" of {limit:,}" if limit else "")
        return f"torch-fake: {step}, {cache.hits + cache.misses:,} ops, {elapsed}"

    def child_settings(self) -> _ChildSettings:
        mode = self.mode
        machine = mode.machine.preset.key, mode.gpu_count, mode.memory.context_bytes, mode.memory.raise_when_full
        return _ChildSettings(self.program, *machine, mode.assumptions.given, self.steps.limit, self.overlay)

    def __reduce__(self) -> Any:
        return _join_for_life, (self.child_settings(),)


def _close_what_is_left(main: ModuleType, *, is_in_use: bool) -> None:
    """Files and writers that the script left open flush when they are freed, which must happen inside the run."""
    names = vars(main)
    for name in reversed(list(names)):
        kind = type(names[name])
        may_hold_one = not is_in_use and not name.startswith("__") and not issubclass(kind, _CODE_AND_CONSTANTS)
        if may_hold_one or hasattr(kind, "__del__"):
            names[name] = None
    gc.collect(1)


class _ChildSettings(NamedTuple):
    program: Program
    gpu: str
    gpus: int
    context_bytes: int
    raise_when_full: bool
    given: list[Assumption]
    steps: int | None
    overlay: files.Overlay

    def session(self) -> Session:
        mode = FakeTensorMode(gpu=self.gpu, gpu_count=self.gpus, allow_non_fake_inputs=True)
        mode.assumptions.given = self.given
        mode.memory.context_bytes, mode.memory.raise_when_full = self.context_bytes, self.raise_when_full
        record_peaks(mode, self.overlay)
        session = Session(self.program, mode, steps=self.steps)
        session.overlay = self.overlay
        return session


def _join_for_life(settings: _ChildSettings) -> None:
    session, membership = settings.session(), ExitStack()

    def leave() -> None:
        with membership:
            threads.run_exit_functions(session)
        session.stay_dry()

    atexit.register(leave)
    membership.enter_context(session.taking_the_process())


def run_as_child(settings_file: str, *words: str) -> int:
    """Another Python program that the script has started."""
    with open(settings_file, "rb") as file:
        session = pickle.load(file)._replace(program=Program.parse(words)).session()
    os.remove(settings_file)
    try:
        session.run_program()
    except script.ProgramNotFound as error:
        print(f"{sys.executable}: {error}", file=sys.stderr)
        return 2
    session.stay_dry()
    return session.status
