"""Where torch keeps the fake kernels of custom ops."""

from collections.abc import Callable
from typing import Any

from torch._C import DispatchKey, DispatchKeySet
from torch._library import custom_ops, simple_registry
from torch._library.fake_impl import set_ctx_getter as set_ctx_getter

from torch_fake._torch.dispatcher import OpOverload


def registered_fake_kernel(func: OpOverload) -> Callable[..., Any] | None:
    definition = custom_ops.OPDEFS.get(func.name())
    if definition is not None and definition._opoverload is func:
        return definition._abstract_fn  # the registry has a wrapper for these, also where the author gave none
    kernel = simple_registry.singleton.find(func.name()).fake_impl.kernel
    return None if kernel is None else kernel.func


def lacks_fake_kernel(func: OpOverload) -> bool:
    """Such an op has a Meta kernel all the same, which only raises."""
    return func.name() in custom_ops.OPDEFS and registered_fake_kernel(func) is None


def run_cuda_kernel(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a kernel that is written in Python with other ops, which then meet the mode."""
    return func.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
