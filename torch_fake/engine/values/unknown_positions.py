"""`scores[scores.argmax()]` under the command: C++ reads such an index as a number, yet no shape depends on it."""

from typing import Any

import torch

from torch_fake.engine.parts.contents import Origin
from torch_fake.engine.tensors.tensor import FakeTensor

IN_RANGE = "a single unknown index is in range"
_ORIGIN = Origin("indexing at an unknown position")


def _is_unknown_position(item: Any) -> bool:
    is_integer = isinstance(item, FakeTensor) and item.dtype in (torch.int64, torch.int32, torch.int16, torch.int8)
    return is_integer and not item.dim() and item._contents.value is None


def at_first_positions(tensor: FakeTensor, index: Any) -> tuple[Any, ...] | None:
    """The index with 0 for each unknown position, or None. The tensor's values become unknown."""
    items, assumptions = index if isinstance(index, tuple) else (index,), tensor._meta.engine.assumptions
    positions = [item for item in items if _is_unknown_position(item)]
    if not positions or not assumptions.healthy:
        return None
    for position in positions:
        position.item()  # observers take it for a synchronisation
    assumptions.note(IN_RANGE)
    forget_values(tensor)
    return tuple([0 if _is_unknown_position(item) else item for item in items])


def forget_values(tensor: FakeTensor) -> None:
    """Nobody knows which elements a view at such a position reads, or which a write through it changes."""
    contents = tensor._contents
    if contents.value is not None or contents.memo is not None:
        contents.forget(_ORIGIN)
