"""What higher-order operators keep in Python tables."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.base_hop import BaseHOP


def eager_kernel(op: Any) -> Callable[..., Any] | None:
    return op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)


def only_calls_its_subgraph(op: Any) -> bool:
    """As `op(subgraph, *operands)`, with keywords that are for a compiler."""
    return isinstance(op, BaseHOP)
