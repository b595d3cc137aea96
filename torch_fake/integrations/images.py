"""torchvision's operators whose sizes depend on data. Its codecs are part of loading data, so they really run."""

from typing import Any

import torch

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.engine.arguments import map_tensors
from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.operators import Operator, handler
from torch_fake.engine.parts.devices import CPU
from torch_fake.engine.parts.values import known_value
from torch_fake.engine.tensors.creation import known_fake, unknown_fake
from torch_fake.engine.tensors.host_reads import require_value
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.symbolic.unbacked import unknown_size


def _is_codec(op: Operator) -> bool:
    return op.func.namespace == "image" and not op.name.endswith("_cuda")


@handler(_is_codec, reason="decodes an image")
def run_codec(call: Call, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(require_value, (args, kwargs))
    with real_kernels(), DisableTorchFunction():
        result = call.func(*args, **kwargs)
    return map_tensors(lambda real: known_fake(call.engine, call.op.origin, real, CPU), result)


def _is_suppression(op: Operator) -> bool:
    return (op.func.namespace, op.name) == ("torchvision", "nms")


@handler(_is_suppression, reason="size depends on data")
def suppress_boxes(call: Call, boxes: FakeTensor, scores: FakeTensor, threshold: float) -> FakeTensor:
    """Unlike torchvision's own fake kernel, this reads known boxes, and never keeps more than it is given."""
    if boxes.dim() != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise RuntimeError("nms takes boxes of shape [N, 4] and scores of shape [N]")
    real_boxes, real_scores, count = known_value(boxes), known_value(scores), boxes.shape[0]
    if real_boxes is None or real_scores is None:
        kept = unknown_size(call, min(count, 1) if type(count) is int else 0, count, boxes)
        return unknown_fake(call.engine, call.op.origin, (kept,), torch.int64, call.device)
    dtype = torch.promote_types(boxes.dtype, torch.float32)  # only CUDA takes halves
    with real_kernels(), DisableTorchFunction():
        result = call.func(real_boxes.to(dtype), real_scores.to(dtype), threshold)
    return known_fake(call.engine, call.op.origin, result, call.device)
