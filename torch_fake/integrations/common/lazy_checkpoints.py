"""Lightning's lazy loader, under each of its package's names."""

from __future__ import annotations

import os
from typing import Any

import torch

from torch_fake.patching import Scope, patch, ways


def _load(original: Any, filename: Any) -> Any:
    if not os.path.isfile(filename):
        return original(filename)  # for its error
    return torch.load(filename, map_location="cpu", weights_only=False)


def patch_lazy_loader(fabric: str) -> None:
    why = "it reads each tensor's bytes past `torch.load`"
    patch(f"{fabric}.utilities.load", "_lazy_load", scope=Scope.SHAPES_ONLY, way=ways.everywhere, why=why)(_load)
