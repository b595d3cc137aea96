"""The foreach family and the fused optimizers, which take many tensors in each launch."""

from __future__ import annotations

import math
from dataclasses import replace

from torch_fake.costs.calls import OpCall
from torch_fake.costs.records import Cost, aten, define
from torch_fake.costs.scratch import FLOAT, Scratch
from torch_fake.costs.sizes import ceil_div
from torch_fake.costs.speeds import Speeds

# One multi_tensor_apply launch takes this many tensors of each list, and 320 chunks of 65,536 elements.
_TENSORS_PER_LAUNCH = 64
_ELEMENTS_PER_LAUNCH = 320 * 65536
_FOREACH_CHUNK = 65536


def foreach_time(call: OpCall, gpu: Speeds) -> float:
    lists = max(call.inputs, call.outputs, key=len)
    depth = ceil_div(len(lists), len(call.outputs))
    elements = sum(spec.numel for spec in lists) // depth
    launches = max(ceil_div(len(call.outputs), _TENSORS_PER_LAUNCH), ceil_div(elements, _ELEMENTS_PER_LAUNCH))
    latency = gpu.launch + gpu.constants.unvectorized_latency_us * 1e-6
    return launches * latency + gpu.memory_time(call.bytes_read + call.bytes_written)


def reduction_scratch(call: OpCall, memory: Scratch) -> None:
    tensors = call["self"]
    chunks = max(math.ceil(tensor.numel / _FOREACH_CHUNK) for tensor in tensors)
    memory.take(len(tensors) * chunks * max(tensors[0].itemsize, FLOAT))
    memory.outputs()


_FOREACH = Cost("foreach", seconds=foreach_time)

define(lambda op: op.is_foreach, _FOREACH)
define(aten("_fused_adam _fused_adamw _fused_sgd _fused_adagrad _amp_foreach_non_finite_check_and_unscale"), _FOREACH)
define(aten("_foreach_norm _foreach_max"), replace(_FOREACH, scratch=reduction_scratch))
