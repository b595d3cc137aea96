"""`torch-fake doctor`: what this installation has, and whether every patch still finds its target."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import platform
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torch_fake import __version__
from torch_fake.cli.exit_codes import FAILED, FINE

if TYPE_CHECKING:
    from torch_fake.patching.sites import Patch

SUMMARY = "List the versions found, what is patched or missing, and which guard this machine gives to a dry run."

_ASK_FOR_GUARD = """
from torch_fake.sandbox import launch, policy
raise SystemExit(launch.run_in_worker(lambda s: launch.concluded(s, print(s.describe()) or 0), policy.Allowed()))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--patches", action="store_true", help="list every patch, with its scope and its reason")


def execute(args: argparse.Namespace) -> int:
    from torch_fake.patching import registry
    from torch_fake.patching.problems import unpatched

    _print_table([("torch-fake", __version__, ""), *_versions()])
    print(f"\nFiles and network: {_guard()}")
    print("\nImporting every installed module that has patches...", flush=True)
    for package, error in apply_every_patch().items():
        print(f"Not checked: {package} cannot be imported here ({error})")
    patched = [patch for patch in registry.declared() if patch.is_applied and not patch.problem]
    by_scope = Counter(patch.scope.value for patch in patched)
    print(f"Patched: {len(patched):,}{'' if args.patches else ' (--patches lists them, with their reasons)'}")
    _print_table((scope, f"{count:>5,}", "") for scope, count in by_scope.most_common())
    if args.patches:
        print()
        _print_table(sorted((patch.target, patch.scope.value, patch.why) for patch in patched))
    problems = unpatched(for_run=True)
    print(f"Missing: {len(problems) or 'none'}")
    _print_table(map(_describe, problems))
    if problems:
        print("Code that uses these may go wrong. Install a tested version of their package, or a newer torch-fake.")
    return FAILED if problems else FINE


def _versions() -> Iterator[tuple[str, str, str]]:
    import torch

    from torch_fake.integrations import libraries
    from torch_fake.patching.versions import Support

    yield "Python", platform.python_version(), Support("", "3.10", "3.14").standing(platform.python_version())
    yield "torch", torch.__version__, Support("torch", "2.13", "2.16").standing(torch.__version__)
    for name in sorted(libraries.NAMES, key=str.lower):
        support = libraries.load(name).SUPPORT
        version = support.installed() if importlib.util.find_spec(name) else None
        yield name, version or "-", support.standing(version) if version else "not installed"


def _guard() -> str:
    """Asked of another process, since no guard can be lifted."""
    asked = subprocess.run([sys.executable, "-c", _ASK_FOR_GUARD], capture_output=True, text=True)
    reason = asked.stderr.strip().rpartition("\n")[2] or f"exit status {asked.returncode}"
    return asked.stdout.strip() or f"`torch-fake run` cannot start here: {reason}"


def apply_every_patch() -> dict[str, str]:
    """Import each installed module that has patches. Gives the error of each package that cannot be imported."""
    importlib.import_module("torch_fake.runner.session")
    from torch_fake import FakeTensorMode
    from torch_fake.patching import registry

    FakeTensorMode()
    errors: dict[str, str] = {}
    tried: set[str | None] = {None}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while awaited := {patch.module for patch in registry.declared()} - tried:
            tried |= awaited
            for module in sorted(filter(None, awaited)):
                try:
                    if importlib.util.find_spec(module.partition(".")[0]):
                        importlib.import_module(module)
                except Exception as error:
                    if not (isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))):
                        errors[module] = repr(error)
            with registry.held_for_run():
                pass
    return errors


def _describe(patch: Patch) -> tuple[str, str, str]:
    return patch.target, str(patch.problem), f"needed because {patch.why}"


def _print_table(rows: Iterable[tuple[str, str, str]]) -> None:
    table = list(rows)
    widths = [max((len(row[column]) for row in table), default=0) for column in (0, 1)]
    for first, second, last in table:
        print(f"  {first:<{widths[0]}}  {second:<{widths[1]}}  {last}".rstrip())
