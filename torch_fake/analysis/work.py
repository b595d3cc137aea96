"""What a program computes, sends and waits for, in all and in each optimizer step."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from torch_fake._torch.distributed import collective_of, exchange_of
from torch_fake._torch.memory import tf32_allowed
from torch_fake.analysis.messages import Message
from torch_fake.analysis.quantities import Quantity, Tally
from torch_fake.analysis.schedule import Schedule
from torch_fake.analysis.sites import Sites
from torch_fake.analysis.steps import Steps
from torch_fake.analysis.timing import OpCall, collective_seconds, kernel_time
from torch_fake.costs.pricing import flops_of
from torch_fake.costs.records import cost_of
from torch_fake.costs.sizes import UnboundedSize
from torch_fake.cuda.listeners import Event, Listener, Stream
from torch_fake.engine.arguments import Args, Kwargs, tensors_in
from torch_fake.engine.errors import FakeTensorError
from torch_fake.engine.frames import Line, user_line
from torch_fake.engine.observers import Hook
from torch_fake.engine.operators import Operator
from torch_fake.mode import FakeTensorMode
from torch_fake.traces.export import Kernel, TraceWriter, collective_kernel, memcpy

MICROSECONDS = 1e6
_TF32_FLAGS = {"matmul": "matmul", "convolution": "conv"}


@dataclass
class Totals:
    """Running sums. The difference of two is what happened in between."""

    flops: tuple[Tally, Tally] = field(default_factory=lambda: (Tally(), Tally()))  # forward, backward
    microseconds: float = 0.0
    by_family: Counter[str] = field(default_factory=Counter)  # kernels' microseconds
    collectives: Counter[tuple[str, int, str]] = field(default_factory=Counter)  # by kind, group size and unit
    syncs: Counter[tuple[str, Line]] = field(default_factory=Counter)

    def since(self, earlier: Totals) -> Totals:
        forward, backward = (now.combined(then, -1) for now, then in zip(self.flops, earlier.flops, strict=True))
        return Totals(
            (forward, backward),
            self.microseconds - earlier.microseconds,
            self.by_family - earlier.by_family,
            self.collectives - earlier.collectives,
            self.syncs - earlier.syncs,
        )


class Work(Listener, Steps):
    def __init__(self, mode: FakeTensorMode, sites: Sites, trace: TraceWriter | None) -> None:
        self.mode, self.machine, self.sites, self.trace = mode, mode.machine, sites, trace
        self.schedule = Schedule(trace)
        Steps.__init__(self)
        self.last_step: Totals | None = None
        self.uncounted: set[str] = set()  # ops whose sizes have no limit, or whose formula refused them
        self.unpriced: set[str] = set()
        self._totals = Totals()
        self._at_forward: Totals | None = None
        self._at_step = self._at_update = Totals()

    def totals(self) -> Totals:
        self._totals.microseconds = self.schedule.end
        return self._totals.since(Totals())

    def forward_began(self) -> None:
        if self._at_forward is None and self.count <= 1:
            self._at_forward = self.totals()

    def updated(self, optimizer: Optimizer, begins_step: bool) -> None:
        """A step lasts from the last update of the step before. The first leaves out the building of the model."""
        if begins_step:
            self._at_step = self._at_update if self.count > 1 else self._at_forward or Totals()
            if self.trace is not None:
                self.trace.end_step(self.schedule.host)
        self._at_forward, self._at_update = None, self.totals()
        self.last_step = self._at_update.since(self._at_step)

    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        if op.is_view:
            return None
        gpu = next((tensor.device.index for tensor in tensors_in((args, result), kwargs) if tensor.is_cuda), None)
        if op.name == "copy_" and getattr(args[1], "is_cuda", False):
            gpu = args[1].device.index  # a copy runs on its source's stream
        try:
            if collective_of(op.func) is not None:
                return self._sending(op, Message.of(exchange_of(op.func, op.named(args, kwargs), result)), gpu)
            flops = self._flops(op, args, kwargs, result)
            launch = None if gpu is None else self._launching(op, args, kwargs, result, flops, gpu)
        except UnboundedSize:
            self.uncounted.add(str(op.func.overloadpacket))
            return None
        if flops is None and not cost_of(op).is_timed and (launch or (not op.is_aten and tensors_in(args, kwargs))):
            self.unpriced.add(str(op.func.overloadpacket))
        return launch if flops is None else self._counting(flops, launch)

    def _flops(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Quantity | None:
        try:
            flops = flops_of(op, args, kwargs, result, self.mode.shape_env)
            return None if flops is None else Quantity.of(flops)
        except FakeTensorError:
            raise
        except (AssertionError, ValueError, TypeError, RuntimeError):  # a profile must not stop the program
            self.uncounted.add(str(op.func.overloadpacket))
            return None

    def _counting(self, flops: Quantity, launch: Hook | None) -> Hook:
        totals, locate = self._totals.flops, self.sites.layer_and_direction

        def count(args: Args, kwargs: Kwargs, result: Any) -> None:
            layer, in_backward = locate()
            totals[in_backward].add(flops)
            if layer is not None:
                layer.flops[in_backward].add(flops)
            if launch is not None:
                launch(args, kwargs, result)

        return count

    def _launching(
        self, op: Operator, args: Args, kwargs: Kwargs, result: Any, flops: Quantity | None, gpu: int
    ) -> Hook | None:
        if any(tensor.is_nested for tensor in tensors_in((args, result), kwargs)):
            raise UnboundedSize
        call = OpCall.of(op.func, args, kwargs, result, flops=flops.value if flops else 0)
        family, kernel = self._kernel(op, call)
        if family == "none":
            return None
        flag = _TF32_FLAGS.get(family) if call.inputs and call.inputs[-1].dtype is torch.float32 else None
        with_tf32 = self._kernel(op, call._replace(tf32=True))[1] if flag else kernel
        by_family, launch, current_stream = self._totals.by_family, self.schedule.launch, self.machine.current_stream

        def run(args: Args, kwargs: Kwargs, result: Any) -> None:
            chosen = with_tf32 if flag and tf32_allowed(flag) else kernel
            by_family[family] += chosen.microseconds  # type: ignore[assignment]
            launch(chosen, current_stream(gpu))

        return run

    def _kernel(self, op: Operator, call: OpCall) -> tuple[str, Kernel]:
        seconds, family = kernel_time(self.machine.preset, call)
        name, shapes = op.func._schema.name, [list(spec.shape) for spec in call.inputs] if self.trace else []
        if family == "host transfer":
            upload = bool(call.outputs) and call.outputs[0].place == "gpu"
            pinned = any(spec.place == "pinned" for spec in (*call.inputs, *call.outputs))
            nbytes = call.bytes_written or call.bytes_read
            return family, memcpy(name, seconds * MICROSECONDS, shapes, nbytes, upload=upload, pinned=pinned)
        return family, Kernel(name, f"{family.replace(' ', '_')}::{call.name}", seconds * MICROSECONDS, shapes)

    def _sending(self, op: Operator, sent: Message, gpu: int | None) -> Hook:
        size = len(sent.ranks)
        seconds = collective_seconds(self.machine.preset, sent.kind, sent.nbytes, size, nodes=sent.nodes)
        microseconds = 0.0 if gpu is None else seconds * MICROSECONDS
        amounts: Any = {"calls": 1, "bytes": sent.nbytes, "microseconds": microseconds}
        kernel = collective_kernel(op.func._schema.name, microseconds, sent)

        def send(args: Args, kwargs: Kwargs, result: Any) -> None:
            for unit, amount in amounts.items():
                self._totals.collectives[sent.kind, size, unit] += amount
            if gpu is not None:
                self.schedule.launch(kernel, self.machine.current_stream(gpu))

        return send

    def event_recorded(self, event: Event, stream: Stream) -> None:
        self.schedule.record(event, stream)

    def event_awaited(self, event: Event, stream: Stream) -> None:
        self.schedule.make_wait(stream, event)

    def event_synchronized(self, event: Event, cause: str) -> None:
        if self._is_wait(cause, "Event.synchronize"):
            self.schedule.wait_for_event(event)

    def stream_synchronized(self, stream: Stream, cause: str) -> None:
        if self._is_wait(cause, "Stream.synchronize"):
            self.schedule.wait_for_stream(stream)

    def device_synchronized(self, device_index: int) -> None:
        self._is_wait("synchronize", "torch.cuda.synchronize")
        self.schedule.wait_for_device(device_index)

    def _is_wait(self, cause: str, explicit: str) -> bool:
        """Counts it if so. A query never blocks."""
        if cause != "query":
            self._totals.syncs[explicit if cause == "synchronize" else cause, user_line()] += 1
        return cause != "query"
