"""The shape and type that a numpy function gives for very large arrays, without the memory or the time."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.engine.arguments import Args, Kwargs, map_instances
from torch_fake.engine.diagnostics.errors import DataDependentOutputException, describe_type, explain

MOST_COMPUTED = 1 << 24
_LONGEST_KEPT = 4
# Each size of the result is 1, or the size of an argument.
_KEEPS_SIZES = {
    "sum", "prod", "mean", "std", "var", "average", "median", "min", "max", "amin", "amax", "ptp", "any", "all", "norm",
    "argmin", "argmax", "argsort", "sort", "nansum", "nanmean", "nanmin", "nanmax", "count_nonzero", "astype", "copy",
    "round", "around", "clip", "where", "dot", "einsum", "nan_to_num", "isclose", "allclose", "take_along_axis",
}  # fmt: skip
_JOINS = {"concatenate", "stack", "vstack", "hstack", "dstack", "column_stack"}
_READS_NO_ELEMENTS = {
    "shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj", "zeros_like", "ones_like", "flip",
    "reshape", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "broadcast_to", "split", "array_split",
    "atleast_1d", "atleast_2d", "atleast_3d",
}  # fmt: skip


def result_like(name: str, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """What the function gives, except for the values. It may run on smaller arrays than these."""
    arrays: list[Any] = []
    map_instances(np.ndarray, arrays.append, (args, kwargs))
    is_ufunc = isinstance(getattr(function, "__self__", None), np.ufunc) and function.__name__ != "reduceat"
    has_other_sizes = any(isinstance(each, list) for each in args) or (name == "where" and len(args) == 1)
    if (is_ufunc or name in _KEEPS_SIZES) and not has_other_sizes:
        with suppress(ValueError, IndexError):
            return _on_small_arrays(function, args, kwargs, arrays)
        return function(*args, **kwargs)  # to fail again, with the true sizes in the message
    if name in _JOINS and arrays and len(arrays) == len(args[0]):
        with suppress(RuntimeError, IndexError, TypeError), real_kernels(), DisableTorchFunction():
            shape = getattr(torch, name)(
                [torch.empty(each.shape, device="meta") for each in arrays], *args[1:], **kwargs
            )
            return np.broadcast_to(np.ones((), np.result_type(*arrays)), tuple(shape.shape))
    for array in () if name in _READS_NO_ELEMENTS else arrays:
        require_computable(name, array)
    return function(*args, **kwargs)


def require_computable(name: str, array: Any) -> None:
    if array.size > MOST_COMPUTED:
        problem = f"numpy's {name} of unknown data takes at most {MOST_COMPUTED:,} elements."
        remedy = "Take a slice or a reduction first, or do this in torch."
        raise DataDependentOutputException(explain(problem, describe_type(array.dtype, array.shape), remedy))


def _on_small_arrays(function: Callable[..., Any], args: Args, kwargs: Kwargs, arrays: list[Any]) -> Any:
    """Each long size gets a short one of its own, by which it is recognised in the result."""
    long_sizes = sorted({size for array in arrays for size in array.shape if size > _LONGEST_KEPT})
    shorter = {size: short for short, size in enumerate(long_sizes, _LONGEST_KEPT + 1)}
    args, kwargs = _resized((args, kwargs), shorter)
    return _resized(function(*args, **kwargs), {short: size for size, short in shorter.items()})


def _resized(value: Any, sizes: dict[int, int]) -> Any:
    def resize(array: Any) -> Any:
        first = np.asarray(array.flat[0] if array.size else 0, array.dtype)
        return np.broadcast_to(first, [sizes.get(size, size) for size in array.shape])

    return map_instances(np.ndarray, resize, value)
