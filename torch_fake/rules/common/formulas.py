"""Rules that say only what an op returns. Its `out=` overloads follow from that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_fake.engine.inference.out_variants import resize_output
from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.operators import Function, rule
from torch_fake.engine.parts.devices import META
from torch_fake.rules.common.toolkit import dtype_name, surely


def formula(*names: str, casts: bool = False, copies: bool = False) -> Callable[[Function], Function]:
    """A rule for all overloads of these aten ops, which must allow for symbolic sizes.

    `casts` if `out=` may have any dtype that the result can be cast to, and `copies` if an `out=` that is resized
    becomes contiguous whatever the result's own layout. The meta device keeps its own kernels.
    """

    def register(function: Function) -> Function:
        def run(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            if call.device == META:
                return NotImplemented
            outs = [kwargs.pop(name) for name in call.op.out_names]
            results = function(call, *args, **kwargs)
            if not outs or results is NotImplemented:
                return results
            keeps_layout = not copies and torch.Tag.generated not in call.op.tags
            for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
                _write(out, result, casts, keeps_layout)
            return tuple(outs) if len(outs) > 1 else outs[0]

        run.__name__, run.__module__ = function.__name__, function.__module__
        rule(*(f"aten.{name}" for name in names))(run)
        return function

    return register


def _write(out: Tensor, result: Tensor | None, casts: bool, keeps_layout: bool) -> None:
    if result is None:
        return
    if out.dtype is not result.dtype and not (casts and torch.can_cast(result.dtype, out.dtype)):
        found = f"dtype {dtype_name(result.dtype)}, but got {dtype_name(out.dtype)}"
        raise RuntimeError(f"Expected out tensor to have {found} instead")
    if out.dim() != result.dim() or not all(surely(a == b) for a, b in zip(out.shape, result.shape, strict=True)):
        resize_output(out, result.shape, result.stride() if keeps_layout else None)
