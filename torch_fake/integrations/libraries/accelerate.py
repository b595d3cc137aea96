"""Accelerate: the other ranks' batches are as long as this one's."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from torch_fake.integrations.common.other_ranks import is_asked_by
from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support

SUPPORT = Support("accelerate", oldest="1.12", tested="1.16")


@patch(
    "accelerate.utils.operations", "gather", scope=Scope.RUN, why="padding needs the sizes of the other ranks' tensors"
)
def _gather_shapes(original: Any, tensor: Any) -> Any:
    return tensor.repeat(dist.get_world_size(), 1) if is_asked_by("_pad_across_processes") else original(tensor)
