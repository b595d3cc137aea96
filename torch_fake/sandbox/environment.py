"""The environment variables of a dry run, which its child processes inherit."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch_fake.sandbox.policy import Sandbox

# Trackers would stop at their first refusal. Xet is a native client, so the Hub's files come over plain HTTP.
_WITHOUT_UPLOADS = {
    "WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "offline", "HF_HUB_DISABLE_XET": "1",
}  # fmt: skip


def _variables(sandbox: Sandbox, environment: Mapping[str, str]) -> dict[str, str]:
    folders = filter(None, (sandbox.startup, *environment.get("PYTHONPATH", "").split(os.pathsep)))
    return {
        "TMPDIR": sandbox.temporary,  # where native code sees the same files as Python, under either overlay
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(sandbox.temporary, "inductor"),  # torch makes it as it is imported
        "GIT_OPTIONAL_LOCKS": "0",  # or `git status` writes the index
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(folders)),
        **({} if sandbox.allowed.uploads else _WITHOUT_UPLOADS),
    }


def for_child(sandbox: Sandbox, environment: Mapping[str, str]) -> dict[str, str]:
    """The script may have made an environment of its own."""
    ours = _variables(sandbox, environment)
    return {**ours, **environment, "PYTHONPATH": ours["PYTHONPATH"]}


def enter_environment(sandbox: Sandbox) -> None:
    os.environ.update(_variables(sandbox, os.environ))
    tempfile.tempdir = sandbox.temporary


@contextmanager
def dry_environment(sandbox: Sandbox) -> Iterator[None]:
    names, before, default = _variables(sandbox, {}), os.environ.copy(), tempfile.tempdir
    try:
        enter_environment(sandbox)
        yield
    finally:
        tempfile.tempdir = default
        for name in names:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in names if name in before})
