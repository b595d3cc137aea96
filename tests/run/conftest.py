import functools
import importlib
import os
import signal
import sys
import tempfile
import textwrap
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from torch_fake.cli import main
from torch_fake.sandbox import launch
from torch_fake.sandbox.policy import Allowed


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, empty. Scratch folders are made beside it."""
    for name in ("project", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "project"
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


def start_copy(function):
    """In a copy of this process, which can enter guards for good. Far quicker than a new interpreter."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads that the copy does not need
        pid = os.fork()
    if not pid:
        status = 70
        try:
            signal.alarm(300)
            status = function()
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    return pid


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@functools.cache
def system_gives(overlay):
    def ask(sandbox):
        return launch.concluded(sandbox, not sandbox.has_supervisor)

    return status_of(start_copy(lambda: launch.run_in_worker(ask, Allowed(), overlay=overlay))) == 0


@pytest.fixture
def overlay():
    """None runs the command in this process, with no guard of the kernel's. Parametrize it to have one."""


@pytest.fixture
def start(project, overlay):
    """Starts `torch-fake run ARGUMENTS` as a process of its own, and gives its id."""
    importlib.import_module("torch_fake.runner.session")  # once, and not in each copy
    if overlay and not system_gives(overlay):
        pytest.skip(f"needs seccomp, and the {overlay} overlay")

    def own_the_process(arguments):
        os.setpgid(0, 0)
        sys.argv = ["torch-fake", "run", "--overlay", overlay, *map(str, arguments)]
        return main()

    return lambda *arguments: start_copy(lambda: own_the_process(arguments))


@pytest.fixture
def command(start, capfd, overlay):
    """`torch-fake run ARGUMENTS`."""

    def call(*arguments):
        capfd.readouterr()
        status = status_of(start(*arguments)) if overlay else main(["run", *map(str, arguments)])
        return Ran(status, *capfd.readouterr())

    return call


@pytest.fixture
def run(command):
    """Runs source as `train.py`, whose first line is the source's first, and checks the exit status."""

    def call(source, *options, status=0):
        Path("train.py").write_text(textwrap.dedent(source).lstrip("\n"))
        ran = command(*options, "train.py")
        assert ran.status == status, ran.out + ran.err
        return ran

    return call


@pytest.fixture
def install(project, monkeypatch):
    """Installs a library of one module."""
    site = project.parent / "site-packages"
    site.mkdir()

    def call(name, source):
        (site / f"{name}.py").write_text(textwrap.dedent(source).lstrip("\n"))
        monkeypatch.setattr(sys, "path", [*sys.path, str(site)])

    return call
