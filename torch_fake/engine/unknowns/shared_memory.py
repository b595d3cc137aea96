"""Unknown data that is written to a tensor whose memory is a numpy array's, or another buffer's."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.utils.dlpack
from torch import Tensor

from torch_fake._torch.classes import wrapped_by
from torch_fake._torch.dispatcher import DisableTorchFunction, python_dispatch_is_off, real_kernels
from torch_fake._torch.tensors import raw_storage
from torch_fake.engine.arguments import Args, Kwargs
from torch_fake.engine.diagnostics.errors import describe, explain
from torch_fake.engine.observers import Hook, Observer
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.contents import Contents
from torch_fake.engine.parts.metadata import Metadata
from torch_fake.engine.parts.values import Operand, Value, ValueLost, known_value, literal
from torch_fake.engine.unknown_numbers import MARK, is_unknown_array
from torch_fake.engine.unknowns.exits import leave
from torch_fake.engine.unknowns.non_finite import flags_of
from torch_fake.patching import patch
from torch_fake.patching.activation import this_thread

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine


def shared_memory_of(engine: Engine) -> SharedMemory:
    """Attached on first use, so that other programs' writes cost nothing more."""
    observer = next((each for each in engine.observers if isinstance(each, SharedMemory)), None)
    if observer is None:
        engine.add_observer(observer := SharedMemory())
    return observer


def watch_if_shared(tensor: Any) -> Any:
    engine = this_thread.engine
    if type(tensor) is Tensor and engine is not None and _is_borrowed(tensor):
        _share_with_fake(engine, tensor)
    contents = getattr(tensor, "_contents", None)
    if contents is not None and contents.value is not None and contents.value.shared:
        engine = tensor._meta.engine
        if not engine.propagate_real_tensors:
            shared_memory_of(engine).add(contents)
    return tensor


def _share_with_fake(engine: Engine, real: Tensor) -> None:
    """Ops on `real` go to its fake, whose writes have to reach the buffer. A mode that takes no real tensor refuses."""
    if not engine.allow_non_fake_inputs or python_dispatch_is_off():  # the engine's own buffers need no fake
        return
    fake = engine.converter.adopt(real, "a buffer")
    if not engine.assumptions.under_command and not engine.propagate_real_tensors:  # there, conversion has done it
        with real_kernels(), DisableTorchFunction():
            fake._contents.value = literal(real.detach(), shared=True)
    watch_if_shared(fake)


def _is_borrowed(real: Tensor) -> bool:
    is_plain = real.is_cpu and real.layout is torch.strided and not wrapped_by(real)
    return is_plain and not raw_storage(real).resizable()


@patch(torch, "from_numpy", why="an unknown array has no memory to share, and a real one may get unknown writes")
def _from_numpy(original: Callable[..., Tensor], array: Any, /) -> Tensor:
    return array.as_tensor() if is_unknown_array(array) else watch_if_shared(original(array))


_BORROWS = "the result has another object's memory, which must be watched for unknown writes"


@patch(torch, "frombuffer", "from_dlpack", why=_BORROWS)
@patch(torch.utils.dlpack, "from_dlpack", why=_BORROWS)
def _from_buffer(original: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    return watch_if_shared(original(*args, **options))


class _Copy(NamedTuple):
    array: weakref.ref[Any]
    meta: Metadata
    offset: int


class SharedMemory(Observer):
    def __init__(self) -> None:
        self._buffers: weakref.WeakKeyDictionary[Contents, Value] = weakref.WeakKeyDictionary()
        self._spoiled: weakref.WeakKeyDictionary[Contents, range] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakKeyDictionary[Contents, list[_Copy]] = weakref.WeakKeyDictionary()

    def add(self, contents: Contents) -> None:
        assert contents.value is not None
        self._buffers[contents] = buffer = contents.value
        for other, addresses in list(self._spoiled.items()):
            if _overlap(addresses, _addresses(buffer)):
                contents.forget(other.origin)

    def add_copy(self, fake: Any, array: Any) -> None:
        """The array of a small view into a very large storage is a copy, which later writes have to reach."""
        copies = [each for each in self._copies.get(fake._contents, ()) if each.array() is not None]
        self._copies[fake._contents] = [*copies, _Copy(weakref.ref(array), fake._meta, fake.storage_offset())]

    def _renew_copies(self, target: Any) -> None:
        value = target._contents.value
        for reference, meta, offset in self._copies.get(target._contents, ()):
            if (array := reference()) is None:
                continue
            with contextlib.suppress(ValueLost), real_kernels(), DisableTorchFunction():
                if value is not None:
                    array[...] = Operand(value, meta, offset).real().numpy()
                    continue
            if (assumed := meta.engine.assumptions.number()) is not None or array.dtype.kind in "fc":
                array[...] = MARK if assumed is None else assumed
            if assumed is None:
                _report(target)

    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        if op.changes_only_metadata or not any(each.is_cpu for each in op.written_tensors(args, kwargs)):
            return None

        def hook(args: Args, kwargs: Kwargs, result: Any) -> None:
            for target in op.written_tensors(args, kwargs) if self._buffers or self._copies else ():
                self.after_write(target)

        return hook

    def after_write(self, target: Any) -> None:
        self._renew_copies(target)
        contents = target._contents
        buffer = self._buffers.get(contents)
        if buffer is None or contents.value is buffer or not target.numel():
            return
        if contents.nbytes != buffer.nbytes:  # resized, so it has memory of its own now
            del self._buffers[contents]
            return
        values, assumptions = known_value(target), target._meta.engine.assumptions
        assumed = assumptions.numbers(target.numel()) if values is None else None
        with real_kernels(), DisableTorchFunction():
            memory = Operand(buffer, target._meta, target.storage_offset()).real()
            if assumed is not None:
                values = torch.tensor(assumed, dtype=memory.dtype).reshape(memory.shape)
            if values is not None:
                memory.copy_(values)
            elif memory.is_floating_point() or memory.is_complex():
                memory.copy_(torch.tensor(MARK, dtype=torch.float64))
        if values is None:
            self._spoil(target, _addresses(buffer))
        elif contents not in self._spoiled or target._meta.dense_nbytes == contents.nbytes:
            self._spoiled.pop(contents, None)
            contents.value = buffer

    def _spoil(self, target: Any, addresses: range) -> None:
        """Every tensor in that memory becomes unknown. Nothing can stop the array from being read."""
        self._spoiled[target._contents] = addresses
        for contents, buffer in list(self._buffers.items()):
            if _overlap(addresses, _addresses(buffer)):
                contents.forget(target._contents.origin)
        _report(target)


def _report(target: Any) -> None:
    assumptions = target._meta.engine.assumptions
    if assumptions.healthy:
        leave(describe(target), flags_of(target), may_follow=False)
    else:
        problem = "unknown values were written to memory that numpy shares, and the array cannot hold them."
        remedy = f"Write to a clone, or give the values with {assumptions.remedy('VALUE')}."
        warnings.warn(explain(problem, describe(target), remedy), stacklevel=2)


def _addresses(buffer: Value) -> range:
    with real_kernels(), DisableTorchFunction():
        start = raw_storage(buffer.get()).data_ptr()
    return range(start, start + buffer.nbytes)


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
