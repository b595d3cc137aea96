"""Accelerate: the other ranks' batches are as long as this one's, and its launcher finds the GPUs that it asks for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from torch_fake.integrations.common.other_ranks import is_asked_by
from torch_fake.integrations.distributed.launch import ask_for_gpus
from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support

SUPPORT = Support("accelerate", oldest="1.12", tested="1.16")


@patch(
    "accelerate.utils.operations", "gather", scope=Scope.RUN, why="padding needs the sizes of the other ranks' tensors"
)
def _gather_shapes(original: Any, tensor: Any) -> Any:
    return tensor.repeat(dist.get_world_size(), 1) if is_asked_by("_pad_across_processes") else original(tensor)


@patch(
    "accelerate.commands.launch", "_validate_launch_command", scope=Scope.RUN,
    why="on a machine with one GPU, --num_processes alone starts a single process",
)  # fmt: skip
def _find_gpus(original: Any, options: Any) -> Any:
    if options.num_processes and not options.cpu:
        ask_for_gpus(options.num_processes)
    return original(options)
