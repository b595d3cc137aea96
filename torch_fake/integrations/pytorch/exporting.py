"""torch's own tracers make fakes of their own, and autograd aborts the process on one that claims a missing GPU."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from torch_fake._torch.cuda import READ_BY_TRACERS
from torch_fake.engine.diagnostics.errors import UnsupportedFakeTensorException, describe, explain
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import current_assumptions
from torch_fake.patching import Scope, patch


def _unless_traced(tensor: FakeTensor) -> Any:
    is_read_by_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
    if is_read_by_torch and tensor.is_cuda and tensor.requires_grad:
        problem = "torch.export and torch's other tracers cannot take a tensor of the virtual GPU that needs gradients."
        remedy = "Use torch_fake.trace, or end the run before this line with --steps."
        raise UnsupportedFakeTensorException(explain(problem, describe(tensor), remedy))
    return getattr(Tensor, READ_BY_TRACERS).__get__(tensor)


# The fake itself refuses, so that this also holds after its mode has exited.
setattr(FakeTensor, READ_BY_TRACERS, property(_unless_traced))


@patch("torch.onnx", "export", scope=Scope.RUN, why="scripts often end with it, and there are no weights to write")
def _skip_export(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not current_assumptions().under_command:  # the script has left the run's mode
        return original(*args, **kwargs)
    return current_assumptions().note("nothing needs torch.onnx.export, which was skipped")
