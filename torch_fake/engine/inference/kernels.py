"""What answers for an operator that has no rule.

First comes eager's own C++, as far as it needs no data, with the ops that it calls answered by their rules. Then come
the meta kernel or a decomposition, and last the fallback.
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any

from torch_fake._torch.custom_ops import lacks_fake_kernel
from torch_fake._torch.decompositions import decomposition_table, enable_python_dispatcher
from torch_fake._torch.dispatcher import OpOverload, has_kernel
from torch_fake._torch.structured import Interceptor, composite_key, has_python_meta_kernel, is_structured
from torch_fake.engine.arguments import Args, Kwargs, tensors_in
from torch_fake.engine.inference.fallback import depends_on_data, run_fallback
from torch_fake.engine.inference.out_variants import functional_overload, run_through_functional
from torch_fake.engine.operators import Operator, operator_for
from torch_fake.engine.parts.devices import META

if TYPE_CHECKING:
    from torch_fake.engine.inference.outcomes import Call

_SIGNS_OF_NO_SUPPORT = ("meta tensor", "'meta' backend", "no fake impl", "_overrideable")
_NAMES_META = re.compile(r"\bmeta\b", re.IGNORECASE)
_ALLOCATORS = {"empty", "empty_strided", "resize_"}


class _NoAnswer(NotImplementedError):
    """An op that a kernel calls needs data, so the outer op has to try its next kernel."""


def has_meta_kernel(op: Operator) -> bool:
    # Outside aten, a kernel for all backends is the real implementation and may read data.
    generic = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional") if op.is_aten else ()
    return has_kernel(op.func, "Meta", "CompositeImplicitAutograd", *generic) and not lacks_fake_kernel(op.func)


def run_kernel(call: Call, args: Args, kwargs: Kwargs) -> Any:
    if _only_arranges_memory(call.op) and not call.is_symbolic:
        return call.func(*args, **kwargs)
    for run in (_run_eager_code, _run_functional, _run_meta_kernel):
        try:
            result = run(call, args, kwargs)
        except RuntimeError as error:
            if not _lacks_meta_support(error):
                raise
        else:
            if result is not NotImplemented:
                return result
    if call.outer is not None:
        raise _NoAnswer(f"{call.func} has no meta kernel")
    return run_fallback(call, args, kwargs)


def _lacks_meta_support(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, _NoAnswer) or any(sign in text for sign in _SIGNS_OF_NO_SUPPORT)


@functools.lru_cache(maxsize=4096)
def _only_arranges_memory(op: Operator) -> bool:
    """For these, the meta device runs the same C++ as any other."""
    arranges = op.is_view or op.name in _ALLOCATORS or (op.changes_only_metadata and composite_key(op.func) is None)
    return op.is_aten and arranges and not op.is_composite and has_meta_kernel(op)


@functools.lru_cache(maxsize=4096)
def _eager_key(op: Operator) -> Any:
    meta_kernel_is_eagers = is_structured(op.func) and not has_python_meta_kernel(op.func)
    return composite_key(op.func) if op.is_aten and not meta_kernel_is_eagers else None


def _run_eager_code(call: Call, args: Args, kwargs: Kwargs) -> Any:
    key = _eager_key(call.op)
    if key is None or not call.is_concrete:
        return NotImplemented
    try:
        return Interceptor(functools.partial(_answer_inner, call)).run(call.func._op_dk, key, *args, **kwargs)
    except RuntimeError as error:
        if _NAMES_META.search(str(error)):  # it objects to the stand-ins
            return NotImplemented
        raise


def _answer_inner(call: Call, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    op = operator_for(func)
    if op.name in _ALLOCATORS:
        return func(*args, **kwargs)
    if op.out_names and op.family == call.op.family and is_structured(call.func):
        outs = tuple([kwargs[name] for name in op.out_names])  # all that is left is to compute them
        return outs[0] if len(outs) == 1 else outs
    if kwargs.get("device") != META and not any(tensor.is_meta for tensor in tensors_in(args, kwargs)):
        return func(*args, **kwargs)  # the kernel's own scratch numbers
    if depends_on_data(op) and op.family != "index":
        raise _NoAnswer(f"{func} depends on data")
    return call.inner(func, *args, **kwargs)


def _run_functional(call: Call, args: Args, kwargs: Kwargs) -> Any:
    functional = call.op.out_names and call.op.is_aten and functional_overload(call.func)
    if not functional or call.device == META or call.is_inside(functional):
        return NotImplemented
    return run_through_functional(call, functional, args, kwargs)


def _run_meta_kernel(call: Call, args: Args, kwargs: Kwargs) -> Any:
    kernel = call.func if has_meta_kernel(call.op) else decomposition_table.get(call.func)
    if kernel is None:
        return NotImplemented
    if not call.is_symbolic:
        return kernel(*args, **kwargs)
    with enable_python_dispatcher():  # many C++ meta kernels need concrete sizes
        return kernel(*args, **kwargs)
