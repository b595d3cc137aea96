"""`eval_shape`: what a function would return, without running it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torch_fake._torch.pytree import tree_leaves, tree_map, tree_map_only
from torch_fake.engine.copying import FakeCopyMode
from torch_fake.engine.queries import maybe_get_fake_mode
from torch_fake.mode import FakeTensorMode
from torch_fake.symbolic.specs import Spec, SpecSizes, as_spec, formula_of


class _Mode(FakeTensorMode):
    def shape_env_for_data(self) -> Any:
        """Made at the first need, since that loads sympy."""
        return self._symbols().env


def eval_shape(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of `fn(*args, **kwargs)` with a `Spec` for each tensor. Nothing is computed, and no argument changes.

    Arguments are real tensors, fakes, modules, specs or strings like "float32[batch, 4096]", in any pytree.
    """
    args, kwargs = tree_map(as_spec, (args, kwargs))
    leaves = tree_leaves((args, kwargs))
    owner = fn.__self__ if isinstance(fn, MethodType) else fn
    mode = _Mode(allow_non_fake_inputs=True, shape_env=_shape_env_among([owner, *leaves]), static_shapes=True)
    sizes = SpecSizes([leaf for leaf in leaves if isinstance(leaf, Spec)], mode.symint)
    copies: dict[int, Any] = {}

    def fake(value: Any) -> Any:
        if isinstance(value, nn.Module):
            with FakeCopyMode(mode):
                return copy.deepcopy(value, copies)
        if isinstance(value, Spec):
            with mode:
                tensor = torch.empty(sizes.of(value), dtype=value.dtype, device=value.device)
                return tensor if value.fill is None else tensor.fill_(value.fill)
        if not isinstance(value, Tensor):
            return value
        mode.from_tensor(value)  # gives symbols to marked dimensions
        return mode.converter.adopt(value, "eval_shape")  # keeps the values of masks and other input data

    if isinstance(owner, nn.Module):
        fn = MethodType(fn.__func__, fake(owner)) if isinstance(fn, MethodType) else fake(owner)
    args, kwargs = tree_map(fake, (args, kwargs))
    with mode:
        result = fn(*args, **kwargs)
    result = tree_map_only(Tensor, functools.partial(Spec.of, guards=mode.guards()), result)
    return tree_map_only((torch.SymInt, torch.SymFloat, torch.SymBool), formula_of, result)


def _shape_env_among(values: list[Any]) -> Any:
    """Symbols that the arguments already have keep their names."""
    for value in values:
        if isinstance(value, torch.SymInt):
            return value.node.shape_env
        mode = maybe_get_fake_mode(next(value.parameters(), None) if isinstance(value, nn.Module) else value)
        if mode is not None and mode.shape_env is not None:
            return mode.shape_env
    return None
