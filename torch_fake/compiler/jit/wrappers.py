"""What `compile` returns. Called from another compiled frame, this code is watched like the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_fake.compiler.cache import Frame
from torch_fake.compiler.graph.current import is_tracing


def compiled_function(function: Callable[..., Any], frame: Frame) -> Callable[..., Any]:
    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_tracing() else frame.call(function, args, kwargs)

    return compiled


class CompiledModule(Module):
    """Holds the module as `_orig_mod`, as `torch.compile` does, and passes attributes through."""

    _orig_mod: Module
    _frame: Frame

    def __init__(self, module: Module, frame: Frame) -> None:
        super().__init__()
        self._modules["_orig_mod"] = module
        vars(self).update(_frame=frame, training=module.training)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Past `_compiled_call_impl`: this module is compiled already.
        return self._call_impl(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._modules["_orig_mod"]
        return module(*args, **kwargs) if is_tracing() else self._frame.call(module, args, kwargs)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        module = vars(self)["_modules"]["_orig_mod"]
        return module if name == "_orig_mod" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            object.__setattr__(self, name, value)
        if name == "training" or name not in vars(self):
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __reduce__(self) -> Any:
        """A copy starts with no graphs."""
        return _compile_again, (self._orig_mod, self._frame.options)


def _compile_again(module: Module, options: Any) -> CompiledModule:
    return CompiledModule(module, Frame(options))
