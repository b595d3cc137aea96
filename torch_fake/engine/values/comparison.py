"""Comparing a fake result's metadata with the real one's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.tensors import raw_storage
from torch_fake.engine.arguments import Args, Kwargs, tensors_in
from torch_fake.engine.diagnostics.errors import MetadataMismatchError, describe_call, explain
from torch_fake.engine.parts.metadata import hint_of

# These follow the device, so they say nothing where the real op ran on another.
_BY_DEVICE = {"device", "stride", "storage_offset"}


def _fields(tensor: Tensor, owners: dict[int, str], name: str) -> Iterator[tuple[str, Any]]:
    shape = tuple(map(hint_of, tensor.shape))
    yield from {"shape": shape, "dtype": tensor.dtype, "device": tensor.device, "layout": tensor.layout}.items()
    if tensor.layout == torch.strided and 0 not in shape:
        steps = zip(shape, tensor.stride(), strict=True)
        yield "stride", tuple(None if size == 1 else hint_of(step) for size, step in steps)
        yield "storage_offset", hint_of(tensor.storage_offset())
        yield "aliasing", owners.setdefault(raw_storage(tensor)._cdata, name)
        yield from {"conj": tensor.is_conj(), "neg": tensor.is_neg()}.items()


def _facts(inputs: list[Tensor], result: Any) -> dict[tuple[str, str], Any]:
    dense = [(index, tensor) for index, tensor in enumerate(inputs) if tensor.layout == torch.strided]
    owners = {raw_storage(tensor)._cdata: f"input {index}" for index, tensor in reversed(dense)}
    outputs = tensors_in([result])
    facts: dict[tuple[str, str], Any] = {("the result", "number of tensors"): len(outputs)}
    for index, output in enumerate(outputs):
        name = f"output {index}"
        facts |= {(name, field): value for field, value in _fields(output, owners, name)}
    return facts


def require_match(
    func: Any, args: Args, kwargs: Kwargs, fake: Any, real_inputs: list[Tensor], real: Any, same_device: bool = True
) -> None:
    """`args` and `kwargs` hold the fake inputs."""
    expected, found = _facts(real_inputs, real), _facts(tensors_in(args, kwargs), fake)
    for (name, field), value in expected.items():
        if found.get((name, field)) != value and (same_device or field not in _BY_DEVICE):
            problem = f"{func} gives {name} the {field} {value} for real, but {found.get((name, field))} when fake."
            remedy = "Correct the op's fake kernel, or give it a rule with @torch_fake.register_rule(op)."
            raise MetadataMismatchError(explain(problem, describe_call(func, args, kwargs), remedy))
