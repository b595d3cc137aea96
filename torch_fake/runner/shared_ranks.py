"""Ranks that outnumber the GPUs, and so must share cards."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch.multiprocessing

import torch_fake.runner.processes  # noqa: F401  # its patch runs the one rank, and goes under ours
from torch_fake.engine.notes import counted
from torch_fake.engine.patches import replaces
from torch_fake.runner.child_memory import record_releases
from torch_fake.runner.membership import this_run

if TYPE_CHECKING:
    from torch_fake.runner.session import Session


@contextmanager
def as_one_of(ranks: int, session: Session) -> Iterator[None]:
    """The block stands for each of this many processes on the machine."""
    mode, start = session.mode, time.monotonic()
    gpus = mode.gpu_count
    try:
        yield
    finally:
        if 0 < gpus < ranks and mode.machine.has_used_a_gpu():
            sharing = -(-ranks // gpus)
            session.journal.write("ranks on one card", start, sharing - 1)
            mode.notes.add(
                f"Ranks: {ranks} ranks on {counted(gpus, 'GPU')} put {sharing} on one card, each taken to need as much "
                f"as the one that ran. If each has a GPU of its own, pass --gpus {ranks}."
            )


@replaces(torch.multiprocessing, "start_processes")
@replaces(sys.modules["torch.multiprocessing.spawn"], "start_processes")
def _start_ranks(original: Any, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> Any:
    """Only one of the processes runs, but the memory of all of them counts where they share a card."""
    if (session := this_run.session) is None:
        return original(fn, args, nprocs, *rest, **options)
    record_releases(session.mode)
    session.mode.machine.visibility.is_fixed = False  # a new process would read CUDA_VISIBLE_DEVICES again
    with session.scope.enter_context(ExitStack()) as block:  # the scope closes it if the program ends suddenly
        block.enter_context(as_one_of(nprocs, session))
        return original(fn, args, nprocs, *rest, **options)
