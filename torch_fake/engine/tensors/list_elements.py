"""Fakes as the elements of a list that torch turns into a tensor, as in `torch.tensor([loss])`.

Fakes have a `__getitem__` in Python, so C takes them for sequences, which plain tensors are not. torch finds the shape
of nested lists by following their first elements for as long as those are sequences. So the first one is wrapped.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_fake._torch.classes import no_torch_function
from torch_fake._torch.tensors import make_wrapper
from torch_fake.engine.tensors.tensor import FakeTensor

_LISTS = (list, tuple)


def _asks_the_fake(name: str) -> Callable[..., Any]:
    return lambda element: getattr(element.fake, name)()


class Element(Tensor):
    """Has the fake's dtype, and converts to a number as the fake does."""

    fake: FakeTensor

    __torch_function__ = no_torch_function
    __bool__, __int__, __index__, __float__, __complex__ = map(
        _asks_the_fake, ("__bool__", "__int__", "__index__", "__float__", "__complex__")
    )

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def with_first_element_wrapped(data: Any) -> Any:
    """The same object, unless it is a list, at any depth, that starts with a fake."""
    if not isinstance(data, _LISTS) or not data:
        return data
    if isinstance(data[0], FakeTensor):
        first = make_wrapper(Element, (), dtype=data[0].dtype, device="cpu")
        first.fake = data[0]
    else:
        first = with_first_element_wrapped(data[0])
    return data if first is data[0] else [first, *data[1:]]


def with_lists_wrapped(index: Any) -> Any:
    """For an index with an item for each dimension."""
    return tuple(map(with_first_element_wrapped, index)) if type(index) is tuple else index
