"""The life of a run's scratch folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from torch_fake.runner.files.downloads import download_caches, writable_caches
from torch_fake.runner.files.guard import for_real, raise_guard
from torch_fake.runner.files.overlay import Allowed, Overlay
from torch_fake.runner.files.uploads import TRACKERS_OFF


@contextmanager
def scratch_folder(parent: str | None, allowed: Allowed, *, guarded: bool, reports: Sequence[str]) -> Iterator[Overlay]:
    """It is kept afterwards only if the script has left files in it. `reports` are written once it has ended."""
    for folder in filter(None, (parent, *allowed.folders)):
        os.makedirs(folder, exist_ok=True)
    allowed = allowed._replace(folders=[*allowed.folders, *writable_caches()])
    overlay, default = Overlay(tempfile.mkdtemp(prefix="torch-fake-", dir=parent), allowed), tempfile.tempdir
    try:
        os.mkdir(overlay.temporary)
        if guarded:
            overlay.is_guarded = raise_guard([overlay.scratch, *overlay.writable], [*reports, *download_caches()])
        tempfile.tempdir = overlay.temporary  # where native code and child processes see the same files as Python
        # torch makes the second as it imports itself, which it does outside the run.
        folders = {"TMPDIR": overlay.temporary, "TORCHINDUCTOR_CACHE_DIR": os.path.join(overlay.temporary, "inductor")}
        with _environment(folders | ({} if allowed.uploads else TRACKERS_OFF)):
            yield overlay
    finally:
        tempfile.tempdir = default
        for_real(_tidy, overlay)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _tidy(overlay: Overlay) -> None:
    overlay.catch_up()
    if not any(names for folder in (overlay.top, overlay.temporary) for _, _, names in os.walk(folder)):
        with suppress(OSError):
            shutil.rmtree(overlay.scratch)
