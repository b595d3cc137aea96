"""Running a slice of the record on real CPU tensors, and finding each draw's place in eager's sequence."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.classes import Generator
from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake._torch.generators import set_state, state_from_key, state_of
from torch_fake._torch.tensors import raw_storage
from torch_fake.deferred.slicing import BLOCK, Slice, is_exact, rows_per_block
from torch_fake.deferred.steps import History, Region, Span, Step
from torch_fake.engine.diagnostics.errors import describe_type
from torch_fake.engine.parts.values import laid_out, view_of
from torch_fake.patching.activation import unset_fake_temporarily

_ALIGNMENT = 64
# To give the program eager's value for a read, this many earlier numbers are drawn and dropped: about a minute's work.
_SKIPPED_FOR_A_READ = 1 << 33
# On a contiguous tensor, these use up as much of the sequence in pieces as in one go, if each piece but the last is a
# multiple of 16 elements and the last has at least 16.
_SKIPPED_IN_PIECES = {"aten.uniform_", "aten.normal_", "aten.rand", "aten.randn"}

_lock = threading.RLock()


class NotReplayable(Exception):
    """Its arguments are the reason and the remedy."""


@contextmanager
def replaying() -> Iterator[None]:
    with unset_fake_temporarily(), torch.inference_mode(False), torch.no_grad():  # noqa: SIM117
        with real_kernels(), DisableTorchFunction():
            yield


def aligned(span: Span) -> Span:
    """So that a tensor of any dtype starts at a whole element."""
    return Span(span.start - span.start % _ALIGNMENT, span.stop)


def slice_for(history: History, span: Span, time: float, *, exact: bool) -> Slice:
    found = Slice(exact=exact)
    found.require(history, span, time)
    return _checked(found.complete())


def _checked(found: Slice) -> Slice:
    for history in found.needed:
        if history.unknown:
            remedy = (
                "Only what this rank computes in the mode is recorded. Load or broadcast the rest after materialize, "
                "and give distribute_tensor and parallelize_module src_data_rank=None."
            )
            raise NotReplayable(f"it depends on unknown values, from {history.unknown}.", remedy)
    return found


def draws_in(found: Slice) -> list[Step]:
    return [step for step, _ in found.steps if step.draw is not None]


def unfinished_draws(draws: Iterable[Step]) -> set[Step]:
    """These draws and the earlier ones of their generators, back to where eager's state is known."""
    found: set[Step] = set()
    step: Step | None
    for step in draws:
        while step is not None and step not in found and step.draw is not None and step.draw.end is None:
            found.add(step)
            step = step.draw.previous
    return found


def is_skipped_in_pieces(step: Step) -> bool:
    if step.name not in _SKIPPED_IN_PIECES:
        return False
    target = step.targets[0]
    strides = [stride for size, stride in zip(target.shape, target.meta.stride, strict=True) if size > 1]
    return target.is_dense and strides == sorted(strides, reverse=True)


def for_reading(history: History, span: Span, time: int) -> Tensor:
    with replaying():
        found = slice_for(history, span, time, exact=True)
        if sum(step.numel for step in unfinished_draws(draws_in(found))) > _SKIPPED_FOR_A_READ:
            found = slice_for(history, span, time, exact=False)
        return compute(found, history, span)


def compute(found: Slice, history: History, span: Span) -> Tensor:
    """The bytes of an aligned span, in a storage of their own."""
    with _lock:
        memory = _Memory(found)
        memory.buffer(history)  # before the temporaries, which would leave holes between the results on the heap
        memory.run_all(keep=history)
        data, start = memory.buffer(history)
        part = data[span.start - start : span.stop - start]
        return part if part.numel() == raw_storage(data).nbytes() else part.clone()


def state_after(step: Step) -> bytes:
    """Where an eager run's generator stands after this draw. Those not replayed yet are made and dropped."""
    with _lock:
        pending, earlier = [], step
        while earlier is not None and earlier.draw is not None and earlier.draw.end is None:
            pending.append(earlier)
            earlier = earlier.draw.previous  # type: ignore[assignment]
        for each in reversed(pending):
            _skip(each)
        assert step.draw is not None and step.draw.end is not None
        return step.draw.end


def _eager_generator(step: Step) -> torch.Generator:
    draw = step.draw
    assert draw is not None
    return set_state(Generator(), draw.start or state_after(draw.previous))  # type: ignore[arg-type]


def _skip(step: Step) -> None:
    assert step.draw is not None
    generator = _eager_generator(step)
    if step.draw.shard is not None:
        pass  # shards differ in size, and all ranks must go on alike
    elif is_skipped_in_pieces(step):
        target = step.targets[0]
        count, last = divmod(target.numel, BLOCK)
        for size in [BLOCK] * (count - 1) + [last + BLOCK * bool(count)]:
            _call(step, [torch.empty(size, dtype=target.meta.dtype, device="cpu")], (size,), generator)
    else:
        found = Slice(exact=True)
        found.include(step, None)
        try:
            _checked(found.complete())
        except NotReplayable as error:
            reason = f"it comes after {step.name} at {step.line}, whose draws cannot be counted: {error.args[0]}"
            raise NotReplayable(reason, "Pass exact=False, for the same distribution with other numbers.") from None
        del found.steps[0]
        memory = _Memory(found)
        memory.run_all(keep=None)
        memory.run(step, None, generator)
    step.draw.end = state_of(generator)


def _call(step: Step, inputs: list[Tensor], shape: tuple[int, ...] | None, generator: Any) -> list[Tensor]:
    assert step.run is not None
    default_dtype = torch.get_default_dtype()
    try:
        if step.default_dtype is not default_dtype:
            torch.set_default_dtype(step.default_dtype)
        return step.run(inputs, shape, generator)
    except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
        operands = ", ".join(describe_type(each.meta.dtype, each.shape) for each in step.inputs)
        reason = f"{step.name}({operands}) at {step.line} fails on the CPU: {str(error).partition(chr(10))[0][:300]}"
        raise NotReplayable(reason, "Steps are replayed by CPU kernels. Do this one after materialize.") from error
    finally:
        if step.default_dtype is not default_dtype:
            torch.set_default_dtype(default_dtype)


class _Memory:
    """For each storage of a slice, the bytes that it touches, from their first use to their last."""

    def __init__(self, found: Slice) -> None:
        self._slice = found
        self._buffers: dict[History, Tensor] = {}

    def buffer(self, history: History) -> tuple[Tensor, int]:
        extent = aligned(self._slice.extents.get(history, Span(0, 0)))
        if history not in self._buffers:
            data = self._buffers[history] = torch.empty(extent.size, dtype=torch.uint8, device="cpu")
            if history.initial is not None:
                first = history.initial_start
                start, stop = common = extent.overlap(Span(first, first + history.initial.numel()))
                if common.size:
                    data[start - extent.start : stop - extent.start] = history.initial[start - first : stop - first]
        return self._buffers[history], extent.start

    def run_all(self, keep: History | None) -> None:
        """With nothing to keep, everything stays."""
        last_use: dict[History, Step] = {}
        for step, _ in self._slice.steps:
            for region in (*step.inputs, *step.made.values()):
                last_use.setdefault(region.history, step)
        for step, rows in reversed(self._slice.steps):
            self._run_with_generators(step, rows)
            for region in (*step.inputs, *step.made.values()):
                if keep not in (None, region.history) and last_use[region.history] is step:
                    self._buffers.pop(region.history, None)

    def _run_with_generators(self, step: Step, rows: Span | None) -> None:
        draw, axis = step.draw, step.axis
        if draw is None:
            return self.run(step, rows, None)
        draw.is_exact = is_exact(step, self._slice.exact)
        if draw.is_exact:
            self.run(step, None, generator := _eager_generator(step))
            draw.end = state_of(generator)
        elif rows is None or axis is None:
            self.run(step, None, _block_generator(step, 0))
        else:
            unit = rows_per_block(step, axis)
            for start in range(rows.start, rows.stop, unit):
                self.run(step, Span(start, min(start + unit, rows.stop)), _block_generator(step, start))

    def run(self, step: Step, rows: Span | None, generator: Any) -> None:
        inputs, made = step.regions(rows)
        used = {*step.read, *step.written}
        reals = [self._tensor(each) if index in used else _stand_in(step, each) for index, each in enumerate(inputs)]
        targets = [*made.values(), *(inputs[index] for index in step.written)]
        shape = None if rows is None else targets[0].shape
        for region in made.values() if rows is None else ():
            self._buffers.pop(region.history, None)  # the output takes its place
        outputs = _call(step, reals, shape, generator)
        for index, region in made.items():
            if region.numel:
                self._store(step, region, outputs[index])

    def _tensor(self, region: Region) -> Tensor:
        if not region.numel:
            return torch.empty(region.shape, dtype=region.meta.dtype, device="cpu")
        return tensor_over(*self.buffer(region.history), region)

    def _store(self, step: Step, region: Region, output: Tensor) -> None:
        meta, extent = region.meta, aligned(self._slice.extents[region.history])
        if tuple(output.shape) != region.shape:
            reason = (
                f"{step.name} at {step.line} gives shape {list(output.shape)} on the CPU, not {list(region.shape)}."
            )
            raise NotReplayable(reason, "Do this step after materialize.")
        layout = output.stride(), output.storage_offset(), output.dtype, output.is_conj(), output.is_neg()
        is_whole = region.span == extent and raw_storage(output).nbytes() == extent.size
        # A custom kernel may return a tensor that it keeps.
        if is_whole and step.name.startswith("aten.") and layout == (meta.stride, 0, meta.dtype, meta.conj, meta.neg):
            self._buffers[region.history] = view_of(output, torch.uint8, (extent.size,), (1,), 0)
        else:
            self._tensor(region).copy_(output)


def tensor_over(data: Tensor, start: int, region: Region) -> Tensor:
    """The region's tensor, where `data` holds its storage from byte `start` on."""
    meta = region.meta
    offset = region.offset - start // meta.dtype.itemsize
    return laid_out(data, meta, region.shape, meta.stride, offset if region.numel else 0)


def _stand_in(step: Step, region: Region) -> Tensor:
    """For an input that lends only its layout. `new_zeros` and its like do not even look at that."""
    meta = region.meta
    if step.name.startswith("aten.new_"):
        return torch.empty(0, dtype=meta.dtype, device="cpu")
    return torch.empty_strided(region.shape, meta.stride, dtype=meta.dtype, device="cpu")


def _block_generator(step: Step, row: int) -> torch.Generator:
    assert step.draw is not None
    return set_state(Generator(), state_from_key(step.draw.key + repr((step.draw.shard, row)).encode()))
