"""Private helpers that rules use to work out shapes and layouts."""

from typing import Any

import torch
from torch._prims_common import is_contiguous_for_memory_format_or_false as is_contiguous_for_memory_format_or_false
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.distributions import Distribution

_C: Any = torch._C

# Adds a guard, or a run-time assertion if the condition depends on data.
check_symbolic_with = torch._check_with
validate_sample = Distribution._validate_sample


def is_accumulating_gradient() -> bool:
    return isinstance(_C._current_autograd_node(), _C._functions.AccumulateGrad)
