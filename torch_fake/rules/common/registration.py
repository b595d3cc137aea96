"""Registering rules for the CPU and CUDA. On the meta device, torch's meta kernels are the truth."""

from collections.abc import Callable
from typing import Any

from torch_fake._torch.dispatcher import has_kernel
from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.operators import Function, Operator, rule
from torch_fake.engine.parts.devices import META


def eager_rule(*targets: Any) -> Callable[[Function], Function]:
    """A rule that allows for symbolic sizes."""
    return _registrar(targets, lambda call: call.device != META)


def static_rule(*targets: Any) -> Callable[[Function], Function]:
    """A rule that needs sizes to be plain numbers."""
    return _registrar(targets, lambda call: call.is_concrete)


def kernels_of(*families: str) -> Callable[[Operator], bool]:
    """Targets every overload of these families, in place and `out=` too, that is not written in other ops."""
    return lambda op: op.family in families and has_kernel(op.func, "CPU")


def _registrar(targets: tuple[Any, ...], applies: Callable[[Call], bool]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def guarded(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            return function(call, *args, **kwargs) if applies(call) else NotImplemented

        guarded.__name__, guarded.__module__ = function.__name__, function.__module__
        rule(*targets)(guarded)
        return function

    return register
