"""Kernels that bypass the dispatcher would read memory that is not there. They get an error instead of a crash."""

from __future__ import annotations

import functools
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch_fake.engine.arguments import tensors_in
from torch_fake.engine.diagnostics.errors import UnsupportedOperatorException, describe_call, explain
from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.queries import is_fake
from torch_fake.engine.unknown_numbers import current_assumptions

_CHOOSES_ATTENTION = "_check_and_adjust_attn_implementation"
_REMEDY = (
    "Wrap it in torch.library.custom_op and give it a register_fake that makes its outputs, "
    "or choose the plain PyTorch implementation for this run."
)


def _refusal(kind: str, name: str, args: Any, kwargs: dict[str, Any]) -> UnsupportedOperatorException:
    problem = f"the {kind} {name} needs real memory, which fake tensors do not have."
    return UnsupportedOperatorException(explain(problem, describe_call(name, args, kwargs), _REMEDY))


def _refuse_launch(original: Any, kernel: Any, *args: Any, grid: Any = None, warmup: Any = None, **kwargs: Any) -> Any:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    raise _refusal("Triton kernel", kernel.__name__, args, kwargs)


@when_imported("triton.runtime.jit")
@when_imported("triton.runtime.autotuner")
@when_imported("triton.runtime.interpreter")
def _adapt_triton(module: ModuleType) -> None:
    if module.__name__.endswith(".jit"):  # `kernel[grid](...)`, so that the error names the caller's line
        replaces(module.KernelInterface, "__getitem__")(
            lambda _, kernel, grid: functools.partial(_refuse_launch, None, kernel)
        )
    for name in ("JITFunction", "Autotuner", "InterpretedFunction"):
        if getattr(getattr(module, name, None), "__module__", None) == module.__name__:
            replaces(getattr(module, name), "run")(_refuse_launch)


def _refusing_fakes(name: str, function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(map(is_fake, tensors_in(args, kwargs))):
            raise _refusal("extension function", name, args, kwargs)
        return function(*args, **kwargs)

    return call


def guard_extension(module: ModuleType) -> None:
    """pybind11 writes each function's signature into its docstring, which tells those that take tensors."""
    for name, member in list(vars(module).items()):
        signature = (
            member.__doc__.partition(") ->")[0] if isinstance(member, BuiltinFunctionType) and member.__doc__ else ""
        )
        if signature.startswith(f"{name}(") and ("torch.Tensor" in signature or "at::Tensor" in signature):
            setattr(module, name, _refusing_fakes(f"{module.__name__}.{name}", member))
        elif isinstance(member, ModuleType) and member.__name__.startswith(f"{module.__name__}."):
            guard_extension(member)


@replaces(ExtensionFileLoader, "exec_module")
def _load_extension(original: Any, loader: ExtensionFileLoader, module: ModuleType) -> None:
    original(loader, module)
    guard_extension(module)


@when_imported("torch.utils.cpp_extension")
def _adapt_builds(module: ModuleType) -> None:
    @replaces(module, "_jit_compile")
    def build(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        files = [str(source) for source in (sources if isinstance(sources, (list, tuple)) else [sources])]
        if any(file.endswith((".cu", ".cuh")) for file in files):
            problem = f"the CUDA extension {name} needs a real GPU and real memory."
            raise UnsupportedOperatorException(explain(problem, ", ".join(files), _REMEDY))
        return original(name, sources, *args, **kwargs)


class _NoBuild(UnsupportedOperatorException, FileNotFoundError):
    """Libraries take the second class to mean that no build suits the machine, and use plain PyTorch."""

    loses_work = False


@when_imported("kernels")
@when_imported("transformers.integrations.hub_kernels")
def _adapt_hub_kernels(module: ModuleType) -> None:
    @replaces(module, "get_kernel")
    def get_kernel(original: Any, *args: Any, **kwargs: Any) -> Any:
        problem = "kernels from the Hugging Face Hub need a real GPU and real memory."
        remedy = 'Choose the plain PyTorch implementation for this run, such as attn_implementation="sdpa".'
        raise _NoBuild(explain(problem, describe_call("get_kernel", args, kwargs), remedy))


@when_imported("transformers.modeling_utils")
def _adapt_attention_choice(module: ModuleType) -> None:
    def choose(original: Any, model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        """The flash-attn package is a CUDA extension. torch has the same kernel, but needs a mask for padding."""
        assumptions = current_assumptions()
        if assumptions.under_command and (attn_implementation or "").startswith("flash_attention_"):
            assumptions.note(f"sdpa stands for {attn_implementation}")
            attn_implementation = "sdpa"
        return original(model, attn_implementation, *args, **kwargs)

    if hasattr(module.PreTrainedModel, _CHOOSES_ATTENTION):
        replaces(module.PreTrainedModel, _CHOOSES_ATTENTION)(choose)
