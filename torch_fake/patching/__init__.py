"""Every change to Python objects outside this package is declared here, with `patch`, and undone with the last mode."""

from torch_fake.patching import imports, ways
from torch_fake.patching.registry import patch, when_imported
from torch_fake.patching.scopes import Scope

__all__ = ["Scope", "imports", "patch", "ways", "when_imported"]
