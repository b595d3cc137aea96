"""`_foreach_*`: the same op at each position of its lists. A model has many parameters and few distinct layouts."""

from typing import Any

import torch
from torch import Tensor

from torch_fake.engine.inference.outcomes import Call
from torch_fake.rules.common.miniatures import number_like
from torch_fake.rules.common.registration import static_rule
from torch_fake.rules.common.toolkit import strided

aten = torch.ops.aten


def _layout(item: Any) -> Any:
    return (item.shape, item.stride(), item.dtype) if isinstance(item, Tensor) else (type(item), item)


@static_rule(lambda op: op.is_foreach and not op.out_names and op.name != "_foreach_copy")
def foreach(call: Call, *args: Any, **kwargs: Any) -> Any:
    lists = [value for value in args if isinstance(value, list)]
    if len({len(items) for items in lists}) != 1:
        return NotImplemented
    layouts = list(zip(*(map(_layout, items) for items in lists), strict=True))
    distinct = {layout: position for position, layout in enumerate(layouts)}
    fewer = [[value[at] for at in distinct.values()] if isinstance(value, list) else value for value in args]
    results = call.default(*fewer, **kwargs)
    if results is None:
        return None
    by_layout = dict(zip(distinct, map(_layout, results), strict=True))
    return [strided(*by_layout[layout]) for layout in layouts]


@static_rule(
    aten._foreach_addcmul.Tensor, aten._foreach_addcmul_.Tensor, aten._foreach_addcdiv.Tensor,
    aten._foreach_addcdiv_.Tensor,
)  # fmt: skip
def with_tensor_of_scalars(call: Call, tensors: list[Tensor], first: Any, second: Any, scalars: Tensor) -> Any:
    """The kernel reads the tensor of scalars on the host, but only their dtype affects the result's metadata."""
    if call.device_of(scalars).type != "cpu" or scalars.shape != (len(tensors),) or not scalars.is_contiguous():
        raise RuntimeError(f"Expected scalars to be a contiguous 1D tensor of length {len(tensors)} on the CPU")
    numbers = [number_like(scalars)] * len(tensors)
    return call.inner(call.func.overloadpacket.ScalarList, tensors, first, second, numbers)
