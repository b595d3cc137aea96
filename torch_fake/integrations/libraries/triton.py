"""Triton: a launch is refused, with an error that names the kernel."""

from __future__ import annotations

import functools
from typing import Any

from torch_fake.integrations.common.native_kernels import refusal
from torch_fake.patching import patch
from torch_fake.patching.versions import Support

SUPPORT = Support("triton", oldest="3.6", tested="3.9")
REWRITE = False  # it compiles its own functions

_WHY = "a Triton kernel would read a fake's memory"


@patch("triton.runtime.jit:JITFunction", "run", why=_WHY)
@patch("triton.runtime.autotuner:Autotuner", "run", why=_WHY)
@patch("triton.runtime.interpreter:InterpretedFunction", "run", why=_WHY)
def _refuse_launch(original: Any, kernel: Any, *args: Any, grid: Any = None, warmup: Any = None, **kwargs: Any) -> Any:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    raise refusal("Triton kernel", kernel.__name__, args, kwargs)


@patch("triton.runtime.jit:KernelInterface", "__getitem__", why=_WHY)
def _with_grid(original: Any, kernel: Any, grid: Any) -> Any:
    """`kernel[grid](...)`, so that the error names the caller's line."""
    return functools.partial(_refuse_launch, None, kernel)
