"""Where training libraries ask the other ranks for the size of their data, or for a vote. They answer as this one."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch.distributed as dist

from torch_fake.engine.diagnostics.frames import user_frame
from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.unknown_numbers import current_assumptions


def _is_asked_by(*functions: str) -> bool:
    assumptions = current_assumptions()
    is_asked = assumptions.under_command and dist.is_initialized() and user_frame().f_code.co_name in functions
    if is_asked:
        assumptions.note("the other ranks have as much data as this one, and decide as it does")
    return is_asked


def _sum_over_ranks(original: Any, strategy: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_asked_by("has_len_all_ranks", "reduce_boolean_decision"):
        return tensor * dist.get_world_size()
    return original(strategy, tensor, *args, **kwargs)


def _adapt_lightning(module: ModuleType) -> None:
    for name in ("DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"):
        if hasattr(module, name):
            replaces(getattr(module, name), "reduce")(_sum_over_ranks)


when_imported("lightning.pytorch.strategies")(_adapt_lightning)
when_imported("pytorch_lightning.strategies")(_adapt_lightning)


@when_imported("accelerate.utils.operations")
def _adapt_accelerate(module: ModuleType) -> None:
    @replaces(module, "gather")
    def gather_shapes(original: Any, tensor: Any) -> Any:
        return tensor.repeat(dist.get_world_size(), 1) if _is_asked_by("_pad_across_processes") else original(tensor)
