"""Writing and reading exported programs whose weights are fake."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from torch_fake._torch import pytree
from torch_fake.engine.pickling import REBUILDERS, rebuild_fake_storage, transfer
from torch_fake.engine.queries import is_fake
from torch_fake.engine.unknown_numbers import current_assumptions
from torch_fake.integrations.checkpoints.torch_save import require_replaceable
from torch_fake.integrations.pytorch.interop import for_good, host, maybe_get_fake_mode
from torch_fake.mode import FakeTensorMode
from torch_fake.patching import Scope, patch
from torch_fake.patching.activation import this_thread

_MARK, _SEARCHED_BYTES = rebuild_fake_storage.__name__.encode(), 1 << 16


@for_good(torch.export, "save", why="it would replace a real file with fake weights")
def _save(original: Callable[..., Any], ep: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    is_program = isinstance(ep, torch.export.ExportedProgram)
    has_fakes = is_program and any(map(is_fake, (*ep.state_dict.values(), *ep.constants.values())))
    if has_fakes and isinstance(f, (str, os.PathLike)) and not _holds_fake_weights(f):
        require_replaceable(f)
    return original(ep, f, *args, **kwargs)


def _holds_fake_weights(path: Any) -> bool:
    """The archive has a small pickle for each."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                if ("/weights/" in name or "/constants/" in name) and _MARK in member.read(_SEARCHED_BYTES):
                    return True
    return False


@for_good(torch.export, "load", why="a program that was saved with fake weights needs a mode to hold them")
def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    made: list[FakeTensorMode] = []

    def spare_mode() -> FakeTensorMode:
        if not made:
            made.append(FakeTensorMode())
        return made[0]

    outer, transfer.spare_mode = transfer.spare_mode, spare_mode
    try:
        unlisted: list[Any] = [each for each in REBUILDERS if each not in torch.serialization.get_safe_globals()]
        with torch.serialization.safe_globals(unlisted):
            program = original(*args, **kwargs)
    finally:
        transfer.spare_mode = outer
    if (engine := this_thread.engine or next(iter(made), None)) is not None:
        for value in pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes]):
            if (mode := maybe_get_fake_mode(value)) is not None and value.device.type == "cuda":
                host(mode, engine)
    return program


@patch("torch.onnx", "export", scope=Scope.RUN, why="scripts often end with it, and there are no weights to write")
def _skip_export(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not current_assumptions().under_command:  # the script has left the run's mode
        return original(*args, **kwargs)
    return current_assumptions().note("nothing needs torch.onnx.export, which was skipped")
