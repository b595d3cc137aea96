"""The script's Python processes join its run. Of those that are ranks of one job, only one runs."""

from __future__ import annotations

import multiprocessing.spawn
import os
import pickle
import shutil
import sys
import tempfile
import types
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from torch_fake.runner.child_memory import record_peaks
from torch_fake.runner.files.commands import STAND_INS
from torch_fake.runner.files.redirection import redirects, using
from torch_fake.runner.membership import this_run
from torch_fake.runner.steps import StepsDone

_JOIN = "import sys; from torch_fake.runner.session import run_as_child; sys.exit(run_as_child(*sys.argv[1:]))"
_SWITCHES = {"-u", "-B", "-O", "-OO", "-s"}


@redirects(multiprocessing.spawn, "get_preparation_data")
def _prepare_process(original: Any, name: str) -> dict[str, Any]:
    """A spawned child unpickles this before it imports the script. A forked one is in the run already."""
    return {**original(name), "torch_fake": this_run.session}


@redirects(torch.multiprocessing, "start_processes")
@redirects(sys.modules["torch.multiprocessing.spawn"], "start_processes")
def _run_one_rank(
    original: Any, fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *_: Any, **__: Any
) -> Any:
    """In this process, where its memory and steps are counted."""
    assert this_run.session is not None
    index = this_run.session.rank % nprocs
    this_run.session.facts.append(("Ranks", f"only process {index} of the {nprocs} that the script spawns has run"))
    with ExitStack() as ending:
        if not dist.is_initialized():
            ending.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        try:
            fn(index, *args)
        except SystemExit as error:
            if error.code or isinstance(error, StepsDone):
                raise
    return None if join else types.SimpleNamespace(join=lambda *_, **__: True, pids=list, processes=[])


def _program_position(words: list[str]) -> int | None:
    """Where the script, -m or -c is in `python [switches] ...`, if this interpreter is the one named."""
    found = shutil.which(words[0])
    is_this_python = found and os.path.dirname(os.path.abspath(found)) == os.path.dirname(sys.executable)
    if not is_this_python or not os.path.basename(words[0]).startswith("python"):
        return None
    position = next((at for at, word in enumerate(words) if at and word not in _SWITCHES), None)
    is_program = position and (not words[position].startswith("-") or words[position] in ("-m", "-c"))
    return position if is_program else None


def _is_another_rank(environment: Mapping[str, str]) -> bool:
    return environment.get("LOCAL_RANK", "0") not in ("0", os.environ.get("LOCAL_RANK"))


def _joining_the_run(words: list[str], environment: Mapping[str, str]) -> list[str] | None:
    if (session := this_run.session) is None:
        return None
    if _is_another_rank(environment):  # Lightning starts copies of the script in this way
        session.facts.append(("Ranks", f"local rank {environment['LOCAL_RANK']} was not started"))
        return ["true"]
    if (position := _program_position(words)) is None:
        return None
    with using(None), tempfile.NamedTemporaryFile(dir=session.overlay.scratch, suffix=".run", delete=False) as state:
        pickle.dump(session.child_settings(), state)
    return [*words[:position], "-c", _JOIN, state.name, *words[position:]]


STAND_INS.append(_joining_the_run)


def _record_forked_child() -> None:
    if this_run.session is not None:
        record_peaks(this_run.session.mode, this_run.session.overlay)


os.register_at_fork(after_in_child=_record_forked_child)
