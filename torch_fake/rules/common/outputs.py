"""A rule's outputs: new tensors, or those that the caller gave, in place or through `out=`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fake.engine.arguments import Kwargs
from torch_fake.engine.inference.out_variants import resize_output
from torch_fake.engine.inference.outcomes import Call
from torch_fake.rules.common.layouts import Shape, repeats_elements
from torch_fake.rules.common.toolkit import empty, strided


def outputs(
    call: Call, kwargs: Kwargs, shape: Shape, dtypes: Sequence[torch.dtype], strides: Shape | None = None
) -> Any:
    """One tensor or a tuple, all of one shape. The dtypes of `out=` tensors have been checked."""
    if call.op.out_names:
        made = [resize_output(kwargs[name], shape, strides) for name in call.op.out_names]
    else:
        made = [empty(shape, dtype) if strides is None else strided(shape, strides, dtype) for dtype in dtypes]
    return made[0] if len(made) == 1 else tuple(made)


def require_distinct_elements(target: Tensor) -> None:
    if repeats_elements(target):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def require_in_place_shape(target: Tensor, shape: Shape) -> None:
    if target.shape != shape:
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}")
