"""The script's threads join its run, and it ends as an interpreter does."""

from __future__ import annotations

import _thread
import atexit
import functools
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import thread as pools
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch_fake.runner.files.redirection import redirects
from torch_fake.runner.membership import this_run
from torch_fake.runner.steps import StepsDone

if TYPE_CHECKING:
    from torch_fake.runner.session import Session


def _inside(session: Session, function: Callable[..., Any]) -> Callable[..., None]:
    def run(*args: Any, **kwargs: Any) -> None:
        with session.joined(), suppress(StepsDone):
            function(*args, **kwargs)

    return run


@redirects(threading.Thread, "start")
def _start_thread(original: Any, thread: threading.Thread) -> None:
    if (session := this_run.session) is not None and thread.ident is None:
        run = _inside(session, thread.run)

        def run_once() -> None:
            del thread.run  # which would keep the thread alive in a cycle
            run()

        thread.run = run_once  # type: ignore[method-assign]
        session.threads.add(thread)
    original(thread)


@redirects(_thread, "start_new_thread")
def _start_bare_thread(original: Any, function: Any, *arguments: Any) -> int:
    session = this_run.session
    return original(function if session is None else _inside(session, function), *arguments)


@redirects(atexit, "register")
def _register_exit(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (session := this_run.session) is None:
        return original(function, *args, **kwargs)
    session.exit_functions.append(functools.partial(function, *args, **kwargs))
    return function


@redirects(atexit, "unregister")
def _unregister_exit(original: Any, function: Any) -> None:
    if (session := this_run.session) is not None:
        session.exit_functions[:] = [each for each in session.exit_functions if each.func != function]
    original(function)


def wait_for_threads(session: Session) -> None:
    """Those that Python would wait for. After the last step, one may be waiting for work that never comes."""
    while not session.steps.is_done and (running := [t for t in session.threads if t.is_alive() and not t.daemon]):
        for thread in running:
            if thread in pools._threads_queues and (pool := getattr(thread, "_args", [lambda: None])[0]()):
                pool.shutdown(wait=False)
        running[0].join(timeout=0.1)


def run_exit_functions(session: Session) -> None:
    while session.exit_functions:
        try:
            session.exit_functions.pop()()
        except Exception:
            traceback.print_exc()
