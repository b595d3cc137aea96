"""Imports during a run: they see what it has written, and their code is rewritten to keep unknown numbers unknown."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from torch_fake.engine.diagnostics.frames import is_user_file
from torch_fake.engine.unknowns.exits import ARRAY_LIBRARIES, DISPLAYS, report_unclaimed
from torch_fake.integrations import libraries
from torch_fake.patching.activation import this_thread
from torch_fake.runner.rewriting.library_code import with_rewritten_functions
from torch_fake.runner.rewriting.syntax import rewritten
from torch_fake.sandbox.membership import using
from torch_fake.sandbox.policy import is_within

# Following unknown numbers through these would cost much at import, and would not get far.
_LEFT_AS_THEY_ARE = {*ARRAY_LIBRARIES, *DISPLAYS, "sympy", "mpmath"}


class UserLoader(SourceFileLoader):
    """Neither reads nor writes cached bytecode, which a real run shares."""

    def get_code(self, fullname: str) -> CodeType:
        with open(self.path, "rb") as file:  # unlike `get_data`, this sees what the run has written
            return rewritten(file.read(), self.path)


class _LibraryLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        code = super().get_code(fullname)
        return code and with_rewritten_functions(code, lambda: self.get_data(self.path))


class _Finder:
    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:
            spec = _find_in_scratch(name, path)
        if spec is not None and type(spec.loader) is SourceFileLoader and is_user_file(file := spec.loader.path):
            if self._is_users(file):
                spec.loader = UserLoader(name, file)
            elif this_thread.engine is not None and _may_rewrite(name.partition(".")[0]):
                spec.loader = _LibraryLoader(name, file)
        return spec

    def _is_users(self, file: str) -> bool:
        file = os.path.abspath(this_thread.overlay.virtual(file) if this_thread.overlay else file)
        return "-packages" not in file and any(is_within(file, folder) for folder in self.folders)


def _may_rewrite(package: str) -> bool:
    return package not in _LEFT_AS_THEY_ARE and libraries.may_rewrite(package)


def _find_in_scratch(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """A module that the script has written, or unpacked."""
    if (overlay := this_thread.overlay) is None or overlay.is_untouched:
        return None
    folders = [overlay.upper(overlay.virtual(os.path.abspath(each))) for each in (sys.path if path is None else path)]
    with using(None):
        folders = list(filter(os.path.isdir, folders))
    for folder in folders:
        sys.path_importer_cache.pop(folder, None)  # it remembers a folder's names for as long as its time stamp stays
    return PathFinder.find_spec(name, folders) if folders else None


@contextmanager
def loading_for_the_run(*folders: str) -> Iterator[None]:
    """Modules below these folders are the user's own, unless they are installed packages."""
    finder = _Finder(folders)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        report_unclaimed()
