"""Private parts of `flex_attention`. Some are imported on use, since they bring in Dynamo."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def has_other_dispatch_modes() -> bool:
    """Besides the fake mode. A tracer's is one."""
    return torch._C._len_torch_dispatch_stack() > 1


def index_with_tensors() -> AbstractContextManager[Any]:
    """Inside it, `bias[position]` does not read the value of a tensor with one element."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def with_stride_order(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    from torch._higher_order_ops.flex_attention import _permute_strides

    return _permute_strides(tensor, tuple(strides))
