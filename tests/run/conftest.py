import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from torch_fake.cli import main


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


@pytest.fixture
def command(project, capfd):
    """`torch-fake run ARGUMENTS`, in this process."""

    def call(*arguments):
        capfd.readouterr()
        status = main(["run", *map(str, arguments)])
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
