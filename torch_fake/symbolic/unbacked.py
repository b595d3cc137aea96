"""Symbols for sizes and numbers that depend on data. They have bounds and no example value."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torch_fake.engine.diagnostics.errors import DynamicOutputShapeException, describe_call, explain
from torch_fake.engine.diagnostics.frames import user_line
from torch_fake.engine.parts.metadata import Size, size_key
from torch_fake.engine.tensors.host_reads import describe_origin

if TYPE_CHECKING:
    from torch_fake.engine.inference.outcomes import Call
    from torch_fake.engine.tensors.tensor import FakeTensor


def unknown_size(
    call: Call,
    low: int = 0,
    high: Size | None = None,
    source: FakeTensor | None = None,
    spread: int | None = None,
) -> Size:
    """A size from `low` to `high` that depends on the values of `source`: an assumption, or a new symbol.

    `spread` is the size if the choices of `topk` or `argmax` behind `source` are spread evenly.
    """
    call.uncacheable = "size depends on data"
    if high is not None and size_key(high) == low:
        return low
    assumptions, most = call.engine.assumptions, high if type(high) is int else None
    if (assumed := assumptions.size(most)) is not None:
        return assumed
    env = call.engine.shape_env_for_data()
    if env is None and (chosen := assumptions.chosen_size(low, most, spread)) is not None:
        return chosen
    if env is None or not env.allow_dynamic_output_shape_ops:
        raise _unknown_size_error(call, source, most)
    from torch_fake._torch.symbolic import bound_unbacked

    size = _new_symbol(env, env.create_unbacked_symint, f"a size from {call.func} at {user_line()}")
    bound_unbacked(size, low, high)
    return size


def _new_symbol(env: Any, create: Callable[[], Any], origin: str) -> Any:
    from torch_fake.symbolic.environment import symbols_of

    return symbols_of(env).stand_for_data(create(), origin)


def _unknown_size_error(call: Call, source: FakeTensor | None, at_most: int | None) -> DynamicOutputShapeException:
    problem = "an output's size depends on values that fake tensors do not have."
    subject = describe_call(call.func, call.args, call.kwargs)
    remedy = call.engine.assumptions.size_remedy(at_most)
    details = subject if source is None else f"{subject}\n  {describe_origin(source)}"
    return DynamicOutputShapeException(explain(problem, details, remedy))


def number_from_sizes(tensor: FakeTensor) -> Any:
    """The tensor's one element, if it follows from symbolic sizes; otherwise None."""
    env = tensor._meta.engine.shape_env
    if env is None:
        return None
    from torch_fake.symbolic.rules.elements import single_element

    return single_element(tensor)


def unknown_number(tensor: FakeTensor) -> Any:
    """A symbol for the tensor's one element, or None where the mode has no symbols for such a number."""
    env, dtype = tensor._meta.engine.shape_env_for_data(), tensor.dtype
    if env is None or not env.allow_scalar_outputs or dtype.is_complex:
        return None
    kind = "bool" if dtype is torch.bool else "float" if dtype.is_floating_point else "int"
    create = getattr(env, f"create_unbacked_sym{kind}")
    return remembered(tensor, "item", lambda: _new_symbol(env, create, describe_origin(tensor)))


def remembered(tensor: FakeTensor, question: Any, answer: Callable[[], Any], *, ordered: bool = True) -> Any:
    """The same answer about the same elements, until something writes to their storage."""
    meta, contents = tensor._meta, tensor._contents
    if ordered or meta.dense_nbytes is None:
        elements: Any = tuple(map(size_key, meta.shape + meta.stride))
    else:
        elements = size_key(meta.dense_nbytes)
    key = (
        question,
        meta.engine.shape_env_for_data(),
        elements,
        size_key(tensor.storage_offset()),
        meta.dtype,
        meta.neg,
    )
    if contents.memo is None:
        contents.memo = {}
    if key not in contents.memo:
        contents.memo[key] = answer()
    return contents.memo[key]


class FakeImplContext:
    """What `torch.library.get_ctx()` gives a custom op's fake kernel."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._fake_mode, self._shape_env, self._op = call.engine, call.engine.shape_env, call.func

    def new_dynamic_size(self, *, min: int = 0, max: Size | None = None) -> Size:
        if type(min) is not int or min < 0 or (type(max) is int and max < min):
            raise ValueError(f"new_dynamic_size needs integers with 0 <= min <= max, not min={min} and max={max}")
        return unknown_size(self._call, min, max)

    def create_unbacked_symint(self, *, min: int = 2, max: Size | None = None) -> Size:
        return self.new_dynamic_size(min=min, max=max)
