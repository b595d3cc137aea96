"""Adapters for the rest of torch and for other libraries."""

import importlib
import pkgutil

import torch

from torch_fake import package


def load() -> None:
    """Each file declares its patches as it is imported. Those in `libraries` wait for their library."""
    for part in pkgutil.iter_modules(__path__):
        if part.name == "libraries" or not part.ispkg:
            importlib.import_module(f"{__name__}.{part.name}")
        elif part.name != "distributed" or torch.distributed.is_available():
            package.import_all(f"{__name__}.{part.name}")
