"""Errors for kernels that bypass the dispatcher. They would read memory that is not there, and crash."""

from __future__ import annotations

from typing import Any

from torch_fake.engine.diagnostics.errors import (
    UnsupportedOperatorException,
    describe_call,
    explain,
)

REMEDY = (
    "Wrap it in torch.library.custom_op and give it a register_fake that makes its outputs, "
    "or choose the plain PyTorch implementation for this run."
)


def refusal(kind: str, name: str, args: Any, kwargs: dict[str, Any]) -> UnsupportedOperatorException:
    problem = f"the {kind} {name} needs real memory, which fake tensors do not have."
    return UnsupportedOperatorException(explain(problem, describe_call(name, args, kwargs), REMEDY))


class _NoBuild(UnsupportedOperatorException, FileNotFoundError):
    """Libraries take the second class to mean that no build suits the machine, and use plain PyTorch."""

    loses_work = False


def refuse_hub_kernel(original: Any, *args: Any, **kwargs: Any) -> Any:
    problem = "kernels from the Hugging Face Hub need a real GPU and real memory."
    remedy = 'Choose the plain PyTorch implementation for this run, such as attn_implementation="sdpa".'
    raise _NoBuild(explain(problem, describe_call("get_kernel", args, kwargs), remedy))
