"""In a mode, compilers leave code as it is, since kernels need real memory. Only the user's own backend is called."""

from __future__ import annotations

import copy
import functools
from types import FunctionType
from typing import Any

import torch

from torch_fake._torch.upstream import torch_is_tracing, users_backend
from torch_fake.engine.diagnostics.assumptions import UNCOMPILED
from torch_fake.engine.unknown_numbers import current_assumptions
from torch_fake.patching import Scope, patch

# For functions of torch whose eager memory is far from what they take compiled.
FUSED: dict[Any, Any] = {}


@patch(torch, "compile", why="compiled kernels need real memory")
def _compile(original: Any, model: Any = None, **options: Any) -> Any:
    if torch_is_tracing():  # as for the branches of `torch.cond` under `torch.export`
        return original(model, **options)
    if model is None:
        return functools.partial(_compile, original, **options)
    if options.get("disable"):
        return model
    if (backend := users_backend(options.get("backend"))) is not None and not current_assumptions().under_command:
        return _compile_for_backend(model, backend, options)
    if isinstance(model, FunctionType) and model in FUSED:
        return FUSED[model]
    current_assumptions().note(f"torch.compile {UNCOMPILED}")
    # A module keeps the wrapper that programs count on, with `_orig_mod` in the names of its parameters.
    return torch.compiler.disable(model) if isinstance(model, torch.nn.Module) else model


def _compile_for_backend(model: Any, backend: Any, options: dict[str, Any]) -> Any:
    """The backend gets the graphs of `torch_fake.compile`, and `mode=` and `options=` as torch passes them."""
    from torch_fake.compiler.jit.compiling import compile  # loads sympy

    passed_on = {name: options[name] for name in ("mode", "options") if options.get(name) not in (None, "default", {})}
    known = {
        name: options[name] for name in ("dynamic", "fullgraph", "recompile_limit") if options.get(name) is not None
    }
    return compile(model, backend=functools.partial(backend, **passed_on) if passed_on else backend, **known)


@patch("torch._dynamo.eval_frame", "_callback_from_stance", why="Dynamo would compile what was wrapped before the mode")
def _without_dynamo(original: Any, callback: Any) -> Any:
    if callback is None or torch_is_tracing():
        return original(callback)
    current_assumptions().note(f"torch.compile {UNCOMPILED}")
    return None


@patch(
    "torch._dynamo.eval_frame:OptimizedModule", "__call__",
    why="it would warn about global hooks, which are the memory report's and not the program's",
)  # fmt: skip
def _call_without_warning(original: Any, wrapper: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return torch.nn.Module.__call__(wrapper, *args, **kwargs)


@patch(
    torch.jit, "script", "trace", scope=Scope.RUN,
    if_absent="skip",  # torch 2.13 has them, and 2.16 does not
    why="TorchScript's interpreter asks C++ for devices, and would not see the virtual GPU",
)  # fmt: skip
def _script(original: Any, obj: Any = None, *args: Any, **kwargs: Any) -> Any:
    assumptions = current_assumptions()
    if not assumptions.under_command or obj is None:
        return original(*([] if obj is None else [obj]), *args, **kwargs)
    assumptions.note(f"torch.jit.{original.__name__} {UNCOMPILED}")
    if not isinstance(obj, torch.nn.Module):
        return obj
    twin = copy.copy(obj)
    vars(twin)["save"] = functools.partial(_save_weights, obj)
    return twin


def _save_weights(module: torch.nn.Module, f: Any, **options: Any) -> None:
    torch.save(module.state_dict(), f)
