"""Eager's rules for mixing devices: where a call runs, or why it cannot."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_fake._torch.dispatcher import has_kernel
from torch_fake.engine.arguments import tensors_in
from torch_fake.engine.parts.devices import CPU, META

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine
    from torch_fake.engine.operators import Operator

# Arguments that may be on the CPU whichever device the op runs on.
_HOST_ARGUMENTS = {
    **dict.fromkeys(("index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl"), ("indices",)),
    **dict.fromkeys(("_ctc_loss", "_ctc_loss_backward"), ("targets", "input_lengths", "target_lengths")),
    **dict.fromkeys(("_foreach_addcmul", "_foreach_addcdiv"), ("scalars",)),
    "_efficient_attention_backward": ("philox_seed", "philox_offset"),
    "_cudnn_ctc_loss": ("targets", "input_lengths", "target_lengths"),
    "_pack_padded_sequence": ("lengths",),
    "bernoulli": ("p",),
}  # fmt: skip
# Only the first argument decides; the others may be anywhere.
_CROSS_DEVICE = {
    "copy", "_foreach_copy", "resize_as", "is_same_size", "is_set_to", "_new_zeros_with_same_feature_meta", "fill",
    "slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "randint_like",
}  # fmt: skip
# Arguments that may be on any device if they are 0-dim, because their value is read or moved.
_READ_SCALARS = {
    **dict.fromkeys(("index_put", "_unsafe_index_put", "_index_put_impl"), "values"),
    "index_fill": "value",
}
# The arguments of a CUDA kernel that may be 0-dim CPU tensors. Unless listed here, that is one input of a binary
# elementwise op and none of any other op's. Ops with no CPU kernel are given the benefit of the doubt.
_HOST_SCALARS = {
    **dict.fromkeys(("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"), ("lr",)),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "binomial"), ("self", "target", "prob")),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "addcdiv", "complex", "polar", "stack", "embedding"), ()),
    **dict.fromkeys(("gcd", "lcm", "igamma", "igammac", "logaddexp", "logaddexp2", "nextafter", "index_fill"), ()),
    "where": ("condition", "self", "other"),
    "masked_fill": ("value",),
    "addcmul": ("tensor2",),
    "lerp": ("weight",),
}


def place(engine: Engine, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    """The device of the call's kernel and, unless a rule says otherwise, of its outputs."""
    inputs = tensors_in(args, kwargs)
    devices = {tensor.device for tensor in inputs}
    if op.takes_device and kwargs.get("device") is not None:
        device = engine.resolve_device(kwargs["device"])
    elif len(devices) < 2:
        return devices.pop() if devices else CPU
    elif op.family in _CROSS_DEVICE or op.func.namespace not in ("aten", "prims"):
        device = inputs[0].device
    elif op.family in ("embedding", "_embedding_bag") and inputs[0].device == META:
        return META  # meta kernels check no devices, and programs look up real indices in a table on meta
    else:
        return _common_device(op, args, kwargs)
    if op.family in ("copy", "_to_copy") and META in devices and device != META:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    return device


def _common_device(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    named = op.named(args, kwargs)
    if op.is_foreach:
        lists = [value for value in named.values() if isinstance(value, list) and tensors_in([value])]
        for group in zip(*lists, strict=False):
            _require_one_device([t.device for i, t in enumerate(group) if t.dim() or t.device != CPU or not i])
        return lists[0][0].device
    on_host, scalars = _HOST_ARGUMENTS.get(op.family, ()), _host_scalars(op, named)

    def is_free(name: str, tensor: Tensor) -> bool:
        if tensor.device == CPU and name in on_host:
            return True
        may_be_scalar = name == _READ_SCALARS.get(op.family) or (tensor.device == CPU and name in scalars)
        return may_be_scalar and not tensor.dim() and name not in op.written_names

    binding = [t.device for name, value in named.items() for t in tensors_in([value]) if not is_free(name, t)]
    _require_one_device(binding)
    return binding[0]


def _host_scalars(op: Operator, named: dict[str, Any]) -> Collection[str]:
    inputs = [name for name, value in named.items() if name not in op.out_names and tensors_in([value])]
    if any(tensor.device == META for tensor in tensors_in(named.values())):
        return inputs
    if op.family in _HOST_SCALARS:
        return _HOST_SCALARS[op.family]
    if op.is_pointwise:
        on_cpu = [name for name in inputs if named[name].device == CPU]
        return on_cpu[:1] if len(inputs) == 2 and not op.name.endswith("_backward") else ()
    return () if has_kernel(op.func, "CPU") else inputs


def _require_one_device(devices: list[torch.device]) -> None:
    other = next((device for device in devices if device != devices[0]), None)
    if other is not None:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {devices[0]} and {other}!"
        )
