"""Adapters for the rest of torch and for other libraries."""

import importlib

import torch

from torch_fake import package


def load() -> None:
    """Each file declares its patches as it is imported. Those in `libraries` wait for their library."""
    package.import_all(f"{__name__}.checkpoints")
    if torch.distributed.is_available():
        package.import_all(f"{__name__}.distributed")
    package.import_all(f"{__name__}.pytorch")
    importlib.import_module(f"{__name__}.json_numbers")
    importlib.import_module(f"{__name__}.libraries")
    importlib.import_module(f"{__name__}.kernels.flash.packages")
    importlib.import_module(f"{__name__}.kernels.described").load_files()
