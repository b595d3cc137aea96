"""The script's threads join its run, and it ends as an interpreter does."""

from __future__ import annotations

import _thread
import atexit
import functools
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch_fake.patching import Scope, patch
from torch_fake.runner.current import this_run
from torch_fake.runner.steps import StepsDone

if TYPE_CHECKING:
    from torch_fake.runner.session import Session


def _inside(session: Session, function: Callable[..., Any]) -> Callable[..., None]:
    def run(*args: Any, **kwargs: Any) -> None:
        with session.joined(), suppress(StepsDone):
            try:
                function(*args, **kwargs)
            except BaseException as error:
                session.note_failure(error, "a thread")
                raise

    return run


@patch(threading.Thread, "start", scope=Scope.RUN, why="the script's threads join its run")
def _start_thread(original: Any, thread: threading.Thread) -> None:
    if (session := this_run.session) is not None and thread.ident is None:
        run = _inside(session, thread.run)

        def run_once() -> None:
            del thread.run  # which would keep the thread alive in a cycle
            run()

        thread.run = run_once  # type: ignore[method-assign]
        session.threads.add(thread)
    original(thread)


@patch(_thread, "start_new_thread", scope=Scope.RUN, why="the script's threads join its run")
def _start_bare_thread(original: Any, function: Any, *arguments: Any) -> int:
    session = this_run.session
    return original(function if session is None else _inside(session, function), *arguments)


@patch(atexit, "register", scope=Scope.RUN, why="exit functions must run before the report")
def _register_exit(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (session := this_run.session) is None:
        return original(function, *args, **kwargs)
    session.exit_functions.append(functools.partial(function, *args, **kwargs))
    return function


@patch(atexit, "unregister", scope=Scope.RUN, why="exit functions must run before the report")
def _unregister_exit(original: Any, function: Any) -> None:
    if (session := this_run.session) is not None:
        session.exit_functions[:] = [each for each in session.exit_functions if each.func != function]
    original(function)


def wait_for_threads(session: Session) -> None:
    """Those that Python would wait for. After the last step, one may be waiting for work that never comes."""
    while not session.steps.is_done and (running := [t for t in session.threads if t.is_alive() and not t.daemon]):
        for thread in running:
            if (pool := _executor_of(thread)) is not None:
                pool.shutdown(wait=False)
        running[0].join(timeout=0.1)


def _executor_of(thread: threading.Thread) -> Executor | None:
    """Python shuts executors down before it waits for threads. Their threads know them by a weak reference."""
    held = [*getattr(thread, "_args", ()), *vars(thread).values()]
    targets = (each() for each in held if isinstance(each, weakref.ref))
    return next((target for target in targets if isinstance(target, Executor)), None)


def run_exit_functions(session: Session) -> None:
    while session.exit_functions:
        try:
            session.exit_functions.pop()()
        except Exception as error:
            session.note_failure(error, "an atexit function")
            traceback.print_exc()
