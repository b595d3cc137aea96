"""Where training libraries ask the other ranks for the size of their data, or for a vote. They answer as this one."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from torch_fake.engine.diagnostics.frames import user_frame
from torch_fake.engine.unknown_numbers import (
    current_assumptions,
)
from torch_fake.patching import Scope, patch


def is_asked_by(*functions: str) -> bool:
    assumptions = current_assumptions()
    is_asked = assumptions.under_command and dist.is_initialized() and user_frame().f_code.co_name in functions
    if is_asked:
        assumptions.note("the other ranks have as much data as this one, and decide as it does")
    return is_asked


def _sum_over_ranks(original: Any, strategy: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if is_asked_by("has_len_all_ranks", "reduce_boolean_decision"):
        return tensor * dist.get_world_size()
    return original(strategy, tensor, *args, **kwargs)


def patch_lightning(package: str) -> None:
    for name in ("DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"):
        why = "Lightning branches on a sum over all ranks"
        patch(f"{package}.strategies:{name}", "reduce", scope=Scope.RUN, why=why)(_sum_over_ranks)
