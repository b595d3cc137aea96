"""The last resort: an operator's real kernel, on stand-ins of bounded size."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels, run_cpu_kernel
from torch_fake._torch.structured import Interceptor
from torch_fake._torch.tensors import raw_storage, set_bits, set_geometry
from torch_fake.engine.arguments import Args, Kwargs, map_tensors, tensors_in
from torch_fake.engine.diagnostics.errors import (
    DynamicOutputShapeException,
    FakeTensorError,
    UnsupportedOperatorException,
    describe_call,
    explain,
)
from torch_fake.engine.operators import Operator, operator_for
from torch_fake.engine.parts.devices import CPU, META
from torch_fake.patching.activation import unset_fake_temporarily

if TYPE_CHECKING:
    from torch_fake.engine.inference.outcomes import Call

MAX_FALLBACK_BYTES = 16 << 20  # for all inputs together, and for any one tensor that the kernel makes

_REMEDY = "Give it a rule with @torch_fake.register_rule(op) or torch.library.register_fake."
Fill = Callable[[Tensor], object]


def _scatter_values(tensor: Tensor) -> None:
    """Both signs, repeats and zeros. Integers stay 0 or 1, since they may be indices."""
    steps = torch.arange(tensor.numel())
    tensor.copy_((steps * 7 % 11 - 4) / 3 if tensor.is_floating_point() or tensor.is_complex() else steps % 2)


# aten marks the ops whose sizes depend on data. Other ops have to show the same outputs for different data.
_FILLS: tuple[Fill, ...] = (Tensor.zero_, lambda tensor: tensor.fill_(1), _scatter_values)


def depends_on_data(op: Operator) -> bool:
    return bool(op.tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})


def run_fallback(call: Call, args: Args, kwargs: Kwargs) -> Any:
    stand_ins = tensors_in(args, kwargs)
    _require_safe(call, stand_ins)
    runs, errors = [], []
    with unset_fake_temporarily(), torch.random.fork_rng(devices=[]):
        for fill in _FILLS:
            try:
                runs.append(_run_real(call, fill, args, kwargs))
            except FakeTensorError:
                raise
            except Exception as error:  # these values may be ones that the kernel rejects
                errors.append(error)
    if not runs:
        if "Could not run" in str(errors[0]):
            _refuse(call, "no CPU kernel to fall back on")
        raise errors[0]
    if any(output.is_nested or output.layout != torch.strided for output in tensors_in([runs[0][0]])):
        problem = f"{call.func} gives a strided nested, mkldnn or sparse tensor, which has no fake here."
        remedy = "Keep it dense, or use layout=torch.jagged for a nested tensor."
        raise UnsupportedOperatorException(explain(problem, describe_call(call.func, call.args, call.kwargs), remedy))
    if any(_summary(result) != _summary(runs[0][0]) for result, _ in runs):
        _refuse_data_dependent(call)
    result, reals = runs[0]
    _require_declared_aliasing(call, result, reals)
    if not call.op.is_aten and stand_ins:  # samples that agree are no proof
        call.engine.assumptions.note(f"the sizes that {call.func} gives do not depend on values")
    return _back_to_meta(result, reals, stand_ins)


def _refuse(call: Call, why: str) -> NoReturn:
    problem = f"{call.func} has no rule or meta kernel, and {why}."
    raise UnsupportedOperatorException(explain(problem, describe_call(call.func, call.args, call.kwargs), _REMEDY))


def _refuse_data_dependent(call: Call) -> NoReturn:
    problem = f"the result of {call.func} depends on values that fake tensors do not have."
    raise DynamicOutputShapeException(explain(problem, describe_call(call.func, call.args, call.kwargs), _REMEDY))


def _require_safe(call: Call, stand_ins: list[Tensor]) -> None:
    if depends_on_data(call.op):
        _refuse_data_dependent(call)
    if not call.engine.allow_fallback_kernels:
        _refuse(call, "allow_fallback_kernels=False keeps its real kernel from running")
    if call.is_symbolic:
        _refuse(call, "its real kernel cannot take symbolic sizes")
    if any(isinstance(value, torch.ScriptObject) for value in (*call.args, *call.kwargs.values())):
        _refuse(call, "its real kernel could change the object that it is given")
    nbytes = sum(max(raw_storage(tensor).nbytes(), tensor.nbytes) for tensor in stand_ins)
    if nbytes > MAX_FALLBACK_BYTES:
        _refuse(call, f"its inputs take {nbytes:,} bytes, over the {MAX_FALLBACK_BYTES:,} allowed for a real kernel")


def _metered(call: Call, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Sizes up each op that the real kernel calls before it allocates: small inputs can have huge outputs."""
    nbytes = 0
    with contextlib.suppress(Exception):  # it has no meta kernel either
        twins, options = map_tensors(lambda tensor: torch.empty_like(tensor, device=META), (args, kwargs))
        if operator_for(func).takes_device:
            options["device"] = META
        if not func.is_view:
            nbytes = max(raw_storage(tensor).nbytes() for tensor in tensors_in([func(*twins, **options)]))
    if nbytes > MAX_FALLBACK_BYTES:
        _refuse(call, f"its real kernel asks for {nbytes:,} bytes, over the {MAX_FALLBACK_BYTES:,} allowed")
    return func(*args, **kwargs)


def _run_real(call: Call, fill: Fill, args: Args, kwargs: Kwargs) -> tuple[Any, list[Tensor]]:
    def real_like(stand_in: Tensor) -> Tensor:
        elements = torch.empty(raw_storage(stand_in).nbytes() // stand_in.itemsize, dtype=stand_in.dtype)
        fill(elements)
        return _laid_out_like(stand_in, raw_storage(elements))

    with real_kernels(), DisableTorchFunction():
        args, kwargs = map_tensors(real_like, (args, kwargs))
    if call.op.takes_device:
        kwargs["device"] = CPU
    if kwargs.get("generator") is not None:
        kwargs["generator"] = torch.Generator()
    result = Interceptor(functools.partial(_metered, call)).run(run_cpu_kernel, call.func, args, kwargs)
    return result, tensors_in(args, kwargs)


def _summary(result: Any) -> Any:
    return map_tensors(lambda tensor: (tuple(tensor.shape), tensor.dtype), result)


def _require_declared_aliasing(call: Call, result: Any, reals: list[Tensor]) -> None:
    """Outside aten, a kernel that returns its input's memory against its schema may do so only for some data."""
    if call.op.is_aten or any(output.alias_info for output in call.func._schema.returns):
        return
    inputs = {raw_storage(real)._cdata for real in reals}
    if any(raw_storage(output)._cdata in inputs for output in tensors_in([result])):
        _refuse(call, "its real kernel returns an alias of an input, which its schema does not declare")


def _laid_out_like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    twin = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    set_geometry(twin, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    set_bits(twin, tensor.is_conj(), tensor.is_neg())
    return twin


def _back_to_meta(result: Any, reals: list[Tensor], stand_ins: list[Tensor]) -> Any:
    """Keeps what the real kernel did: which inputs it resized, and which outputs alias what."""
    twins, storages = {}, {}
    for real, stand_in in zip(reals, stand_ins, strict=True):
        twins[id(real)], storages[raw_storage(real)._cdata] = stand_in, raw_storage(stand_in)
        set_geometry(stand_in, raw_storage(stand_in), real.storage_offset(), real.shape, real.stride())

    def convert(real: Tensor) -> Tensor:
        if id(real) in twins:
            return twins[id(real)]
        fresh = torch.UntypedStorage(raw_storage(real).nbytes(), device=META)
        return _laid_out_like(real, storages.setdefault(raw_storage(real)._cdata, fresh))

    return map_tensors(convert, result)
