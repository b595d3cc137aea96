"""A symbolic call at particular sizes, where the static rules say exactly what eager does."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

from torch import SymBool, SymFloat, SymInt

from torch_fake.engine.arguments import map_instances
from torch_fake.engine.inference.outcomes import Call, Fresh, Outcome, Same, View, infer
from torch_fake.engine.parts.contents import new_contents
from torch_fake.engine.parts.metadata import Metadata, Size, intern, size_key, span_nbytes, strides_following
from torch_fake.engine.tensors.tensor import FakeTensor, new_fake
from torch_fake.symbolic.formulas import Point, evaluate

SYMBOLIC_TYPES = (SymInt, SymFloat, SymBool)
_OUTPUTS = (Fresh, View, Same)


class Agreement(enum.Enum):
    FULL = enum.auto()
    SIZES_ONLY = enum.auto()
    NONE = enum.auto()
    EAGER_RAISES = enum.auto()
    UNPROVED = enum.auto()


class Mismatch(Exception):
    """The formulas do not give eager's sizes."""


class Example:
    def __init__(self, call: Call, point: Point) -> None:
        self.call, self.point = call, point
        self.error: Exception | None = None
        self._relaid = False
        try:
            self.static = restated(call, self.number)
            self.outcome = infer(self.static)
        except Exception as error:
            self.error = error

    def number(self, size: Any) -> Any:
        return size.node.pytype(evaluate(size.node.expr, self.point)) if isinstance(size, SYMBOLIC_TYPES) else size

    def numbers(self, sizes: tuple[Size, ...]) -> tuple[Any, ...]:
        return tuple([size if type(size) is int else self.number(size) for size in sizes])

    def agreement(self, symbolic: Outcome) -> Agreement:
        if self.error is not None:
            return Agreement.EAGER_RAISES
        verdict = Agreement.FULL
        if len(symbolic.outputs) != len(self.outcome.outputs):
            return Agreement.NONE
        for ours, eager in compared_outputs(self.call, symbolic, self.static, self.outcome):
            if self.numbers(ours.meta.shape) != eager.meta.shape or ours.meta.dtype is not eager.meta.dtype:
                return Agreement.NONE
            if not has_same_storage(ours, eager) or not self._has_same_layout(ours, eager):
                verdict = Agreement.SIZES_ONLY
        return verdict

    def with_formulas(self, symbolic: Outcome) -> tuple[Outcome, bool]:
        """Eager's outcome with the other's formulas for the sizes, and whether the other's strides had to go."""
        self._relaid = False
        outputs: list[Any] = []
        template = self._merge(symbolic.template, self.outcome.template, outputs)
        after = [
            self._merge_output(ours, eager) for ours, eager in _written(self.call, symbolic, self.static, self.outcome)
        ]
        restrided = [view for view in after if _geometry(view) != _geometry(_unchanged(self.call, view.base))]
        return self.outcome._replace(template=template, outputs=outputs, restrided=restrided), self._relaid

    def _merge(self, ours: Any, eager: Any, outputs: list[Any]) -> Any:
        if isinstance(eager, _OUTPUTS):
            outputs.append(self._merge_output(ours, eager))
            return outputs[-1]
        if isinstance(eager, (list, tuple)):
            if not isinstance(ours, (list, tuple)) or isinstance(ours, _OUTPUTS) or len(ours) != len(eager):
                raise Mismatch
            return type(eager)([self._merge(one, other, outputs) for one, other in zip(ours, eager, strict=True)])
        if eager is not None and self.number(ours) != eager:
            raise Mismatch
        return None if eager is None else ours

    def _merge_output(self, ours: Any, eager: Any) -> Any:
        if isinstance(eager, Same):
            return eager
        ours = _spelled_out(ours, self.call)
        if not isinstance(ours, (Fresh, View)) or self.numbers(ours.meta.shape) != eager.meta.shape:
            if isinstance(eager, Fresh) and eager.meta.shape == (0,):
                return eager  # a result that this device's kernel does not fill
            raise Mismatch
        stride: Sequence[Size] = ours.meta.stride
        offset = ours.offset
        if not (has_same_storage(ours, eager) and self._has_same_layout(ours, eager, isinstance(eager, Fresh))):
            if isinstance(eager, View) and (self.call.op.is_view or self.call.op.changes_only_metadata):
                raise Mismatch
            self._relaid = True
            stride, offset = strides_following(ours.meta.shape, eager.meta.shape, eager.meta.stride), eager.offset
        meta = _resized(eager.meta, ours.meta.shape, stride)
        if isinstance(eager, View):
            return eager._replace(meta=meta, offset=offset)
        spare = eager.nbytes - span_nbytes(eager.meta, eager.offset)
        if spare and isinstance(ours, Fresh) and self.number(ours.nbytes) == eager.nbytes:
            return Fresh(meta, offset, ours.nbytes)
        return Fresh(meta, offset, span_nbytes(meta, offset) + spare if spare else span_nbytes(meta, offset))

    def _has_same_layout(self, ours: Any, eager: Any, strictly: bool = False) -> bool:
        """A stride that is never used can still decide a later op's memory format."""
        steps = zip(eager.meta.shape, self.numbers(ours.meta.stride), eager.meta.stride, strict=True)
        unused = [one == other or (not strictly and (size == 1 or not eager.meta.numel)) for size, one, other in steps]
        return all(unused) and self.number(ours.offset) == eager.offset


def restated(call: Call, size: Callable[[Any], Any]) -> Call:
    """The call with `size` applied to each of its sizes and symbolic numbers."""

    def restate(value: Any) -> Any:
        if not isinstance(value, FakeTensor):
            return size(value)
        contents = new_contents(size(value._contents.nbytes), value._contents.origin)
        contents.pinned = value._contents.pinned
        meta = _resized(value._meta, [*map(size, value._meta.shape)], [*map(size, value._meta.stride)])
        return new_fake(meta, contents, size(value.storage_offset()))

    return Call(call.engine, call.op, *map_instances((FakeTensor, *SYMBOLIC_TYPES), restate, (call.args, call.kwargs)))


def compared_outputs(call: Call, outcome: Outcome, other_call: Call, other: Outcome) -> list[tuple[Any, Any]]:
    """The outputs of two outcomes in pairs, and then the inputs that either restrides."""
    pairs = [*zip(outcome.outputs, other.outputs, strict=True), *_written(call, outcome, other_call, other)]
    return [(_spelled_out(first, call), _spelled_out(second, other_call)) for first, second in pairs]


def _written(call: Call, outcome: Outcome, other_call: Call, other: Outcome) -> list[tuple[Any, Any]]:
    first, second = ({view.base: view for view in each.restrided} for each in (outcome, other))
    return [
        (first.get(index) or _unchanged(call, index), second.get(index) or _unchanged(other_call, index))
        for index in sorted(first.keys() | second.keys())
    ]


def _resized(meta: Metadata, shape: Any, stride: Any) -> Metadata:
    return intern(meta.engine, shape, stride, meta.dtype, meta.device, meta.conj, meta.neg, meta.inference)


def _unchanged(call: Call, index: int) -> View:
    tensor, relative = call.inputs[index], not call.op.reads_placement
    return View(tensor._meta, index, 0 if relative else tensor.storage_offset(), relative)


def _spelled_out(output: Any, call: Call) -> Any:
    return _unchanged(call, output.base) if isinstance(output, Same) else output


def has_same_storage(ours: Any, eager: Any) -> bool:
    return type(ours) is type(eager) and (isinstance(ours, Fresh) or ours.base == eager.base)


def _geometry(view: View) -> Any:
    meta = view.meta
    return [*map(size_key, (*meta.shape, *meta.stride, view.offset))], meta.conj, meta.neg
