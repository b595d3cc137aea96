"""Carrying known values across copies that no operator shows, such as those inside a collective."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch_fake.engine.tensors.tensor import FakeTensor


def copy_known_value(source: FakeTensor, target: FakeTensor) -> bool:
    """False, with nothing changed, unless the value is known and each tensor is the whole of its storage."""
    value, nbytes = source._contents.value, source._contents.nbytes
    is_whole = all(t.is_contiguous() and t.nbytes == t._contents.nbytes == nbytes for t in (source, target))
    if value is None or value.shared or not is_whole:
        return False
    target._contents.forget(source._contents.origin)
    target._contents.value = value
    return True


@contextmanager
def keeping_values(tensors: Iterable[object]) -> Iterator[None]:
    """For a block that overwrites these tensors with their own bytes."""
    before = [(t._contents, t._contents.value, t._contents.origin) for t in tensors if isinstance(t, FakeTensor)]
    yield
    for contents, value, origin in before:
        contents.value, contents.origin = value, origin
