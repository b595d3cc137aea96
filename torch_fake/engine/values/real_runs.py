"""`propagate_real_tensors=True`: every op also runs for real on the CPU, so every value is known."""

from __future__ import annotations

from typing import Any

import torch
from torch import SymInt, Tensor

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake._torch.tensors import raw_storage
from torch_fake.engine.arguments import Args, Kwargs, map_instances, map_tensors, tensors_in
from torch_fake.engine.cache.table import Plan
from torch_fake.engine.inference.outcomes import Call, Fresh, Outcome
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.devices import CPU, META
from torch_fake.engine.parts.metadata import hint_of
from torch_fake.engine.parts.values import Value, laid_out, literal
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.values.comparison import require_match
from torch_fake.engine.values.randomness import generator_overload
from torch_fake.patching.activation import unset_fake_temporarily


def _carried(fake: FakeTensor) -> Value | None:
    """The fake's value as memory of its own, which real ops then write to in place."""
    contents = fake._contents
    if contents.value is None and not hint_of(contents.nbytes):
        contents.value = literal(torch.empty(0, dtype=torch.uint8), shared=True)
    elif contents.value is not None and not contents.value.shared:
        contents.value = literal(contents.value.copy_of_storage(contents.nbytes), shared=True)
    return contents.value


def _real(fake: FakeTensor, data: Tensor) -> Tensor:
    shape, stride, offset = map_instances(SymInt, hint_of, (fake._meta.shape, fake._meta.stride, fake.storage_offset()))
    return laid_out(data, fake._meta, shape, stride, offset)


def with_real_run(call: Call, outcome: Outcome, plan: Plan) -> Plan:
    engine, op, device = call.engine, call.op, call.device
    fresh = [index for index, output in enumerate(outcome.outputs) if isinstance(output, Fresh)]

    def run(args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_in(args, kwargs)
        with real_kernels(), DisableTorchFunction():
            values = [_carried(fake) for fake in inputs]
            reals = [_real(fake, value.get()) for fake, value in zip(inputs, values, strict=True) if value]
        result = plan(args, kwargs)
        if len(reals) < len(inputs) or device == META:
            return result
        remaining = iter(reals)
        real_args, real_kwargs = map_instances(SymInt, hint_of, map_tensors(lambda _: next(remaining), (args, kwargs)))
        func = op.func
        if op.is_random and generator_overload(op) is not None:
            func, real_args, real_kwargs = engine.generators.bind(op, device, real_args, real_kwargs, now=True)
        with unset_fake_temporarily(), real_kernels(), DisableTorchFunction():
            try:
                real = _run_on_cpu(op, func, real_args, real_kwargs)
            except NotImplementedError:
                if device == CPU:
                    raise
                return result  # only CUDA has this kernel, so its values stay unknown
            if device == CPU or not op.is_aten:
                require_match(op.func, args, kwargs, result, reals, real, same_device=device == CPU)
            outputs, real_outputs = tensors_in([result]), tensors_in([real])
            for index in fresh:
                _keep(outputs[index], real_outputs[index])
            for index in outcome.written:
                inputs[index]._contents.value = literal(_bytes_of(reals[index]), shared=True)
        return result

    return run


def _run_on_cpu(op: Operator, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if op.takes_device:
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} | {"device": CPU}
    with torch.random.fork_rng(devices=[]):
        return func(*args, **kwargs)


def _bytes_of(real: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(raw_storage(real))


def _keep(fake: FakeTensor, real: Tensor) -> None:
    """Copied into the fake's layout, which may be CUDA's. Outputs that CUDA shapes differently stay unknown."""
    if tuple(map(hint_of, fake.shape)) == tuple(real.shape):
        data = torch.zeros(hint_of(fake._contents.nbytes), dtype=torch.uint8)
        _real(fake, data).copy_(real)
        fake._contents.value = literal(data, shared=True)
