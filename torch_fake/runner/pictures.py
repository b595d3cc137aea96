"""Scripts save their samples as pictures, and a picture has no way to say `?`."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.unknown_numbers import current_assumptions

_BLACK = "a picture of unknown data is black, unless --assume gives a number for its line"


def _from_array(original: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    import numpy as np

    from torch_fake.engine.unknowns.arrays import UnknownArray

    assumptions = current_assumptions()
    if isinstance(obj, UnknownArray) and assumptions.covers_line():
        obj = np.array(obj)
    elif isinstance(obj, UnknownArray):
        assumptions.note(_BLACK)
        obj = np.zeros(obj.shape, obj.dtype)
    return original(obj, *args, **kwargs)


def _to_tensor(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Once there are such pictures, any may be one, and its black must not pass for known values."""
    tensor = original(*args, **kwargs)
    return torch.empty_like(tensor) if any(what == _BLACK for what, _ in current_assumptions().implied) else tensor


@when_imported("PIL.Image")
def _adapt_pillow(module: ModuleType) -> None:
    replaces(module, "fromarray")(_from_array)


@when_imported("torchvision.transforms.functional")
@when_imported("torchvision.transforms.v2.functional")
@when_imported("torchvision.transforms.v2.functional._type_conversion")
def _adapt_torchvision(module: ModuleType) -> None:
    for name, replacement in (
        ("_Image_fromarray", _from_array),
        ("to_tensor", _to_tensor),
        ("pil_to_tensor", _to_tensor),
    ):
        if hasattr(module, name):
            replaces(module, name)(replacement)
