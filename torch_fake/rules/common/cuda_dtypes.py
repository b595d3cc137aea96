"""Where CUDA's kernels take other dtypes than the CPU's. From torch's tests and source, not checked on a GPU."""

from collections.abc import Sequence

import torch

from torch_fake.engine.operators import Operator
from torch_fake.rules.common.toolkit import FULL_COMPLEX, HALF_FLOATS, INTEGERS, require_kernel

_TAKES_COMPLEX_HALF = (
    "acos", "acosh", "angle", "asin", "asinh", "atan", "atanh", "cos", "cosh", "div", "exp", "lerp", "log", "logaddexp",
    "pow", "prod", "rsqrt", "sigmoid", "sigmoid_backward", "sin", "sinh", "sqrt", "sum", "tan", "tanh", "tanh_backward",
)  # fmt: skip
# For each, a substitute dtype on the CPU.
_ONLY_ON_CUDA: dict[str, dict[torch.dtype, torch.dtype]] = {
    **{family: {torch.complex32: torch.complex64} for family in _TAKES_COMPLEX_HALF},
    "abs": {torch.bool: torch.uint8},
    "round": {torch.float16: torch.float32},
    "polygamma": {torch.float16: torch.float32},
    "_standard_gamma": dict.fromkeys(HALF_FLOATS, torch.float32),
    "histc": dict.fromkeys(INTEGERS, torch.float64),
    "nansum": {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64},
    "trace": {torch.bool: torch.uint8, torch.complex32: torch.complex64},
}
_ONLY_ON_CPU: dict[str, frozenset[torch.dtype]] = {
    **dict.fromkeys(("igamma", "igammac", "angle", "histc"), HALF_FLOATS),
    "native_dropout_backward": INTEGERS | FULL_COMPLEX | {torch.bool},
}
# On CUDA these read their scalars as float32, so one that half precision cannot hold is no error.
_WIDE_SCALARS = {
    "add", "sub", "rsub", "clamp", "clamp_min", "clamp_max", "hardtanh", "hardtanh_backward", "lerp", "addcmul",
    "addcdiv", "elu", "leaky_relu", "softplus", "logit",
}  # fmt: skip


def widening_for_cuda(op: Operator, given: Sequence[torch.dtype], refusal: Exception) -> dict[torch.dtype, torch.dtype]:
    """Dtypes to ask the CPU about instead, where CUDA would not share its refusal."""
    if "without overflow" in str(refusal):
        wider = dict.fromkeys(HALF_FLOATS, torch.float32) if op.family in _WIDE_SCALARS else {}
    else:
        wider = _ONLY_ON_CUDA.get(op.family, {})
    wider = {dtype: wider[dtype] for dtype in given if dtype in wider}
    # The results that are real follow their complex inputs.
    return wider | {torch.float16: torch.float32} if wider.get(torch.complex32) is torch.complex64 else wider


def require_cuda_kernel(op: Operator, results: Sequence[torch.dtype]) -> None:
    if op.family in _ONLY_ON_CPU and results[0] in _ONLY_ON_CPU[op.family]:
        require_kernel(f"{op.family}_cuda", results[0], ())
