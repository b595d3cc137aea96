"""Eager's refusal to write to memory that the same call reads. It depends on aliasing, so no key can hold it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, NoReturn

from torch_fake.engine.arguments import tensors_in
from torch_fake.engine.diagnostics.errors import describe_call, explain
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.metadata import size_key
from torch_fake.engine.tensors.tensor import FakeTensor

if TYPE_CHECKING:
    from torch_fake.engine.inference.outcomes import Call

# The arguments that must not overlap the output at all. An elementwise op's may be exactly the output.
_KEPT_APART = {
    **dict.fromkeys(("index_add", "index_copy", "index_reduce", "put"), ("index", "source")),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), ("index", "src")),
    **dict.fromkeys(("index_put", "_index_put_impl"), ("indices", "values")),
    **dict.fromkeys(("index_select", "take"), ("self", "index")),
    **dict.fromkeys(("gather", "kthvalue", "nonzero"), ("self",)),
    "index": ("self", "indices"),
    "index_fill": ("index",),
    "masked_select": ("self", "mask"),
    "cat": ("tensors",),
}
_MAY_COINCIDE = {"copy": ("src",), "gather": ("index",), "masked_fill": ("mask",), "threshold": ()}


class Hazard(NamedTuple):
    """Two of a call's tensors, numbered as by `tensors_in`, that eager compares if they share a storage."""

    target: int
    source: int
    may_coincide: bool

    def check(self, op: Operator, target: FakeTensor, source: FakeTensor) -> None:
        if overlap(target, source) and not (self.may_coincide and _coincide(target, source)):
            _refuse(op, target, source)


def overlap(first: FakeTensor, second: FakeTensor) -> bool:
    """Like eager, it judges only tensors that have no gaps."""
    if first is second or first._contents is not second._contents:
        return first is second
    span, other = _byte_span(first), _byte_span(second)
    return span is not None and other is not None and span[0] < other[1] and other[0] < span[1]


def _coincide(first: FakeTensor, second: FakeTensor) -> bool:
    return first is second or (_byte_span(first) == _byte_span(second) and first.stride() == second.stride())


def hazards(call: Call) -> list[Hazard]:
    op, family = call.op, call.op.family
    if not (op.written_names and op.is_aten):
        return []
    numbers = _numbers_by_name(call)
    targets = numbers.pop(op.written_names[0], range(0))
    if op.is_foreach:  # CUDA's fused kernels do not look
        lists = [] if call.on_cuda else [sources for sources in numbers.values() if len(sources) == len(targets)]
        return [Hazard(target, source, True) for each in lists for target, source in zip(targets, each, strict=True)]
    may_coincide = _MAY_COINCIDE.get(family, tuple(numbers) if op.is_pointwise else ())
    # An input can be the output only if the output need not be resized.
    grows = bool(op.out_names and op.is_pointwise) and _is_broadcast(call.inputs[targets[0]], call.inputs)
    return [
        Hazard(target, source, name in may_coincide and not grows)
        for name in (*_KEPT_APART.get(family, ()), *may_coincide)
        for source in numbers.get(name, ())
        for target in targets
    ]


def require_no_overlap(op: Operator, risks: list[Hazard], tensors: list[FakeTensor]) -> None:
    for hazard in risks:
        target, source = tensors[hazard.target], tensors[hazard.source]
        if target._contents is source._contents:
            hazard.check(op, target, source)


def _is_broadcast(tensor: FakeTensor, others: list[FakeTensor]) -> bool:
    shape = tensor._meta.shape
    pairs = [pair for other in others for pair in zip(shape[::-1], other._meta.shape[::-1], strict=False)]
    return any(other.dim() > len(shape) for other in others) or any(size_key(a) == 1 != size_key(b) for a, b in pairs)


def _numbers_by_name(call: Call) -> dict[str, range]:
    numbers: dict[str, range] = {}
    start = 0
    for name, value in call.op.named(call.args, call.kwargs).items():
        numbers[name] = range(start, start := start + len(tensors_in([value])))
    return numbers


def _byte_span(tensor: FakeTensor) -> tuple[int, int] | None:
    nbytes, offset = tensor._meta.dense_nbytes, tensor.storage_offset()
    if type(nbytes) is not int or type(offset) is not int or not nbytes:
        return None
    return offset * tensor.itemsize, offset * tensor.itemsize + nbytes


def _refuse(op: Operator, target: FakeTensor, source: FakeTensor) -> NoReturn:
    problem = (
        "unsupported operation: some elements of the input tensor and the written-to tensor "
        "refer to a single memory location."
    )
    raise RuntimeError(explain(problem, describe_call(op, (target, source), {}), "clone() the input first."))
