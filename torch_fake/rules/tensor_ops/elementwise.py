"""Elementwise ops: TensorIterator's broadcasting and stride order, with each kernel's own dtypes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.dispatcher import has_kernel
from torch_fake.engine.arguments import Args, Kwargs
from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.operators import Operator
from torch_fake.rules.common.layouts import (
    Shape,
    broadcast_shape,
    elementwise_strides,
    like,
    preserved_strides,
    repeats_elements,
)
from torch_fake.rules.common.miniatures import Miniature, kernel_dtypes, result_dtypes
from torch_fake.rules.common.outputs import outputs, require_in_place_shape
from torch_fake.rules.common.registration import static_rule

# Tagged, but not one TensorIterator.
_NOT_ELEMENTWISE = {"clone", "equal", "masked_fill", "ldexp", "mvlgamma"}
_SWAPS_OPERANDS = {"rsub", "threshold_backward", "leaky_relu_backward"}
# These make their result with `empty_like` of their first argument.
_PRESERVES_FORMAT = {
    "nan_to_num", "deg2rad", "rad2deg", "_conj_physical", "frexp", "hardtanh", "native_dropout_backward",
}  # fmt: skip
# A number under one of these names becomes an operand. Others, such as `alpha`, go to the kernel.
_OPERAND_NAMES = {"self", "other", "x", "n"}


def is_elementwise(op: Operator) -> bool:
    if not (op.is_aten and op.is_pointwise) or op.is_random or op.family in _NOT_ELEMENTWISE:
        return False
    has_tensors = any(isinstance(argument.type, torch.TensorType) for argument in op.arguments)
    return has_tensors and (not op.is_composite or has_kernel(op.func, "CPU"))


@static_rule(is_elementwise)
def elementwise(call: Call, *args: Any, **kwargs: Any) -> Any:
    op = call.op
    operands = [value for value in args if isinstance(value, Tensor)]
    shape = broadcast_shape([operand.shape for operand in operands])
    targets = [kwargs[name] for name in op.out_names] or operands[: len(op.written_names)]
    for target in targets:
        if repeats_elements(target):  # a few kernels put up with that
            kernel_dtypes(call, args, kwargs)
        if any([target is operand for operand in operands]):
            require_in_place_shape(target, shape)
    dtypes = _dtypes(call, shape, args, kwargs)
    if targets and not op.out_names:
        return targets[0]
    return outputs(call, kwargs, shape, dtypes, _strides(call, shape, operands, args, dtypes[0]))


@functools.cache
def _miniature(dtype: torch.dtype, size: int | None) -> Miniature:
    return Miniature(dtype, () if size is None else (size,))


def _dtypes(call: Call, shape: Shape, args: Args, kwargs: Kwargs) -> tuple[torch.dtype, ...]:
    size = 0 if 0 in shape else 1

    def shrink(value: Any) -> Any:
        return _miniature(value.dtype, size if value.dim() else None) if isinstance(value, Tensor) else value

    outs = {name: _miniature(kwargs[name].dtype, 0) for name in call.op.out_names}
    return result_dtypes(call, tuple(map(shrink, args)), kwargs | outs)


def _strides(call: Call, shape: Shape, operands: list[Tensor], args: Args, dtype: torch.dtype) -> Shape:
    op = call.op
    if op.family in _PRESERVES_FORMAT and not op.out_names and operands[0].shape == shape:
        return preserved_strides(operands[0])
    if _is_always_contiguous(op, args[0], dtype):
        return elementwise_strides(shape, [])
    named = zip(op.argument_names, args, strict=False)
    numbers = [value for name, value in named if name in _OPERAND_NAMES and not isinstance(value, Tensor)]
    if not call.on_cuda and not all([operand.dtype is dtype or operand.is_contiguous() for operand in operands]):
        operands = _promoted(op, operands, numbers, dtype)
    has_numbers = bool(numbers) and op.family != "polygamma"
    return elementwise_strides(shape, operands[::-1] if op.family in _SWAPS_OPERANDS else operands, has_numbers)


def _is_always_contiguous(op: Operator, first: Any, dtype: torch.dtype) -> bool:
    if op.family == "angle" or (op.family == "abs" and op.out_names):  # computed as complex numbers, then copied
        return first.is_complex() and not dtype.is_complex
    if op.family == "nan_to_num":
        return not (dtype.is_floating_point or dtype.is_complex)
    return op.family == "pow" and not isinstance(first, Tensor)


def _promoted(op: Operator, operands: list[Tensor], numbers: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """The CPU converts operands to the common dtype first, and a copy has no gaps and is not expanded."""
    condition, values = (operands[:1], operands[1:]) if op.family == "where" else ([], operands)
    pair = [*values, *numbers][:2]
    given = torch.result_type(*pair) if len(pair) == 2 else values[0].dtype
    common = given if dtype is torch.bool or op.out_names or given.is_complex else dtype
    return condition + [value if value.dtype is common else like(value) for value in values]
