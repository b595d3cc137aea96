"""The kernels behind `torch.distributions` that have no meta kernel."""

from typing import Any

from torch import Tensor

from torch_fake.engine.inference.outcomes import Call
from torch_fake.rules.common.formulas import formula
from torch_fake.rules.common.toolkit import (
    FLOATS,
    FULL_FLOATS,
    empty,
    require_dtype,
    require_expandable,
    require_kernel,
)


@formula("_sample_dirichlet", "_dirichlet_grad", "_standard_gamma_grad", "binomial")
def one_for_each_parameter(call: Call, first: Tensor, *rest: Any, **generator: Any) -> Tensor:
    takes_halves = call.on_cuda and call.op.family != "_dirichlet_grad"
    require_kernel(call.op.family, first.dtype, FLOATS if takes_halves else FULL_FLOATS)
    for other in rest:
        if isinstance(other, Tensor):
            require_dtype(first.dtype, other)
            require_expandable(other.shape, first.shape)
    return empty(first.shape, first.dtype)
